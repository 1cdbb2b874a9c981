/* The C engine: the data path of one established connection. docs/architecture.md explains it.
 *
 * rdmap/_data_path.py is its specification. Only the files named py_*.c use Python; the rest runs
 * without the GIL. A queue pair's lock is taken before any other, and no other is held while
 * taking a third.
 */
#ifndef IWARP_ENGINE_H
#define IWARP_ENGINE_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "../framing.h"

/* ---- The wire (RFC 5040 section 4, RFC 7306 sections 4 and 5) ---- */

enum opcode {
    WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INV, SEND_SE, SEND_SE_INV, TERMINATE,
    IMMEDIATE, IMMEDIATE_SE, ATOMIC_REQUEST, ATOMIC_RESPONSE, OPCODES,
};
enum { TAGGED = -1, SEND_QUEUE, REQUEST_QUEUE, TERMINATE_QUEUE, RESPONSE_QUEUE, QUEUES };
enum { DDP_VERSION = 1, RDMAP_VERSION = 0x40, FETCH_ADD = 0, CMP_SWAP = 2 };
enum { IMMEDIATE_SIZE = 8, READ_REQUEST_SIZE = 28, ATOMIC_REQUEST_SIZE = 52 };
enum { MIN_MULPDU = 128, MAX_MULPDU = 64768 }; /* RFC 5044 section 3 */
enum { ATOMIC_RESPONSE_SIZE = 12, LARGEST_BODY = 52 }; /* a Terminate's is no larger */

struct operation {
    int queue;
    bool solicits, invalidates;
};
extern const struct operation operations[OPCODES];

uint64_t get_number(const uint8_t *at, size_t size);
uint8_t *put_number(uint8_t *at, size_t size, uint64_t value);

/* ---- Work ---- */

/* What is left of a list of buffers. A sink with no `piece` drops what it is given. */
struct cursor {
    struct iovec *piece;
    struct iovec only;
    void *allocated; /* a longer list, or a copy of the octets */
};

enum owner { ENGINE, CALLER, POSTER };

struct work {
    struct work *next;        /* in the one list where it is waiting */
    struct work *next_posted; /* in the order of its completions */
    enum owner owner;
    enum opcode opcode;
    bool is_receive, collects, fence, signalled, finished;
    unsigned error; /* if it was flushed, Python's number for the reason */
    uint32_t stag, sink_stag, msn;
    uint64_t offset, length, done;
    struct cursor buffers;
    uint8_t *collected; /* a Send's octets, in `buffers.allocated` or in a loan */
    size_t capacity;
    uint8_t body[LARGEST_BODY]; /* an Atomic Request, its Response, or Immediate Data */
    struct qp *origin;
    struct rq *ring; /* which gets its receive back when the completion is taken */
    struct {
        void *request, *id, *holder, *held, *completion;
    } python; /* borrowed; py_work.c says from whom */
};

struct list {
    struct work *head, *tail;
    size_t count;
};

/* work.c */
void list_push(struct list *list, struct work *work);
void list_push_front(struct list *list, struct work *work);
struct work *list_pop(struct list *list);
void list_remove(struct list *list, struct work *work);
void list_free(struct list *list);
struct work *work_new(enum opcode opcode);
void work_free(struct work *work);
void cursor_set(struct cursor *cursor, void *data, size_t size);
struct iovec cursor_peek(struct cursor *cursor);
void cursor_skip(struct cursor *cursor, size_t size);
void cursor_gather(struct cursor *cursor, uint8_t *out, size_t size);

/* ---- Registered memory: regions.c ---- */

enum right { REMOTE_READ, REMOTE_WRITE, REMOTE_ATOMIC, RIGHTS };

struct region {
    struct region *next;
    long long domain, stream; /* stream 0 stands for all of the domain's */
    uint32_t stag;
    int rights[RIGHTS];
    unsigned long long offset, size;
    uint8_t *base;
    int fd; /* if this is not -1, the octets are at `position` in that file, and not at `base` */
    unsigned long long position;
    atomic_bool valid;
    atomic_int copying, references;
};

void region_add(struct region *region);
bool region_withdraw(struct region *region);
void region_await_copies(struct region *region);
struct region *region_find(const struct qp *qp, uint32_t stag);
void region_drop(struct region *region);
bool region_allows(const struct qp *qp, const struct region *region, enum right right, uint64_t at,
                   uint64_t size);
bool region_enter(struct region *region);
void region_leave(struct region *region);
void regions_before_fork(void);
void regions_after_fork(bool in_child);

/* ---- What connections may share: queues.c ---- */

struct cq {
    pthread_mutex_t lock;
    struct list completions;
    struct list spent;      /* unsignalled work, whose buffers Python has yet to unpin */
    atomic_long count, solicited, unpinning, reserved;
    long depth;
    atomic_bool closed, armed; /* once it is armed, the next completion is news */
    int wake_fd;               /* readable while there are completions */
};

struct rq {
    pthread_mutex_t lock;
    struct list posted;
    long depth, credits; /* a ring has credits in place of posted receives */
    uint64_t size;
    bool closed;
    void *request, *id; /* Python's, for a ring's receives */
};

struct budget {
    atomic_llong held;
    long long limit;
};

bool cq_reserve(struct cq *cq, long count);
bool cq_push(struct cq *cq, struct work *work, bool first);
struct work *cq_pop(struct cq *cq, const void *id);
void cq_spend(struct cq *cq, struct work *work);
bool rq_take(struct rq *rq, struct work **work);
void rq_repost(struct rq *rq);

/* ---- The queue pair ---- */

/* A Read or an atomic of the peer's. It keeps its request, which a Terminate may quote. */
struct response {
    struct response *next;
    struct region *region; /* the registration in which it began; none for an empty Read */
    uint8_t header[UNTAGGED_HEADER], body[LARGEST_BODY];
    size_t last_size; /* the payload of the request's last segment */
};

/* The message that is being framed. */
struct outbound {
    bool active;
    enum opcode opcode;
    uint32_t stag, msn;
    uint64_t offset, length, done;
    struct work *work;     /* of a Send or Write; the others use `source` */
    struct region *region; /* of a Read Response, which begins `at` octets into it */
    uint64_t at;
    struct cursor source;
    uint8_t body[LARGEST_BODY];
};

/* A message that is all header, as far as it has come. */
struct reassembly {
    uint8_t body[LARGEST_BODY];
    size_t size, capacity; /* the capacity is 0 between messages */
};

/* Why the engine has stopped for Python: `Refusal` in rdmap/_halts.py. */
struct halt {
    const char *check;
    uint8_t header[UNTAGGED_HEADER], body[LARGEST_BODY];
    size_t header_size, body_size, length;
    uint64_t found, due;
};

/* The sizes of FPDUs and records, as in mpa/_framer.py. */
struct limits {
    size_t emss, mulpdu, span, plain, padded, uncut;
};

struct counts {
    uint64_t octets, fpdus, messages[OPCODES];
};

/* What Python may read without the lock. iwarp/_endpoint/engine/interface.py explains each. */
enum state {
    HALTED = 1 << 0, HEARD = 1 << 1, SPOKEN = 1 << 2, AT_REST = 1 << 3, IDLE = 1 << 4,
    HOLDING = 1 << 5, READING = 1 << 6, WRITING = 1 << 7, PAUSED = 1 << 8, STARVED = 1 << 9,
    AT_EOF = 1 << 10, FAILED = 1 << 11, SERVED = 1 << 12, TOLD = 1 << 13, RETURNED = 1 << 14,
    STOPPED = 1 << 15, WANTS_RECEIVE = 1 << 16,
};
enum pace { GOING, BEFORE_SEND, AFTER_SEND }; /* where paced input waits for `qp_resume` */
enum news { OF_STATE = 1, OF_WORK = 2, OF_FIRST_FPDU = 4 };

struct qp {
    pthread_mutex_t lock; /* its holder alone may use the descriptor, and what is not atomic */
    atomic_int contenders;
    atomic_uint state, news;

    /* Fixed at the start */
    int fd;
    const struct crc_kernel *crc;
    long long domain, stream;
    size_t ord, ird, inbound_limit, largest_mulpdu;
    uint64_t max_message, max_unread; /* the second is 0 unless receives are automatic */
    uint64_t overhead, free_octets;   /* of each unread Send; of an unfinished one */
    long send_depth;
    double busy_poll;
    int paced;
    struct cq *send_cq, *recv_cq;
    struct rq *rq;
    struct budget *budget;

    /* The stream's life */
    bool running, heard, holding, draining, stopped, eof, told;
    int rtr;           /* the opcode that the first FPDU must have, or -1 */
    long first_flight; /* the octets that may yet go, or -1 */
    unsigned refusing; /* the error with which new work is flushed */
    atomic_int failure; /* the socket's error number */
    struct halt halt;
    struct counts sent, received;

    /* send_queue.c */
    struct list internal, waiting, framed, outstanding, returned;
    struct work *first_posted, *last_posted;
    struct work *direct; /* its caller has the lock, and takes it straight back */
    atomic_long posted, untaken_receives;
    _Atomic uint64_t work_end;

    /* transmit.c and responses.c */
    struct outbound out;
    struct response *first_owed, *last_owed;
    size_t owed, owed_empty;
    bool responded, ignores_requests;
    uint32_t msn_out[QUEUES];
    int phase_out;
    struct limits limits;

    /* receive.c */
    uint32_t msn_in[QUEUES];
    int phase_in;
    int rights[RIGHTS]; /* which the peer may use, where a region grants them */
    bool inside_write;
    struct region *writing; /* the registration in which the unfinished Write began */
    struct reassembly partial[QUEUES];
    bool inside_send;

    /* inbox.c */
    struct work *arriving, *borrower;
    struct list unread;
    struct iovec loan; /* the buffer of a caller that is waiting */
    uint64_t held;
    long long charged;
    atomic_long unread_count, arriving_size;
    atomic_bool wants_message;
    bool discards, overdraft, paused, starved;
    enum pace pace;
    bool backed_up; /* the socket has more input, which must wait too */

    /* socket.c */
    struct iovec unparsed, unsent;
    size_t taken; /* how much of `unsent` has gone */
    uint64_t mss_due;
    int wake_fd, polled, shared;
    bool blocking, sleeping;
    double spin_until;

    /* thread.c */
    struct qp *next_leased, *next_reported;
    atomic_bool used, readable;
    bool served, parked, leased, reported;
    unsigned armed;
};

/* Sound FPDUs of one message, where they lie, and what their header says. */
struct input {
    struct run run;
    const uint8_t *data;
    int phase;
    enum opcode opcode;
    uint32_t stag;
    uint64_t offset, size;
    bool last;
};

/* What one `sendmsg` takes. */
enum { MOST_PIECES = 128, LARGEST_RECORD = 260 * 1024, SCRATCH_SIZE = 640 * 1024 };
struct record {
    struct iovec pieces[MOST_PIECES];
    size_t count, size, limit;
    bool mixed; /* not all of its FPDUs are full */
    uint8_t *scratch, *free;
};

/* state.c */
void qp_lock(struct qp *qp);
void qp_publish(struct qp *qp);
void qp_unlock(struct qp *qp, bool reports);
bool qp_is_reading(const struct qp *qp);
bool qp_halt(struct qp *qp, const char *check, uint64_t found, uint64_t due);
bool qp_out_of_memory(struct qp *qp);
void qp_flush(struct qp *qp, unsigned error);
void qp_stop(struct qp *qp, unsigned error, const uint8_t *terminate, size_t size);
void qp_free(struct qp *qp);

/* send_queue.c */
void post(struct qp *qp, struct work *work);
void post_empty(struct qp *qp, enum opcode opcode);
struct work *startable(const struct qp *qp);
bool reads_can_wait(const struct qp *qp);
struct work *start_work(struct qp *qp);
void finish(struct qp *qp, struct work *work, unsigned error);
void finish_all(struct qp *qp, struct list *list, unsigned error);
struct work *find_call(struct qp *qp, const void *request, struct list **list);
bool detach(struct work *work);

/* transmit.c */
void set_emss(struct qp *qp, size_t emss);
bool has_output(const struct qp *qp);
void begin_message(struct qp *qp, enum opcode opcode, const uint8_t *body, size_t size);
void build_record(struct qp *qp, struct record *record);

/* responses.c */
bool owe(struct qp *qp, const struct input *in, const uint8_t *body);
bool begin_response(struct qp *qp);
void response_withdrawn(struct qp *qp);
void end_response(struct qp *qp);

/* receive.c */
size_t execute(struct qp *qp, const uint8_t *data, size_t size);
size_t copy_payload(const struct input *in, size_t skip, void *out, size_t room);
void fill(const struct input *in, struct cursor *sink);
void end_of_stream(struct qp *qp);

/* memory.c */
extern pthread_mutex_t atomic_lock;
bool region_place(const struct region *region, uint64_t at, const struct input *in);
const uint8_t *region_fetch(const struct region *region, uint64_t at, size_t size, uint8_t *room);
bool region_compare_swap(const struct region *region, uint64_t at, uint64_t expected,
                         uint64_t desired, uint64_t *found);

/* inbox.c */
bool take_send(struct qp *qp, const struct input *in);
void flush_arriving(struct qp *qp, unsigned error);
bool is_over_budget(const struct qp *qp);
void update_pause(struct qp *qp);
void begin_loan(struct qp *qp, struct iovec loan);
void end_loan(struct qp *qp);
struct work *inbox_pop(struct qp *qp, bool is_lender);
void inbox_put_back(struct qp *qp, struct work *work);
bool is_nearly_full(const struct qp *qp);

/* socket.c */
void qp_start(struct qp *qp, struct iovec unsent, struct iovec early);
void qp_transmit(struct qp *qp);
void qp_progress(struct qp *qp, bool readable);
bool qp_receive(struct qp *qp, int flags);
void qp_resume(struct qp *qp);
void qp_fail(struct qp *qp, int code);
void qp_release(struct qp *qp);

/* wait.c */
typedef bool goal(const void *subject);
void qp_wait_briefly(struct qp *qp, goal *is_met, const void *subject, double deadline);
void qp_poll(struct qp *qp);
void qp_wait(struct qp *qp, int wake_fd, double deadline);
int qp_events(const struct qp *qp);

/* thread.c */
int thread_start(int *news_fd);
void thread_watch(struct qp *qp);
void thread_lease(struct qp *qp);
void thread_report(struct qp *qp);
struct qp *thread_next_reported(void (*keep)(struct qp *qp));
void thread_forget(struct qp *qp);
void thread_after_fork(void);

#endif
