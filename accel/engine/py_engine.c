/* The type Engine: its life, its state, and the methods by which its stream steers it.
 *
 * A queue pair's lock is never held while waiting for the GIL, nor the GIL while waiting for it.
 */
#include "py.h"

/* To win the GIL back from a busy thread takes 5 ms, so it is kept unless a system call is due. */
PyThreadState *drop_gil(PyThreadState *gil)
{
    return gil ? gil : PyEval_SaveThread();
}

/* Takes the lock. Returns what `leave` needs to take the GIL again, if that had to be dropped. */
PyThreadState *enter(Engine *self)
{
    if (!self->qp.contenders && !pthread_mutex_trylock(&self->qp.lock))
        return NULL;
    PyThreadState *gil = PyEval_SaveThread();
    qp_lock(&self->qp);
    return gil;
}

/* For a caller that goes on to attend to any news. */
void leave(Engine *self, PyThreadState *gil)
{
    qp_unlock(&self->qp, false);
    if (gil)
        PyEval_RestoreThread(gil);
}

/* Ends a call that has `sound` results, or else an error. The caller passes any news on itself,
 * which is quicker than waking the service thread; but after an error, that thread must. */
PyObject *tell(Engine *self, bool sound)
{
    PyObject *result = sound ? Py_NewRef(Py_None) : NULL;
    if (sound && self->qp.news) {
        Py_DECREF(result);
        result = PyObject_CallMethodObjArgs((PyObject *)self, names.on_news, NULL);
    }
    if (!result && self->qp.news)
        leave_and_report(self, enter(self));
    return result;
}

/* For a caller that has no interest in news. */
void leave_and_report(Engine *self, PyThreadState *gil)
{
    qp_unlock(&self->qp, true);
    if (gil)
        PyEval_RestoreThread(gil);
}

/* Sends what can now be sent, and leaves. */
static PyObject *proceed(Engine *self, PyThreadState *gil)
{
    if (has_output(&self->qp)) {
        gil = drop_gil(gil);
        qp_progress(&self->qp, false);
    }
    leave(self, gil);
    return Py_NewRef(Py_None);
}

/* ---- Life ---- */

static bool is_optional(PyObject *object, PyTypeObject *type)
{
    return require(object == Py_None || Py_TYPE(object) == type, PyExc_TypeError, "a wrong queue");
}

static bool read_terms(Engine *self, PyObject *args, PyObject *keywords)
{
    static char *terms[] = {
        "fd", "crc", "markers_in", "markers_out", "emss", "mulpdu", "ord", "ird", "inbound_limit",
        "domain", "stream", "send_depth", "send_cq", "recv_cq", "receives", "max_message",
        "max_unread", "overhead", "budget", "free_octets", "busy_poll", "paced", NULL,
    };
    struct qp *qp = &self->qp;
    int crc, markers_in, markers_out;
    size_t emss;
    PyObject *send_cq, *recv_cq, *receives, *budget;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "ipppnnnnnLLlO!O!OKKKOKdp", terms, &qp->fd, &crc, &markers_in,
            &markers_out, &emss, &qp->largest_mulpdu, &qp->ord, &qp->ird, &qp->inbound_limit,
            &qp->domain, &qp->stream, &qp->send_depth, CompletionsType, &send_cq, CompletionsType,
            &recv_cq, &receives, &qp->max_message, &qp->max_unread, &qp->overhead, &budget,
            &qp->free_octets, &qp->busy_poll, &qp->paced) ||
        !is_optional(receives, ReceivesType) || !is_optional(budget, BudgetType) ||
        !require(qp->largest_mulpdu >= MIN_MULPDU, PyExc_ValueError, "too small a MULPDU"))
        return false;
    self->send_cq = (Completions *)Py_NewRef(send_cq);
    self->recv_cq = (Completions *)Py_NewRef(recv_cq);
    qp->send_cq = &self->send_cq->cq;
    qp->recv_cq = &self->recv_cq->cq;
    if (receives != Py_None) {
        self->receives = (Receives *)Py_NewRef(receives);
        qp->rq = &self->receives->rq;
    }
    if (budget != Py_None) {
        self->budget = (Budget *)Py_NewRef(budget);
        qp->budget = &self->budget->budget;
    }
    qp->crc = crc ? kernel : NULL;
    qp->phase_in = markers_in ? 0 : NO_MARKERS;
    qp->phase_out = markers_out ? 0 : NO_MARKERS;
    set_emss(qp, emss);
    return true;
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Engine *self = (Engine *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    struct qp *qp = &self->qp;
    pthread_mutex_init(&qp->lock, NULL);
    qp->rtr = qp->first_flight = -1;
    for (int queue = 0; queue < QUEUES; queue++)
        qp->msn_in[queue] = qp->msn_out[queue] = 1;
    for (int right = 0; right < RIGHTS; right++)
        qp->rights[right] = true;
    self->calls = PyDict_New();
    self->errors = self->calls ? Py_BuildValue("[O]", Py_None) : NULL;
    if (!self->errors || !read_terms(self, args, keywords) ||
        (self->receives && PyDict_SetItem(self->recv_cq->held, (PyObject *)self, Py_None)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

#define OWNED(self)                                                                                \
    (PyObject *)self->send_cq, (PyObject *)self->recv_cq, (PyObject *)self->receives,              \
        (PyObject *)self->budget, self->calls, self->errors

static int engine_traverse(Engine *self, visitproc visit, void *arg)
{
    PyObject *all[] = {(PyObject *)Py_TYPE((PyObject *)self), OWNED(self)};
    return visit_all(all, sizeof all / sizeof *all, visit, arg);
}

static void engine_dealloc(Engine *self)
{
    PyObject_GC_UnTrack(self);
    qp_free(&self->qp);
    PyObject *all[] = {OWNED(self), self->lender ? self->loan_pin : NULL};
    for (size_t index = 0; index < sizeof all / sizeof *all; index++)
        Py_XDECREF(all[index]);
    free_object(self);
}

static struct iovec octets_of(PyObject *bytes)
{
    return (struct iovec){PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes)};
}

static PyObject *py_start(Engine *self, PyObject *args)
{
    PyObject *unsent, *early;
    int served, awaited;
    if (!PyArg_ParseTuple(args, "SSpp", &unsent, &early, &served, &awaited))
        return NULL;
    const struct iovec out = octets_of(unsent), in = octets_of(early);
    if (served && !atomic_exchange(&self->rooted, true))
        Py_INCREF((PyObject *)self);
    PyThreadState *gil = enter(self);
    self->qp.served = served;
    self->qp.parked = awaited;
    thread_lease(&self->qp);
    qp_start(&self->qp, out, in);
    return proceed(self, gil);
}

static PyObject *py_release(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    qp_release(&self->qp);
    leave(self, gil);
    if (atomic_exchange(&self->rooted, false))
        Py_DECREF(self);
    return Py_NewRef(Py_None);
}

/* ---- Progress ---- */

static PyObject *py_progress(Engine *self, PyObject *readable)
{
    PyThreadState *gil = drop_gil(enter(self));
    update_pause(&self->qp);
    qp_progress(&self->qp, readable == Py_True);
    leave(self, gil);
    return Py_NewRef(Py_None);
}

static PyObject *py_wait(Engine *self, PyObject *args)
{
    PyObject *waker;
    double deadline;
    if (!PyArg_ParseTuple(args, "Od", &waker, &deadline))
        return NULL;
    const int wake_fd = PyObject_AsFileDescriptor(waker);
    if (wake_fd < 0)
        return NULL;
    PyThreadState *gil = drop_gil(enter(self));
    qp_wait(&self->qp, wake_fd, deadline);
    leave(self, gil);
    return Py_NewRef(Py_None);
}

static PyObject *py_hand_back(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    self->qp.parked = self->qp.sleeping;
    leave_and_report(self, gil);
    return Py_NewRef(Py_None);
}

static PyObject *py_fail(Engine *self, PyObject *args)
{
    int code;
    if (!PyArg_ParseTuple(args, "i", &code))
        return NULL;
    PyThreadState *gil = drop_gil(enter(self));
    if (self->qp.running)
        qp_fail(&self->qp, code);
    return proceed(self, gil);
}

static PyObject *py_widen(Engine *self, PyObject *args)
{
    long long octets;
    if (!PyArg_ParseTuple(args, "L", &octets))
        return NULL;
    PyThreadState *gil = enter(self);
    self->qp.max_unread += (uint64_t)octets;
    return proceed(self, gil);
}

static PyObject *py_overdraw(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    self->qp.overdraft = self->qp.arriving;
    return proceed(self, gil);
}

static PyObject *py_allow(Engine *self, PyObject *args)
{
    int rights[RIGHTS];
    if (!PyArg_ParseTuple(args, "ppp", &rights[REMOTE_READ], &rights[REMOTE_WRITE],
                          &rights[REMOTE_ATOMIC]))
        return NULL;
    PyThreadState *gil = enter(self);
    memcpy(self->qp.rights, rights, sizeof rights);
    leave_and_report(self, gil);
    return Py_NewRef(Py_None);
}

static PyObject *py_resume(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    qp_resume(&self->qp);
    return proceed(self, gil);
}

/* ---- What the stream asks ---- */

static bool as_opcode(PyObject *object, int *opcode)
{
    const long value = PyLong_AsLong(object);
    *opcode = (int)value;
    return !PyErr_Occurred() && require(value == WRITE || value == READ_REQUEST || value == SEND,
                                        PyExc_ValueError, "no RTR has that opcode");
}

static PyObject *py_await_initiator(Engine *self, PyObject *rtr)
{
    int opcode = -1;
    if (rtr != Py_None && !as_opcode(rtr, &opcode))
        return NULL;
    PyThreadState *gil = enter(self);
    self->qp.rtr = opcode;
    self->qp.holding = true;
    return proceed(self, gil);
}

static PyObject *py_limit_first_flight(Engine *self, PyObject *args)
{
    long octets;
    if (!PyArg_ParseTuple(args, "l", &octets))
        return NULL;
    PyThreadState *gil = enter(self);
    self->qp.first_flight = octets;
    return proceed(self, gil);
}

static PyObject *py_lift_hold(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    self->qp.holding = false;
    self->qp.first_flight = -1;
    return proceed(self, gil);
}

static PyObject *py_post_empty(Engine *self, PyObject *kind)
{
    int opcode;
    if (!as_opcode(kind, &opcode))
        return NULL;
    PyThreadState *gil = enter(self);
    post_empty(&self->qp, (enum opcode)opcode);
    if (!self->qp.sent.fpdus) /* not even a response may go before the RTR (RFC 6581 section 5) */
        self->qp.responded = true;
    return proceed(self, gil);
}

/* The number by which work names an error, or 0 if there is no memory for one. */
static unsigned number_for(Engine *self, PyObject *error)
{
    return PyList_Append(self->errors, error) ? 0 : (unsigned)PyList_Size(self->errors) - 1;
}

static PyObject *py_drain(Engine *self, PyObject *error)
{
    const unsigned number = number_for(self, error);
    if (!number)
        return NULL;
    PyThreadState *gil = enter(self);
    self->qp.refusing = number;
    self->qp.draining = true;
    qp_resume(&self->qp);
    return proceed(self, gil);
}

static PyObject *py_flush(Engine *self, PyObject *error)
{
    const unsigned number = number_for(self, error);
    if (!number)
        return NULL;
    PyThreadState *gil = enter(self);
    qp_flush(&self->qp, number);
    return proceed(self, gil);
}

static PyObject *py_stop(Engine *self, PyObject *args)
{
    PyObject *error, *terminate;
    if (!PyArg_ParseTuple(args, "OO", &error, &terminate))
        return NULL;
    const struct iovec header = terminate == Py_None ? (struct iovec){0} : octets_of(terminate);
    if (!require(header.iov_len <= LARGEST_BODY, PyExc_ValueError, "not a Terminate header"))
        return NULL;
    const unsigned number = number_for(self, error);
    if (!number)
        return NULL;
    PyThreadState *gil = enter(self);
    qp_stop(&self->qp, number, header.iov_base, header.iov_len);
    PyObject *none = proceed(self, gil);
    forget_origin(self);
    if (!unpin_finished(self->send_cq, &self->qp) || !unpin_finished(self->recv_cq, &self->qp))
        Py_CLEAR(none);
    return none;
}

/* ---- State ---- */

static PyObject *py_refusal(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    const struct halt halt = self->qp.halt;
    const uint8_t *unparsed = self->qp.unparsed.iov_base; /* which a halt leaves as it is */
    leave(self, gil);
    if (!halt.check)
        return Py_NewRef(Py_None);
    const bool is_damaged = !strcmp(halt.check, "CRC") || !strcmp(halt.check, "MARKER");
    PyObject *header = as_bytes(halt.header, halt.header_size);
    PyObject *body = NULL;
    if (header)
        body = is_damaged ? as_bytes(unparsed, halt.length) : as_bytes(halt.body, halt.body_size);
    return Py_BuildValue("{sssNsnsNsKsK}", "check", halt.check, "header", header, "length",
                         (Py_ssize_t)halt.length, "body", body, "found",
                         (unsigned long long)halt.found, "due", (unsigned long long)halt.due);
}

static PyObject *py_waiting_segment(Engine *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    const struct halt halt = self->qp.pace == BEFORE_SEND ? self->qp.halt : (struct halt){0};
    leave_and_report(self, gil);
    return Py_BuildValue("Nn", as_bytes(halt.header, halt.header_size), (Py_ssize_t)halt.length);
}

static PyObject *py_counts(Engine *self, PyObject *sent)
{
    PyThreadState *gil = enter(self);
    const struct counts counts = sent == Py_True ? self->qp.sent : self->qp.received;
    leave_and_report(self, gil);
    return as_bytes(&counts, sizeof counts);
}

static PyObject *get_work_end(Engine *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(self->qp.work_end);
}

static PyObject *get_flag(Engine *self, void *state)
{
    return PyBool_FromLong(self->qp.state & (size_t)state);
}

static PyObject *get_failure(Engine *self, void *unused)
{
    return PyLong_FromLong(self->qp.failure);
}

#define FLAG(name, state) {name, (getter)get_flag, NULL, NULL, (void *)state}
#define COUNT(name, field) {name, get_count, NULL, NULL, (void *)offsetof(Engine, qp.field)}

static PyGetSetDef properties[] = {
    FLAG("halted", HALTED), FLAG("heard", HEARD), FLAG("spoken", SPOKEN), FLAG("at_rest", AT_REST),
    FLAG("idle", IDLE), FLAG("holding", HOLDING), FLAG("reading", READING),
    FLAG("writing", WRITING), FLAG("paused", PAUSED), FLAG("starved", STARVED),
    FLAG("eof", AT_EOF), FLAG("served", SERVED), FLAG("told", TOLD),
    FLAG("wants_receive", WANTS_RECEIVE),
    COUNT("posted", posted), COUNT("unread", unread_count), COUNT("arriving", arriving_size),
    {"work_end", (getter)get_work_end}, {"failure", (getter)get_failure},
    {NULL},
};

static PyMethodDef methods[] = {
    METHOD(start, VARARGS), METHOD(release, NOARGS),
    METHOD(perform, VARARGS), METHOD(post, VARARGS), METHOD(withdraw, O), METHOD(detach, O),
    METHOD(is_half_sent, O),
    METHOD(take, VARARGS), METHOD(end_loan, O), METHOD(has_message, NOARGS),
    METHOD(discard, NOARGS), METHOD(widen, VARARGS), METHOD(overdraw, NOARGS),
    METHOD(progress, O), METHOD(poll, VARARGS), METHOD(wait, VARARGS), METHOD(hand_back, NOARGS),
    METHOD(take_news, NOARGS), METHOD(fail, VARARGS),
    METHOD(await_initiator, O), METHOD(limit_first_flight, VARARGS), METHOD(lift_hold, NOARGS),
    METHOD(post_empty, O), METHOD(drain, O), METHOD(flush, O), METHOD(stop, VARARGS),
    METHOD(allow, VARARGS), METHOD(resume, NOARGS), METHOD(waiting_segment, NOARGS),
    METHOD(refusal, NOARGS), METHOD(counts, O),
    {NULL},
};

PyType_Spec engine_spec = {
    "iwarp.accel._native.Engine", sizeof(Engine), 0, COLLECTED | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){
        {Py_tp_new, engine_new},
        {Py_tp_traverse, engine_traverse},
        {Py_tp_dealloc, engine_dealloc},
        {Py_tp_getset, properties},
        {Py_tp_methods, methods},
        {0},
    },
};
