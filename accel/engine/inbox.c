/* The peer's Sends: the receive that each takes, those that wait for `recv`, and when they make
 * us stop reading. It follows rdmap/_receiver.py and iwarp/_endpoint/engine/inbox.py. */
#include "engine.h"

/* Moves what has come of a Send into memory of our own. */
static bool own(struct qp *qp, struct work *work, size_t capacity)
{
    uint8_t *memory = realloc(work->buffers.allocated, capacity + 1);
    if (!memory)
        return qp_out_of_memory(qp);
    if (!work->buffers.allocated && work->done)
        memcpy(memory, work->collected, work->done);
    if (work == qp->borrower)
        qp->borrower = NULL;
    work->collected = work->buffers.allocated = memory;
    work->capacity = capacity;
    return true;
}

/* Only the oldest unread Send may use the buffer of the caller that is waiting for it. */
static void pass_loan_on(struct qp *qp)
{
    struct work *work = qp->arriving;
    if (!qp->loan.iov_len || qp->borrower || qp->unread.head || !work || !work->collects ||
        work->done > qp->loan.iov_len)
        return;
    if (work->done)
        memcpy(qp->loan.iov_base, work->collected, work->done);
    free(work->buffers.allocated);
    work->buffers.allocated = NULL;
    work->collected = qp->loan.iov_base;
    work->capacity = qp->loan.iov_len;
    qp->borrower = work;
}

void begin_loan(struct qp *qp, struct iovec loan)
{
    if (qp->rq) /* a ring's receives go to a completion queue, which would outlast the loan */
        return;
    qp->loan = loan;
    pass_loan_on(qp);
}

/* For want of memory a Send is lost, so the connection is to end, and none may come after it. */
static void lose_all(struct qp *qp)
{
    list_free(&qp->unread);
    qp->held = 0;
    work_free(qp->arriving);
    qp->arriving = qp->borrower = NULL;
}

/* The caller's buffer is not touched again. */
void end_loan(struct qp *qp)
{
    if (qp->borrower && !own(qp, qp->borrower, qp->borrower->done))
        lose_all(qp);
    qp->loan = (struct iovec){0};
}

/* It takes memory only as octets arrive. */
static bool make_room(struct qp *qp, struct work *work, const struct input *in)
{
    const size_t end = work->done + in->size;
    if (end > work->capacity && !own(qp, work, least(in->last ? end : 2 * end, work->length)))
        return false;
    if (in->size)
        cursor_set(&work->buffers, work->collected + work->done, in->size);
    return true;
}

/* Finds the receive for a Send that begins. While we close, one that finds none is dropped. */
static bool begin_receive(struct qp *qp)
{
    struct work *work = NULL;
    const bool has_receive = qp->rq ? rq_take(qp->rq, &work) : qp->max_unread > 0;
    if (!has_receive && !qp->draining) {
        if (!qp->paced)
            return qp_halt(qp, "RECEIVE", 0, 0);
        qp->pace = BEFORE_SEND;
        return false;
    }
    if (!work) {
        struct rq *ring = has_receive ? qp->rq : NULL;
        if (!(work = work_new(SEND))) {
            if (ring)
                rq_repost(ring);
            return qp_out_of_memory(qp);
        }
        work->is_receive = true;
        work->collects = has_receive;
        work->length = ring ? ring->size : has_receive ? qp->max_message : UINT32_MAX;
        work->ring = ring;
    }
    if (work->ring) {
        work->python.request = work->ring->request;
        work->python.id = work->ring->id;
    }
    work->origin = qp;
    qp->arriving = work;
    pass_loan_on(qp);
    return true;
}

static void end_receive(struct qp *qp, unsigned error)
{
    struct work *work = qp->arriving;
    qp->arriving = NULL;
    qp->inside_send = qp->overdraft = false;
    qp->partial[SEND_QUEUE] = (struct reassembly){0};
    work->error = error;
    if (work->owner == POSTER || (work->ring && !error)) {
        qp->told = qp->told || error;
        qp->untaken_receives++;
        if (cq_push(qp->recv_cq, work, false))
            qp->news |= OF_WORK;
    } else if (work->collects && !error && !qp->discards && !qp->draining) {
        list_push(&qp->unread, work);
        qp->held += work->done + qp->overhead;
        qp->unread_count = (long)qp->unread.count;
        if (qp->wants_message && atomic_exchange(&qp->wants_message, false))
            qp->news |= OF_WORK;
    } else {
        if (work->ring)
            rq_repost(work->ring);
        if (work == qp->borrower)
            qp->borrower = NULL;
        work_free(work);
    }
}

void flush_arriving(struct qp *qp, unsigned error)
{
    if (qp->arriving)
        end_receive(qp, error);
}

/* It takes a receive, but not its buffer (RFC 7306 section 6.3). */
static bool place_immediate(struct qp *qp, struct work *work, const struct input *in)
{
    struct reassembly *partial = &qp->partial[SEND_QUEUE];
    const size_t total = partial->size + in->size;
    if (qp->inside_send || total > IMMEDIATE_SIZE || (in->last && total < IMMEDIATE_SIZE))
        return qp_halt(qp, "IMMEDIATE", 0, 0);
    if (in->offset != partial->size)
        return qp_halt(qp, "MO", in->offset, partial->size);
    struct cursor sink;
    cursor_set(&sink, work->body + partial->size, in->size);
    fill(in, &sink);
    partial->size = total;
    partial->capacity = IMMEDIATE_SIZE;
    return true;
}

/* Only an STag that is open to one stream alone may go (RFC 5040 section 8.1.1, rule 7). */
static bool invalidate(struct qp *qp, uint32_t stag)
{
    struct region *region = region_find(qp, stag);
    const bool allowed = region && region->stream &&
                         (region->rights[REMOTE_READ] || region->rights[REMOTE_WRITE] ||
                          region->rights[REMOTE_ATOMIC]);
    if (allowed)
        region->valid = false;
    region_drop(region);
    return allowed || qp_halt(qp, "INVALIDATE", 0, 0);
}

static bool place_send(struct qp *qp, struct work *work, const struct input *in)
{
    if (in->offset != work->done)
        return qp_halt(qp, "MO", in->offset, work->done);
    if (work->done + in->size > work->length)
        return qp_halt(qp, "FIT", 0, work->length);
    if (work->collects && !make_room(qp, work, in))
        return false;
    if (in->last && operations[in->opcode].invalidates && !invalidate(qp, in->stag))
        return false;
    fill(in, &work->buffers);
    work->done += in->size;
    qp->inside_send = true;
    return true;
}

bool take_send(struct qp *qp, const struct input *in)
{
    if (!qp->arriving && !begin_receive(qp))
        return false;
    struct work *work = qp->arriving;
    if (!(in->opcode >= IMMEDIATE ? place_immediate(qp, work, in) : place_send(qp, work, in)))
        return false;
    if (in->last) {
        work->opcode = in->opcode;
        work->stag = in->stag;
        end_receive(qp, 0);
        if (qp->paced && !qp->draining)
            qp->pace = AFTER_SEND;
    }
    return true;
}

/* The oldest unread Send. Only for the lender can it still lie in the loan. */
struct work *inbox_pop(struct qp *qp, bool is_lender)
{
    struct work *work = qp->unread.head;
    if (!work || (work == qp->borrower && !is_lender && !own(qp, work, work->done)))
        return NULL;
    if (work == qp->borrower)
        qp->borrower = NULL;
    list_pop(&qp->unread);
    qp->held -= work->done + qp->overhead;
    return work;
}

/* For a Send that could not be handed to the caller after all. */
void inbox_put_back(struct qp *qp, struct work *work)
{
    list_push_front(&qp->unread, work);
    qp->held += work->done + qp->overhead;
    if (!work->buffers.allocated && !own(qp, work, work->done))
        lose_all(qp);
}

bool is_nearly_full(const struct qp *qp)
{
    return qp->held > qp->max_unread / 4 * 3;
}

bool is_over_budget(const struct qp *qp)
{
    return qp->budget && qp->budget->held >= qp->budget->limit && !qp->overdraft;
}

/* Charges the listener's budget with what we hold, and decides whether to go on reading. */
void update_pause(struct qp *qp)
{
    const uint64_t unfinished = qp->arriving && qp->arriving->collects ? qp->arriving->done : 0;
    const long long holding = (long long)(qp->held + unfinished);
    if (holding != qp->charged || (long)unfinished != qp->arriving_size) {
        if (qp->budget)
            qp->budget->held += holding - qp->charged;
        qp->charged = holding;
        qp->arriving_size = (long)unfinished;
        qp->unread_count = (long)qp->unread.count;
    }
    const bool is_open = !qp->refusing;
    qp->starved = is_open && is_over_budget(qp) && qp->held + unfinished > qp->free_octets;
    const bool is_full = qp->held && qp->held >= qp->max_unread;
    qp->paused = qp->starved || (is_open && (is_full || qp->backed_up));
}
