/* The fast path: a queue pair whose state Python has lent. docs/architecture.md explains it.
 *
 * It may accept an FPDU, but only Python may refuse one. Whatever it does not expect is a miss:
 * it stops before that FPDU, and does no more until Python has reclaimed the state.
 * rdmap/_entries.py and rdmap/_handover.py say what each stage, flag and number means.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "../framing.h"

enum { WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INV, SEND_SE, SEND_SE_INV, OPCODES };
enum stage { DONE, UNREAD, BEGUN, WAITING, OWED, ARRIVING, RETURNED, STAGES };
enum { FENCED = 1, ORDERED = 2, FINISHED = 4, UNDER_WAY = 8, COLLECTS = 16, OPAQUE = 32, QUIET = 64 };
enum { DDP_VERSION = 1, RDMAP_VERSION = 0x40, REQUEST_SIZE = 28, MESSAGE_OVERHEAD = 512 };
enum { REMOTE_READ = 1, REMOTE_WRITE = 2, END_OF_STREAM = -1, SHARED_WAITS = 1000 };

struct work {
    struct work *next;
    unsigned stage, opcode, flags, stag, sink_stag;
    unsigned long long length, done, offset, sink_offset;
    uint8_t *data;   /* the source or the sink */
    uint8_t *memory; /* the same, if it is ours to free */
    size_t capacity;
    bool posted; /* Python made it, and keeps more behind it */
};

struct list {
    struct work *head, *tail;
    size_t count;
};

struct region {
    struct region *next;
    long long domain, stream; /* stream 0 stands for all of the domain's */
    unsigned stag, rights;
    _Atomic bool valid;
    unsigned long long offset, size;
    uint8_t *base;
};

struct numbers {
    int64_t domain, stream, report_fd, busy_poll, max_message, max_unread, held, wanted;
    int64_t crc, ord, ird, mulpdu, emss, span, max_record, max_padded, max_uncut;
    int64_t read_error, send_error, phase_in, phase_out, msn_in[2], msn_out[2];
    int64_t writing, responded, work_end;
    struct {
        int64_t octets, fpdus, messages[OPCODES];
    } sent, received;
};

struct qp {
    pthread_mutex_t lock; /* its holder alone may use the descriptor, and the rest of this */
    _Atomic int contenders;
    struct numbers n;
    const struct crc_kernel *crc;
    struct list at[STAGES], *posted;    /* the posted receives may be shared */
    struct work *sending, *direct;      /* being framed; awaited by the holder of the lock */
    struct iovec unread, unsent, loan;  /* the loan is the buffer of a caller that is waiting */
    int64_t reads, held, taken, mss_due; /* `taken` is how much of `unsent` has gone */
    bool lent, missed, news;            /* news is something for Python to look at */

    int fd, wake_fd, polled, shared; /* progress.c */
    bool blocking;
    double spin_until;

    struct qp *next_leased; /* thread.c */
    _Atomic bool used, readable;
    bool parked, leased, reported;
    unsigned armed;
};

/* What one `sendmsg` takes. */
struct record {
    struct iovec pieces[128];
    size_t count, size, limit;
    bool mixed; /* not all of its FPDUs are full */
    uint8_t *free;
};

static inline void push(struct list *list, struct work *work)
{
    work->next = NULL;
    *(list->count++ ? &list->tail->next : &list->head) = work;
    list->tail = work;
}

static inline struct work *pop(struct list *list)
{
    struct work *work = list->head;
    list->head = work ? work->next : NULL;
    list->count -= work != NULL;
    return work;
}

static inline void miss(struct qp *qp) { qp->missed = qp->news = true; }

static inline bool nearly_full(const struct qp *qp) { return qp->held > qp->n.max_unread / 4 * 3; }

/* A miss that ends the connection. `error` is the number for reads, or the one for sends. */
static inline void fail(struct qp *qp, int64_t *error, int code)
{
    *error = code;
    miss(qp);
}

/* stags.c. Its lock also guards every list of posted receives. */
void table_lock(void), table_unlock(void), table_after_fork(void);
void region_add(struct region *region), region_remove(struct region *region);
uint8_t *region_hold(const struct qp *qp, uint32_t stag, unsigned right, uint64_t at, size_t size);
bool region_invalidate(const struct qp *qp, uint32_t stag);

/* receive.c */
size_t execute(struct qp *qp, const uint8_t *data, size_t size);
void begin_loan(struct qp *qp), end_loan(struct qp *qp);

/* transmit.c */
bool has_output(const struct qp *qp);
void build_record(struct qp *qp, struct record *record), retire(struct qp *qp, bool flushed);

/* progress.c */
void keep(struct qp *qp, struct iovec *kept, const struct iovec *end, size_t size);
void qp_progress(struct qp *qp, bool readable), qp_stop(struct qp *qp);
void qp_wait(struct qp *qp, enum stage goal, int wake_fd, double deadline);
void qp_lock(struct qp *qp), qp_unlock(struct qp *qp, bool tells);

/* thread.c */
int thread_start(void);
void thread_watch(struct qp *qp), thread_lease(struct qp *qp), thread_forget(struct qp *qp);
void thread_after_fork(void);
