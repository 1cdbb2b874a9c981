/* The methods of an Engine by which work goes in and results come out. */
#include "py.h"

/* Has Python raise the error for this reason. */
static PyObject *refuse(Engine *self, const char *reason)
{
    return PyObject_CallMethod((PyObject *)self, "refuse", "s", reason);
}

static bool is_beyond_ord(const Engine *self, const struct work *work)
{
    const bool is_open = PyList_Size(self->errors) == 1;
    return !self->qp.ord && operations[work->opcode].queue == REQUEST_QUEUE && is_open;
}

/* ---- Calls ---- */

static bool is_finished(const void *work)
{
    return ((const struct work *)work)->finished;
}

/* Hands back finished work. What cannot be, for want of memory, is left for the next time. */
static bool return_all(Engine *self, struct list *works)
{
    while (works->head) {
        struct work *work = list_pop(works);
        if (return_work(self, work))
            continue;
        list_push_front(works, work);
        PyThreadState *gil = enter(self);
        while (works->head)
            list_push(&self->qp.returned, list_pop(works));
        leave(self, gil);
        return false;
    }
    return true;
}

PyObject *py_perform(Engine *self, PyObject *args)
{
    PyObject *request;
    double deadline;
    if (!PyArg_ParseTuple(args, "Od", &request, &deadline))
        return NULL;
    struct work *work = as_work(request, CALLER, self->calls, self);
    if (!work)
        return NULL;
    if (is_beyond_ord(self, work)) {
        forget_work(work);
        return refuse(self, "ord");
    }
    struct qp *qp = &self->qp;
    PyThreadState *gil = drop_gil(enter(self));
    qp->direct = work;
    post(qp, work);
    qp_progress(qp, false);
    if (!work->finished && deadline > 0)
        qp_wait_briefly(qp, is_finished, work, deadline);
    qp->direct = NULL;
    struct list finished = {0};
    if (work->finished)
        list_push(&finished, work);
    leave(self, gil);
    if (!finished.head)
        return Py_NewRef(Py_None);
    forget_spent(self->send_cq);
    return tell(self, return_all(self, &finished));
}

PyObject *py_take_news(Engine *self, PyObject *unused)
{
    struct qp *qp = &self->qp;
    const unsigned news = qp->news ? atomic_exchange(&qp->news, 0) : 0;
    if (qp->state & RETURNED) {
        PyThreadState *gil = enter(self);
        struct list returned = qp->returned;
        qp->returned = (struct list){0};
        leave(self, gil);
        if (!return_all(self, &returned))
            return NULL;
    }
    return PyBool_FromLong(news & (OF_STATE | OF_FIRST_FPDU));
}

PyObject *py_withdraw(Engine *self, PyObject *request)
{
    struct qp *qp = &self->qp;
    struct list *list;
    PyThreadState *gil = enter(self);
    struct work *work = find_call(qp, request, &list);
    const bool is_waiting = work && list == &qp->waiting;
    if (is_waiting) {
        list_remove(list, work);
        gil = drop_gil(gil);
        qp_progress(qp, false); /* what waited behind it may now go */
    }
    leave(self, gil);
    if (is_waiting)
        forget_work(work);
    return PyBool_FromLong(is_waiting);
}

PyObject *py_detach(Engine *self, PyObject *request)
{
    struct list *list;
    PyThreadState *gil = drop_gil(enter(self));
    struct work *work = find_call(&self->qp, request, &list);
    const bool sound = !work || detach(work);
    leave(self, gil);
    if (!sound)
        return PyErr_NoMemory();
    PyObject *holder = work ? PyObject_GetItem(self->calls, request) : NULL;
    if (holder)
        unpin(holder);
    Py_XDECREF(holder);
    PyErr_Clear(); /* it may have finished since */
    return Py_NewRef(Py_None);
}

PyObject *py_is_half_sent(Engine *self, PyObject *request)
{
    PyThreadState *gil = enter(self);
    const struct work *work = self->qp.out.work;
    const bool is_half_sent = work && work->python.request == request && work->done;
    leave(self, gil);
    return PyBool_FromLong(is_half_sent);
}

/* ---- Posted work ---- */

/* Takes places for all the work, and posts the receives; or else gives the reason why not. */
static const char *admit(Engine *self, const struct list *sends, struct list *receives)
{
    struct qp *qp = &self->qp;
    const long count = (long)sends->count;
    for (const struct work *work = sends->head; work; work = work->next)
        if (is_beyond_ord(self, work))
            return "ord";
    const char *full = NULL;
    if (atomic_fetch_add(&qp->posted, count) + count > qp->send_depth)
        full = "send";
    else if (!cq_reserve(qp->send_cq, count))
        full = "completion";
    else if (receives->head && (full = post_receives(self->receives, receives)))
        qp->send_cq->reserved -= count;
    if (full)
        qp->posted -= count;
    return full;
}

PyObject *py_post(Engine *self, PyObject *args)
{
    PyObject *send_requests, *receive_requests = NULL;
    struct list sends = {0}, receives = {0};
    if (!PyArg_ParseTuple(args, self->receives ? "O|O" : "O", &send_requests, &receive_requests) ||
        !as_works(send_requests, self->send_cq->held, self, &sends))
        return NULL;
    const bool sound =
        !receive_requests || as_works(receive_requests, self->receives->held, NULL, &receives);
    const char *reason = sound ? admit(self, &sends, &receives) : NULL;
    if (!sound || reason) {
        forget_works(&sends);
        forget_works(&receives);
        return sound ? refuse(self, reason) : NULL;
    }
    struct qp *qp = &self->qp;
    PyThreadState *gil = enter(self);
    while (sends.head)
        post(qp, list_pop(&sends));
    if (has_output(qp) && !reads_can_wait(qp)) {
        gil = drop_gil(gil);
        qp_progress(qp, false);
    }
    leave(self, gil);
    forget_spent(self->send_cq);
    return tell(self, !(qp->state & STOPPED) || unpin_finished(self->send_cq, qp));
}

static bool has_completion(const void *cq)
{
    return ((const struct cq *)cq)->count;
}

PyObject *py_poll(Engine *self, PyObject *args)
{
    Completions *completions;
    double deadline;
    if (!PyArg_ParseTuple(args, "O!d", CompletionsType, &completions, &deadline))
        return NULL;
    PyThreadState *gil = drop_gil(enter(self));
    if (deadline > 0)
        qp_wait_briefly(&self->qp, has_completion, &completions->cq, deadline);
    else
        qp_poll(&self->qp);
    leave(self, gil);
    return tell(self, true);
}

/* ---- Sends for `recv` ---- */

static bool has_unread(const void *qp)
{
    return ((const struct qp *)qp)->unread.head;
}

/* The payload: in `view` if that is given and takes it, and otherwise as bytes. */
static PyObject *payload_of(const struct work *work, PyObject *view, struct iovec room)
{
    if (!view || work->done > room.iov_len || work->opcode >= IMMEDIATE)
        return as_bytes(work->collected, work->done);
    if (work->done && work->collected != room.iov_base)
        memcpy(room.iov_base, work->collected, work->done);
    return PySequence_GetSlice(view, 0, (Py_ssize_t)work->done);
}

static PyObject *message_of(Engine *self, const struct work *work, PyObject *view, struct iovec room)
{
    PyObject *invalidated = invalidated_by(work);
    PyObject *immediate = invalidated ? immediate_of(work) : NULL;
    PyObject *data = immediate ? payload_of(work, view, room) : NULL;
    PyObject *solicited = operations[work->opcode].solicits ? Py_True : Py_False;
    PyObject *message = data ? PyObject_CallMethodObjArgs((PyObject *)self, names.message, data,
                                                          solicited, invalidated, immediate, NULL)
                             : NULL;
    Py_XDECREF(data);
    Py_XDECREF(immediate);
    Py_XDECREF(invalidated);
    return message;
}

/* Appends the message to `taken`, or else leaves it for the next call. */
static bool hand_over(Engine *self, struct work *work, PyObject *taken, PyObject *view,
                      struct iovec room)
{
    PyObject *message = message_of(self, work, view, room);
    const bool sound = message && !PyList_Append(taken, message);
    Py_XDECREF(message);
    if (sound) {
        work_free(work);
        return true;
    }
    PyThreadState *gil = enter(self);
    inbox_put_back(&self->qp, work);
    self->qp.news |= OF_WORK;
    leave(self, gil);
    return false;
}

/* Needs the lock. Returns the pin of the loan, for its lender to let go of. */
static PyObject *take_loan_back(Engine *self)
{
    end_loan(&self->qp);
    self->lender = NULL;
    return self->loan_pin;
}

PyObject *py_take(Engine *self, PyObject *args)
{
    PyObject *taken, *view = NULL, *pinned = NULL, *ended = NULL;
    double deadline;
    struct iovec room = {0};
    if (!PyArg_ParseTuple(args, "Od|O", &taken, &deadline, &view) ||
        (view && !(pinned = pin(view, true, &room))))
        return NULL;
    struct qp *qp = &self->qp;
    PyThreadState *gil = enter(self);
    if (view && !self->lender) {
        self->lender = view;
        self->loan_pin = pinned;
        pinned = NULL;
        begin_loan(qp, room);
    }
    if (!qp->unread.head && deadline > 0) {
        gil = drop_gil(gil);
        qp_wait_briefly(qp, has_unread, qp, deadline);
    }
    const bool is_lender = view && self->lender == view;
    struct work *work = inbox_pop(qp, is_lender);
    if (work && is_lender)
        ended = take_loan_back(self);
    if (work && is_nearly_full(qp))
        qp->used = true; /* which keeps the progress thread from reading further ahead */
    leave(self, gil);
    const bool sound = !work || hand_over(self, work, taken, view, room);
    Py_XDECREF(pinned);
    Py_XDECREF(ended);
    return work ? tell(self, sound) : Py_NewRef(Py_None);
}

PyObject *py_end_loan(Engine *self, PyObject *view)
{
    if (self->lender == view) {
        PyThreadState *gil = enter(self);
        PyObject *ended = take_loan_back(self);
        leave_and_report(self, gil);
        Py_DECREF(ended);
    }
    return Py_NewRef(Py_None);
}

PyObject *py_has_message(Engine *self, PyObject *unused)
{
    if (!self->qp.unread_count)
        self->qp.wants_message = true;
    return PyBool_FromLong(self->qp.unread_count);
}

PyObject *py_discard(Engine *self, PyObject *unused)
{
    struct qp *qp = &self->qp;
    PyThreadState *gil = enter(self);
    qp->discards = true;
    while (qp->unread.head)
        work_free(inbox_pop(qp, true));
    leave(self, gil);
    return Py_NewRef(Py_None);
}
