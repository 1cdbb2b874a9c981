/* The order of our own work: when each may start, and when it is reported (RFC 5040 section 5.5).
 * It follows rdmap/_send_queue.py. */
#include "engine.h"

enum { FRAMING = 64, NULL_STAG = 1, MOST_DEFERRED = 16, LARGEST_DEFERRED = 16 * 1024 };

static bool asks(const struct work *work)
{
    return operations[work->opcode].queue == REQUEST_QUEUE;
}

void post(struct qp *qp, struct work *work)
{
    work->origin = qp;
    if (work->owner == POSTER) {
        if (qp->first_posted)
            qp->last_posted->next_posted = work;
        else
            qp->first_posted = work;
        qp->last_posted = work;
    }
    if (qp->refusing)
        finish(qp, work, qp->refusing);
    else
        list_push(&qp->waiting, work);
}

void post_empty(struct qp *qp, enum opcode opcode)
{
    struct work *work = work_new(opcode);
    if (!work) {
        qp_out_of_memory(qp);
        return;
    }
    if (opcode != SEND)
        work->stag = work->sink_stag = NULL_STAG;
    list_push(&qp->internal, work);
}

static long flight_size(const struct work *work)
{
    return FRAMING + (asks(work) ? 0 : (long)least(work->length, 1 << 30));
}

static bool exceeds_first_flight(const struct qp *qp, const struct work *work)
{
    return qp->first_flight >= 0 && flight_size(work) > qp->first_flight;
}

/* The next work, if ORD and its fence let it start. */
struct work *startable(const struct qp *qp)
{
    if (qp->internal.head)
        return qp->internal.head;
    struct work *work = qp->waiting.head;
    if (!work || !qp->outstanding.head)
        return work;
    const bool at_ord = asks(work) && qp->outstanding.count >= qp->ord;
    return at_ord || work->fence || exceeds_first_flight(qp, work) ? NULL : work;
}

/* A caller that has completions still to take is likely to post a Read for each. So small Reads wait
 * to share a system call, until they are as many as those completions or the caller's lease ends. */
bool reads_can_wait(const struct qp *qp)
{
    if (!qp->leased || !qp->parked || qp->sleeping || qp->owed || qp->unsent.iov_len ||
        qp->out.active || qp->internal.head || (long)qp->waiting.count >= qp->send_cq->count)
        return false;
    const struct work *work = qp->waiting.head;
    for (size_t count = 0; work && count < MOST_DEFERRED; count++, work = work->next)
        if (work->opcode != READ_REQUEST || work->length > LARGEST_DEFERRED)
            return false;
    return !work;
}

struct work *start_work(struct qp *qp)
{
    struct work *work = startable(qp);
    if (!work)
        return NULL;
    if (work->owner != ENGINE && exceeds_first_flight(qp, work))
        post_empty(qp, READ_REQUEST);
    else if (work->owner != ENGINE && qp->first_flight >= 0)
        qp->first_flight -= flight_size(work);
    work = list_pop(qp->internal.head ? &qp->internal : &qp->waiting);
    if (asks(work))
        list_push(&qp->outstanding, work);
    return work;
}

static void report_posted(struct qp *qp)
{
    while (qp->first_posted && qp->first_posted->finished) {
        struct work *work = qp->first_posted;
        qp->first_posted = work->next_posted;
        qp->posted--;
        if (work->error)
            qp->told = true;
        if (!work->signalled && !work->error)
            cq_spend(qp->send_cq, work);
        else if (cq_push(qp->send_cq, work, false))
            qp->news |= OF_WORK;
    }
}

/* Takes work that is in no list. */
void finish(struct qp *qp, struct work *work, unsigned error)
{
    work->finished = true;
    work->error = error;
    if (work->owner == ENGINE)
        work_free(work);
    else if (work->owner == POSTER)
        report_posted(qp);
    else if (work != qp->direct)
        list_push(&qp->returned, work);
}

void finish_all(struct qp *qp, struct list *list, unsigned error)
{
    while (list->head) {
        if (list == &qp->framed && !error && list->head->owner != ENGINE)
            qp->work_end = qp->sent.octets;
        finish(qp, list_pop(list), error);
    }
}

/* A call's unfinished work, and the list that it is in, which is none while it is being framed. */
struct work *find_call(struct qp *qp, const void *request, struct list **list)
{
    struct list *lists[] = {&qp->waiting, &qp->framed, &qp->outstanding};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++) {
        *list = lists[index];
        for (struct work *work = (*list)->head; work; work = work->next)
            if (work->python.request == request)
                return work;
    }
    *list = NULL;
    return qp->out.work && qp->out.work->python.request == request ? qp->out.work : NULL;
}

/* Leaves the caller's buffers: a Send or Write goes on from a copy, and a Read into nothing. */
bool detach(struct work *work)
{
    const size_t left = asks(work) ? 0 : work->length - work->done;
    uint8_t *copy = NULL;
    if (left) {
        if (!(copy = malloc(left)))
            return false;
        cursor_gather(&work->buffers, copy, left);
    }
    free(work->buffers.allocated);
    work->buffers = (struct cursor){.allocated = copy};
    if (copy)
        cursor_set(&work->buffers, copy, left);
    return true;
}
