/* The fast path: a queue pair whose state Python has lent. docs/architecture.md explains it.
 *
 * It may accept an FPDU, but only Python may refuse one. Whatever it does not expect is a miss:
 * it stops before that FPDU, and does no more until Python has reclaimed the state.
 * rdmap/_handover.py has the same enums and structures, and says what each field means.
 */
#ifndef IWARP_QP_H
#define IWARP_QP_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "stags.h"

enum { WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INV, SEND_SE, SEND_SE_INV, OPCODES };
enum stage { DONE, BEGUN, WAITING, OWED, ARRIVING, UNREAD, RETURNED, STAGES };
enum { FENCED = 1, ORDERED = 2, FINISHED = 4, UNDER_WAY = 8, COLLECTS = 16, DIRECT = 32 };
enum { END_OF_STREAM = -1, REQUEST_SIZE = 28, SCRATCH_SIZE = 384 * 1024, MAX_PIECES = 128 };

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
};

struct counters {
    int64_t octets, fpdus, messages[OPCODES];
};

struct numbers {
    int64_t crc, phase_in, phase_out, mulpdu, emss, span, max_record, max_padded, max_uncut;
    int64_t ord, ird, max_message, max_unread;
    int64_t msn_in[2], msn_out[2], writing, responded, work_end, read_error, send_error;
    struct counters sent, received;
};

struct octets {
    uint8_t *memory;
    size_t start, size;
};

struct qp {
    struct numbers n;
    struct owner owner;
    const struct crc_kernel *crc;
    struct list at[STAGES], *posted; /* the posted receives may be shared */
    struct work *sending;            /* the message that is being framed */
    struct work *loan, *borrower;    /* a waiting caller's buffer, and the Send that is in it */
    struct octets unread, unsent;
    int64_t reads, owed, held, held_by_python, mss_due;
    bool lent, missed;
    bool news, notify; /* Python has something to collect; an unread Send is to count as that */

    /* progress.c */
    pthread_mutex_t lock; /* its holder alone may use the descriptor and the rest */
    _Atomic int contenders;
    int fd, waiters, shared;
    bool blocking;
    double busy_poll, spin_until;

    /* thread.c */
    struct qp *next_leased;
    _Atomic bool used, readable;
    bool served, parked, leased, reported;
    unsigned armed;
};

/* What one `sendmsg` takes. */
struct record {
    struct iovec pieces[MAX_PIECES];
    size_t count, size, limit;
    bool mixed; /* not all of its FPDUs are full */
    uint8_t *free;
};

static inline void push(struct list *list, struct work *work)
{
    work->next = NULL;
    *(list->head ? &list->tail->next : &list->head) = work;
    list->tail = work;
}

static inline struct work *pop(struct list *list)
{
    struct work *work = list->head;
    if (work)
        list->head = work->next;
    return work;
}

static inline void miss(struct qp *qp) { qp->missed = qp->news = true; }

/* receive.c: executes whole FPDUs, and returns how many octets they take up. */
size_t execute(struct qp *qp, const uint8_t *data, size_t size);
void lend_buffer(struct qp *qp, struct work *loan);
/* Moves a Send out of the loan, which is then not touched again. */
void end_borrowing(struct qp *qp);
struct work *take_unread(struct qp *qp, bool in_own_loan);

/* transmit.c */
bool may_begin(const struct qp *qp, const struct work *work);
bool has_output(const struct qp *qp);
void build_record(struct qp *qp, struct record *record);
/* Passes finished work on. `flushed` says that TCP has taken all that was framed. */
void retire(struct qp *qp, bool flushed);

/* progress.c. All but the first need the lock. */
void qp_lock(struct qp *qp);
void qp_progress(struct qp *qp, bool readable);
bool qp_may_wait(struct qp *qp, double deadline);
void qp_wait(struct qp *qp, enum stage goal, int wake_fd, double deadline);
void qp_stop(struct qp *qp);

/* thread.c: the progress thread, which serves the queue pairs that no caller is waiting on. */
int thread_start(int report_fd);
void thread_after_fork(void);
void thread_watch(struct qp *qp);
void thread_lease(struct qp *qp);
void thread_forget(struct qp *qp);

#endif
