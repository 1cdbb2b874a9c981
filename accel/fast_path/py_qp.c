/* The type FastPath: a queue pair, or a queue of posted receives.
 *
 * A queue pair's lock is never held while waiting for the GIL, nor the GIL while waiting for it.
 */
#include "py.h"

#include <errno.h>

enum { BLOCKED = 1, MISSED = 2, HAS_UNREAD = 4, EACH_QUIET = 8 };

static unsigned generation = 1; /* a fork adds one */

typedef struct {
    PyObject_HEAD
    struct qp qp;
    struct list posted;
    Py_buffer loan; /* pins the queue pair's */
    PyObject *receives; /* whose `posted` the queue pair takes from */
    unsigned generation;
} FastPath;

static void install(struct qp *qp, struct list *works)
{
    for (struct work *w; (w = pop(works)); push(&qp->at[w->stage], w)) {
        qp->reads += w->stage == BEGUN && w->opcode == READ_REQUEST && !(w->flags & FINISHED);
        qp->sending = w->flags & UNDER_WAY && w->stage != ARRIVING ? w : qp->sending;
    }
}

static void move_out(struct qp *qp, enum stage stage, struct list *works)
{
    for (struct work *work; (work = pop(&qp->at[stage])); push(works, work))
        work->stage = stage;
}

/* ---- The lock ---- */

/* To win the GIL back from a busy thread takes 5 ms, so it is kept unless a system call is due. */
static PyThreadState *drop_gil(PyThreadState *gil) { return gil ? gil : PyEval_SaveThread(); }

/* Returns what `leave` needs to take the GIL again, if that had to be dropped. */
static PyThreadState *enter(FastPath *self)
{
    PyThreadState *gil = NULL;
    if (self->generation != generation) { /* what a child inherits is its parent's */
        self->generation = generation;
        self->qp = (struct qp){.lock = PTHREAD_MUTEX_INITIALIZER};
    }
    if (self->qp.contenders || pthread_mutex_trylock(&self->qp.lock)) {
        gil = drop_gil(gil);
        qp_lock(&self->qp);
    }
    self->qp.shared = self->qp.polled ? SHARED_WAITS : self->qp.shared;
    return gil;
}

static void leave(struct qp *qp, PyThreadState *gil, bool tells)
{
    qp_unlock(qp, tells && gil);
    if (gil)
        PyEval_RestoreThread(gil);
}

/* ---- What the transport calls, under its own lock ---- */

static PyObject *py_lend(FastPath *self, PyObject *args)
{
    int fd;
    PyObject *receives, *numbers, *unread, *unsent, *entries;
    struct list works = {0};
    if (!PyArg_ParseTuple(args, "iOSSSO", &fd, &receives, &numbers, &unread, &unsent, &entries) ||
        !require(PyBytes_Size(numbers) == sizeof self->qp.n, PyExc_ValueError, "not numbers") ||
        !as_works(entries, &works))
        return NULL;
    const struct iovec in = {PyBytes_AsString(unread), (size_t)PyBytes_Size(unread)};
    const struct iovec out = {PyBytes_AsString(unsent), (size_t)PyBytes_Size(unsent)};
    const char *given = PyBytes_AsString(numbers);
    if (!self->receives && Py_TYPE(receives) == Py_TYPE((PyObject *)self))
        self->receives = Py_NewRef(receives);

    struct qp *qp = &self->qp;
    PyThreadState *gil = enter(self);
    memcpy(&qp->n, given, sizeof qp->n);
    qp->crc = qp->n.crc ? kernel : NULL;
    qp->posted = self->receives ? &((FastPath *)self->receives)->posted : NULL;
    keep(qp, &qp->unread, &in + 1, in.iov_len);
    keep(qp, &qp->unsent, &out + 1, out.iov_len);
    install(qp, &works);
    qp->fd = fd;
    qp->lent = true;
    thread_watch(qp);
    leave(qp, qp->missed ? drop_gil(gil) : gil, true);
    return Py_NewRef(Py_None);
}

static PyObject *py_reclaim(FastPath *self, PyObject *into)
{
    struct list works = {0};
    struct qp *qp = &self->qp;
    PyThreadState *gil = enter(self);
    end_loan(qp);
    const struct numbers numbers = qp->n;
    const struct iovec unread = qp->unread, unsent = qp->unsent;
    const uintptr_t rest = (uintptr_t)unsent.iov_base + (uintptr_t)qp->taken;
    const bool was_lent = qp->lent;
    qp->unread = qp->unsent = (struct iovec){0};
    qp_stop(qp);
    for (enum stage stage = 0; stage < STAGES; stage++)
        move_out(qp, stage, &works);
    leave(qp, gil, false);

    PyObject *state = Py_BuildValue("NNN", as_bytes(&numbers, sizeof numbers),
                                    as_bytes(unread.iov_base, unread.iov_len),
                                    as_bytes((void *)rest, unsent.iov_len));
    const bool sound = report(&works, into, state) && !(was_lent && PyList_Append(into, state));
    Py_XDECREF(state);
    free(unread.iov_base);
    free(unsent.iov_base);
    return sound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_progress(FastPath *self, PyObject *args)
{
    PyObject *into, *entries;
    int readable, wanted;
    long long held;
    struct list works = {0};
    struct qp *qp = &self->qp;
    if (!PyArg_ParseTuple(args, "OpOLp", &into, &readable, &entries, &held, &wanted) ||
        !as_works(entries, &works))
        return NULL;
    PyThreadState *gil = enter(self);
    qp->n.held = held;
    qp->n.wanted = wanted;
    install(qp, &works);
    if (readable || has_output(qp)) {
        gil = drop_gil(gil);
        qp_progress(qp, readable);
    }
    thread_watch(qp);
    move_out(qp, DONE, &works);
    qp->news = qp->missed;
    qp->reported = false;
    long status = MISSED * qp->missed | BLOCKED * has_output(qp) | HAS_UNREAD * !!qp->held;
    leave(qp, gil, false);
    for (size_t left = works.count; left--;) {
        struct work *work = pop(&works);
        status += work->flags & QUIET ? EACH_QUIET : 0;
        work->flags & QUIET ? free_work(work) : push(&works, work);
    }
    return report(&works, into, true) ? PyLong_FromLong(status) : NULL;
}

static PyObject *py_numbers(FastPath *self, PyObject *unused)
{
    PyThreadState *gil = enter(self);
    const struct numbers numbers = self->qp.n;
    leave(&self->qp, gil, false);
    return as_bytes(&numbers, sizeof numbers);
}

/* ---- What callers call, with no lock of Python's ---- */

static PyObject *py_wait(FastPath *self, PyObject *args)
{
    int wake_fd;
    double deadline;
    if (!PyArg_ParseTuple(args, "id", &wake_fd, &deadline))
        return NULL;
    PyThreadState *gil = drop_gil(enter(self));
    if (deadline >= 0)
        qp_wait(&self->qp, DONE, wake_fd, deadline);
    else
        self->qp.parked = self->qp.polled;
    leave(&self->qp, gil, false);
    return Py_NewRef(Py_None);
}

static PyObject *py_call(FastPath *self, PyObject *args)
{
    PyObject *entry;
    double deadline;
    struct qp *qp = &self->qp;
    struct work *work = PyArg_ParseTuple(args, "Od", &entry, &deadline) ? as_work(entry) : NULL;
    if (!work)
        return NULL;
    PyThreadState *gil = enter(self);
    if (!qp->lent) {
        leave(qp, gil, false);
        free_work(work);
        return Py_NewRef(Py_None);
    }
    gil = drop_gil(gil);
    push(&qp->at[WAITING], qp->direct = work);
    qp_progress(qp, false);
    if (!qp->at[RETURNED].head && deadline > 0)
        qp_wait(qp, RETURNED, -1, deadline);
    qp->direct = NULL;
    work = pop(&qp->at[RETURNED]);
    leave(qp, gil, work);
    PyObject *result = !work                    ? Py_NewRef(Py_False)
                       : work->flags & COLLECTS ? as_bytes(work->data, work->done)
                                                : PyLong_FromUnsignedLongLong(work->length);
    free_work(work);
    return result;
}

/* It either waits or takes. */
static PyObject *take(FastPath *self, double deadline, PyObject *buffer)
{
    Py_buffer into = {0};
    struct qp *qp = &self->qp;
    if (buffer && PyObject_GetBuffer(buffer, &into, PyBUF_WRITABLE))
        return NULL;
    PyThreadState *gil = enter(self);
    /* Only its lender may unpin a buffer. Another would need the GIL, and so could be too late. */
    const bool ours = !self->loan.obj || self->loan.obj == into.obj, lends = ours && deadline >= 0;
    Py_buffer earlier = ours ? self->loan : (Py_buffer){0};
    if (!lends || qp->loan.iov_base != into.buf || qp->loan.iov_len != (size_t)into.len)
        end_loan(qp);
    /* The Sends that Python holds came first. */
    bool takes = qp->lent && qp->n.max_unread && !qp->n.held && deadline >= 0;
    qp->loan = (struct iovec){into.buf, takes && lends ? (size_t)into.len : 0};
    begin_loan(qp);
    if (takes && !qp->at[UNREAD].head && deadline > 0) {
        gil = drop_gil(gil);
        qp_wait(qp, UNREAD, -1, deadline);
        takes = false;
    }
    struct work *work = takes ? qp->at[UNREAD].head : NULL;
    const bool fits = work && (!into.obj || work->done <= (size_t)into.len);
    qp->held -= fits ? (int64_t)pop(&qp->at[UNREAD])->done + MESSAGE_OVERHEAD : 0;
    if (fits && nearly_full(qp))
        qp->used = true; /* which keeps the progress thread from reading further ahead */
    qp->loan = work ? (struct iovec){0} : qp->loan;
    self->loan = !ours ? self->loan : work || !lends ? (Py_buffer){0} : into;
    leave(qp, gil, qp->at[UNREAD].head);
    PyBuffer_Release(&earlier);
    if (fits && into.obj && work->done && work->data != into.buf)
        memcpy(into.buf, work->data, work->done);
    if (fits && into.obj)
        work->flags = 0;
    if (work || !lends)
        PyBuffer_Release(&into);
    return fits ? as_entry(work) : Py_NewRef(work ? Py_False : Py_None);
}

/* Signals are handled between the wait and the taking, so that Ctrl-C cannot lose the Send. */
static PyObject *py_take(FastPath *self, PyObject *args)
{
    double deadline;
    PyObject *buffer = NULL;
    if (!PyArg_ParseTuple(args, "d|O", &deadline, &buffer))
        return NULL;
    PyObject *entry = take(self, deadline, buffer);
    if (entry != Py_None || deadline <= 0)
        return entry;
    Py_DECREF(entry);
    return PyErr_CheckSignals() ? NULL : take(self, 0, buffer);
}

/* ---- Posted receives ---- */

static PyObject *py_extend(FastPath *self, PyObject *entries)
{
    struct list works = {0};
    if (!as_works(entries, &works))
        return NULL;
    table_lock();
    while (works.head)
        push(&self->posted, pop(&works));
    table_unlock();
    return Py_NewRef(Py_None);
}

static PyObject *py_popleft(FastPath *self, PyObject *unused)
{
    table_lock();
    struct work *work = pop(&self->posted);
    table_unlock();
    return require(work, PyExc_IndexError, "no receive is posted") ? as_entry(work) : NULL;
}

static Py_ssize_t py_length(FastPath *self)
{
    table_lock();
    const size_t count = self->posted.count;
    table_unlock();
    return (Py_ssize_t)count;
}

static void py_dealloc(FastPath *self)
{
    PyThreadState *gil = enter(self);
    qp_stop(&self->qp);
    thread_forget(&self->qp);
    for (enum stage stage = 0; stage < STAGES; stage++)
        move_out(&self->qp, stage, &self->posted);
    leave(&self->qp, gil, false);
    report(&self->posted, NULL, false);
    free(self->qp.unread.iov_base);
    free(self->qp.unsent.iov_base);
    Py_XDECREF(self->receives);
    PyBuffer_Release(&self->loan);
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- The module ---- */

static PyObject *py_start_thread(PyObject *module, PyObject *unused)
{
    return (errno = thread_start()) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static void after_fork(void)
{
    generation++;
    table_after_fork();
    thread_after_fork();
}

__attribute__((constructor)) static void at_load(void)
{
    pthread_atfork(table_lock, table_unlock, after_fork);
}

int fast_path_exec(PyObject *module)
{
    static PyMethodDef functions[] = {METHOD(start_thread, NOARGS), {NULL}}, methods[] = {
        METHOD(lend, VARARGS), METHOD(reclaim, O),    METHOD(progress, VARARGS),
        METHOD(wait, VARARGS), METHOD(call, VARARGS), METHOD(take, VARARGS),
        METHOD(extend, O),     METHOD(popleft, NOARGS), METHOD(numbers, NOARGS), {NULL}};
    PyType_Slot slots[] = {
        {Py_tp_methods, methods}, {Py_tp_dealloc, py_dealloc}, {Py_sq_length, py_length}, {0}};
    PyObject *type = PyType_FromSpec(&(PyType_Spec){"iwarp.accel._native.FastPath", sizeof(FastPath),
                                                    0, Py_TPFLAGS_DEFAULT, slots});
    const int failed = PyModule_AddObjectRef(module, "FastPath", type);
    Py_XDECREF(type);
    return -(failed || PyModule_AddFunctions(module, functions) ||
             PyModule_AddFunctions(module, region_functions));
}
