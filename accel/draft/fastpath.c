/* iwarp.accel._native's side of the fast path. _native.pyi documents each call.
 *
 * A queue pair's lock is never held while waiting for the GIL, nor the GIL while waiting for it.
 */
#include "module.h"

#include <errno.h>

#include "qp.h"

enum { BLOCKED = 1, MISSED = 2 };

static unsigned forks; /* what a child inherits is its parent's, and is left alone */

typedef struct {
    PyObject_HEAD
    struct qp qp;
    PyObject *receives;
    unsigned forks;
} FastPath;

/* ---- Work ---- */

struct posted {
    struct work work;
    Py_buffer view;
    PyObject *context;
};

static void free_work(struct work *work)
{
    if (work && work->posted) {
        PyBuffer_Release(&((struct posted *)work)->view);
        Py_XDECREF(((struct posted *)work)->context);
    }
    free(work ? work->memory : NULL);
    free(work);
}

static struct work *as_work(PyObject *entry)
{
    struct posted *posted = malloc(sizeof *posted);
    if (!posted)
        return (struct work *)PyErr_NoMemory();
    *posted = (struct posted){.work = {.stage = WAITING, .posted = true}};
    struct work *w = &posted->work;
    PyObject *context, *fields, *buffer;
    bool sound = PyArg_ParseTuple(entry, "OIO", &context, &w->flags, &fields) &&
                 PyArg_ParseTuple(fields, "IOKIKI|IKK", &w->opcode, &buffer, &w->length, &w->stag,
                                  &w->offset, &w->sink_stag, &w->stage, &w->done, &w->sink_offset);
    const bool collects = w->flags & COLLECTS, fills = w->stage == ARRIVING || w->opcode == READ_REQUEST;
    sound = sound && !PyObject_GetBuffer(buffer, &posted->view, fills && !collects ? PyBUF_WRITABLE : 0);
    w->data = posted->view.buf;
    w->capacity = collects ? w->done : w->length; /* so a collector moves out before it grows */
    sound = sound && require(w->stage < UNREAD && w->opcode < OPCODES && w->done <= w->length &&
                             (w->stage == OWED) == (w->opcode == READ_RESPONSE) && fills >= collects &&
                             (w->stage == OWED || w->capacity <= (size_t)posted->view.len),
                             PyExc_ValueError, "not a work entry");
    if (sound && w->stage == OWED) /* it is freed without the GIL, and so may hold nothing */
        PyBuffer_Release(&posted->view);
    else if (sound)
        posted->context = Py_NewRef(context);
    else
        free_work(w);
    return sound ? w : NULL;
}

/* Takes all of a list's entries, or none. */
static bool as_works(PyObject *entries, struct list *works)
{
    struct work *work = NULL;
    Py_ssize_t index = 0, count = PyList_Size(entries);
    for (; index < count && (work = as_work(PyList_GetItem(entries, index))); index++)
        push(works, work);
    while (index != count && works->head)
        free_work(pop(works));
    return index == count;
}

static void install(struct qp *qp, struct list *works)
{
    for (struct work *work; (work = pop(works)); push(&qp->at[work->stage], work)) {
        qp->owed += work->stage == OWED;
        qp->reads += work->stage == BEGUN && work->opcode == READ_REQUEST && !(work->flags & FINISHED);
        if (work->flags & UNDER_WAY && work->stage != ARRIVING)
            qp->sending = work;
    }
}

static PyObject *as_bytes(const void *data, size_t size)
{
    return PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
}

static void move_out(struct qp *qp, enum stage stage, struct list *works)
{
    for (struct work *work; (work = pop(&qp->at[stage])); push(works, work))
        work->stage = stage;
}

/* Appends an entry for each, and frees them all. After a failure no later one is reported. */
static bool report(struct list *works, PyObject *into)
{
    bool sound = true;
    for (struct work *w; (w = pop(works)); free_work(w)) {
        const struct posted *posted = w->posted ? (struct posted *)w : NULL;
        PyObject *entry = !sound ? NULL : Py_BuildValue(
            "OIINKIKIIKK", posted && posted->context ? posted->context : Py_None, w->flags, w->opcode,
            w->flags & COLLECTS ? as_bytes(w->data, w->done)
                                : Py_NewRef(posted && posted->view.obj ? posted->view.obj : Py_None),
            w->length, w->stag, w->offset, w->sink_stag, w->stage, w->done, w->sink_offset);
        sound = entry && !PyList_Append(into, entry);
        Py_XDECREF(entry);
    }
    return sound;
}

/* ---- The lock ---- */

struct hold {
    struct qp *qp;
    PyThreadState *thread;
};

/* To win the GIL back from a busy thread takes 5 ms, so it is kept unless a system call is due. */
static void drop_gil(struct hold *hold)
{
    hold->thread = hold->thread ? hold->thread : PyEval_SaveThread();
}

static struct hold enter(FastPath *self)
{
    struct hold hold = {&self->qp, NULL};
    if (self->qp.contenders || pthread_mutex_trylock(&self->qp.lock)) {
        drop_gil(&hold);
        qp_lock(hold.qp);
    }
    return hold;
}

static long leave(struct hold *hold)
{
    struct qp *qp = hold->qp;
    thread_watch(qp);
    const long status = qp->missed ? MISSED : has_output(qp) ? BLOCKED : 0;
    pthread_mutex_unlock(&qp->lock);
    if (hold->thread)
        PyEval_RestoreThread(hold->thread);
    return status;
}

/* ---- What the transport calls, under its own lock ---- */

static PyObject *py_lend(FastPath *self, PyObject *args)
{
    int fd;
    PyObject *numbers, *unread, *entries;
    struct list works = {0};
    if (!PyArg_ParseTuple(args, "iSSO", &fd, &numbers, &unread, &entries))
        return NULL;
    const size_t size = (size_t)PyBytes_Size(unread);
    const bool fits = PyBytes_Size(numbers) == sizeof(struct numbers) && size < MAX_FPDU;
    if (!require(fits && !self->qp.lent, PyExc_ValueError, "this cannot be lent"))
        return NULL;
    uint8_t *memory = size ? malloc(size) : NULL;
    if (!require(memory || !size, PyExc_MemoryError, "no memory") || !as_works(entries, &works))
        return free(memory), NULL;
    const char *given = PyBytes_AsString(numbers);
    const struct octets kept = {size ? memcpy(memory, PyBytes_AsString(unread), size) : NULL, 0, size};

    struct hold hold = enter(self);
    struct qp *qp = hold.qp;
    memcpy(&qp->n, given, sizeof qp->n);
    qp->crc = qp->n.crc ? kernel : NULL;
    qp->unread = kept;
    install(qp, &works);
    qp->fd = fd;
    qp->lent = true;
    return PyLong_FromLong(leave(&hold));
}

static PyObject *py_reclaim(FastPath *self, PyObject *into)
{
    struct list works = {0};
    struct hold hold = enter(self);
    struct qp *qp = hold.qp;
    end_borrowing(qp);
    const bool was_lent = qp->lent;
    qp_stop(qp);
    for (enum stage stage = 0; stage < STAGES; stage++)
        move_out(qp, stage, &works);
    const struct numbers numbers = qp->n;
    const struct octets unread = qp->unread, unsent = qp->unsent;
    qp->unread = qp->unsent = (struct octets){0};
    qp->sending = NULL;
    qp->reads = qp->owed = qp->held = 0;
    qp->missed = qp->news = qp->notify = qp->reported = false;
    leave(&hold);

    PyObject *state = Py_BuildValue(
        "NNN", as_bytes(&numbers, sizeof numbers), as_bytes(unread.memory, unread.size),
        as_bytes(unsent.size ? unsent.memory + unsent.start : NULL, unsent.size));
    const bool sound = state && (!was_lent || !PyList_Append(into, state));
    Py_XDECREF(state);
    free(unread.memory);
    free(unsent.memory);
    while (!sound && works.head)
        free_work(pop(&works));
    return report(&works, into) && sound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_progress(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    struct list works = {0};
    if (!arity(count, 3) || !as_works(args[2], &works))
        return NULL;
    struct hold hold = enter(self);
    install(hold.qp, &works);
    if (args[1] == Py_True || has_output(hold.qp))
        drop_gil(&hold);
    qp_progress(hold.qp, args[1] == Py_True);
    move_out(hold.qp, DONE, &works);
    hold.qp->notify &= !hold.qp->at[UNREAD].head;
    hold.qp->news = hold.qp->reported = false;
    const long status = leave(&hold);
    return report(&works, args[0]) ? PyLong_FromLong(status) : NULL;
}

static PyObject *py_numbers(FastPath *self, PyObject *unused)
{
    struct hold hold = enter(self);
    const struct numbers numbers = self->qp.n;
    leave(&hold);
    return as_bytes(&numbers, sizeof numbers);
}

static PyObject *py_watch_inbox(FastPath *self, PyObject *args)
{
    long long held;
    int notify;
    if (!PyArg_ParseTuple(args, "Lp", &held, &notify))
        return NULL;
    struct hold hold = enter(self);
    const bool has_unread = self->qp.at[UNREAD].head;
    self->qp.held_by_python = held;
    self->qp.notify |= notify && !has_unread;
    leave(&hold);
    return PyBool_FromLong(has_unread);
}

/* ---- What callers call, with no lock of Python's ---- */

static PyObject *py_wait(FastPath *self, PyObject *args)
{
    int wake_fd;
    double deadline;
    if (!PyArg_ParseTuple(args, "id", &wake_fd, &deadline))
        return NULL;
    if (self->forks == forks) {
        struct hold hold = enter(self);
        if (wake_fd >= 0 || qp_may_wait(hold.qp, deadline)) {
            drop_gil(&hold);
            qp_wait(hold.qp, DONE, wake_fd, deadline);
        }
        leave(&hold);
    }
    return Py_NewRef(Py_None);
}

/* Ends a direct call. What it did for others is passed on before its own result is returned. */
static PyObject *with_news(bool news, PyObject *on_news, PyObject *result)
{
    PyObject *told = news && result ? PyObject_CallNoArgs(on_news) : Py_NewRef(Py_None);
    if (!told)
        Py_CLEAR(result);
    Py_XDECREF(told);
    return result;
}

static PyObject *py_call(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    const double deadline = arity(count, 3) ? PyFloat_AsDouble(args[1]) : 0;
    struct work *work = PyErr_Occurred() ? NULL : as_work(args[0]);
    if (!work || self->forks != forks)
        return free_work(work), work ? Py_NewRef(Py_None) : NULL;
    const bool reads = work->opcode == READ_REQUEST;
    struct hold hold = enter(self);
    struct qp *qp = hold.qp;
    const bool starts = qp->lent && !qp->missed && !qp->at[WAITING].head && !has_output(qp) &&
                        may_begin(qp, work) && (!reads || qp_may_wait(qp, deadline));
    if (starts) {
        drop_gil(&hold);
        work->flags |= DIRECT;
        push(&qp->at[WAITING], work);
        qp_progress(qp, false);
        if (!qp->at[RETURNED].head && (reads || qp_may_wait(qp, deadline)))
            qp_wait(qp, RETURNED, -1, deadline);
        if (!(work = pop(&qp->at[RETURNED])))
            miss(qp); /* Python takes it from here */
    }
    const bool news = starts && qp->news;
    leave(&hold);
    PyObject *result = !starts || !work          ? Py_NewRef(Py_None)
                       : work->flags & COLLECTS ? as_bytes(work->data, work->done)
                                                : PyLong_FromUnsignedLongLong(work->length);
    free_work(work);
    return with_news(news, args[2], result);
}

static PyObject *py_take(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    const double deadline = arity(count, 3) ? PyFloat_AsDouble(args[1]) : 0;
    struct work *work = NULL, *loan = PyErr_Occurred() || args[0] == Py_None ? NULL : as_work(args[0]);
    if (PyErr_Occurred() || self->forks != forks)
        return free_work(loan), PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    struct hold hold = enter(self);
    struct qp *qp = hold.qp;
    struct work *spare = loan;
    const bool in_order = qp->lent && qp->n.max_unread && !qp->held_by_python;
    if (in_order && loan && !qp->loan) {
        lend_buffer(qp, loan);
        spare = NULL;
    }
    const bool waits = in_order && !qp->at[UNREAD].head && qp_may_wait(qp, deadline);
    if (waits) {
        drop_gil(&hold);
        qp_wait(qp, UNREAD, -1, deadline);
    }
    if (in_order && qp->at[UNREAD].head && (!loan || qp->at[UNREAD].head->done <= loan->capacity))
        work = take_unread(qp, loan && qp->loan && qp->loan->data == loan->data);
    uint8_t *const buffer = loan ? loan->data : NULL;
    if (work && loan && work->done && work->data != buffer)
        memcpy(buffer, work->data, work->done);
    const bool news = waits && qp->news;
    leave(&hold);
    PyObject *result = !work ? Py_NewRef(Py_None) : Py_BuildValue("NNNO",
        loan ? PyLong_FromUnsignedLongLong(work->done) : as_bytes(work->data, work->done),
        PyBool_FromLong(work->opcode >= SEND_SE),
        work->opcode % 2 ? Py_NewRef(Py_None) : PyLong_FromUnsignedLong(work->stag), Py_None);
    free_work(work);
    free_work(spare);
    return with_news(news, args[2], result);
}

static PyObject *py_take_back(FastPath *self, PyObject *view)
{
    struct work *loan = NULL;
    if (self->forks == forks) {
        struct hold hold = enter(self);
        if (self->qp.loan && ((struct posted *)self->qp.loan)->context == view) {
            end_borrowing(hold.qp);
            loan = self->qp.loan;
            self->qp.loan = NULL;
        }
        leave(&hold);
    }
    free_work(loan);
    return Py_NewRef(Py_None);
}

static PyObject *py_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    struct owner owner;
    PyObject *receives;
    int served;
    double busy_poll;
    if (!PyArg_ParseTuple(args, "KKOpd", &owner.domain, &owner.stream, &receives, &served, &busy_poll))
        return NULL;
    struct list *posted = receives == Py_None ? NULL : PyCapsule_GetPointer(receives, RECEIVES);
    FastPath *self = PyErr_Occurred() ? NULL : (FastPath *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->qp = (struct qp){.owner = owner, .posted = posted, .served = served,
                               .busy_poll = busy_poll, .lock = PTHREAD_MUTEX_INITIALIZER};
        self->receives = Py_NewRef(receives);
        self->forks = forks;
    }
    return (PyObject *)self;
}

static void py_dealloc(FastPath *self)
{
    if (self->forks == forks) {
        struct hold hold = enter(self);
        qp_stop(hold.qp);
        thread_forget(hold.qp);
        leave(&hold);
        for (enum stage stage = 0; stage < STAGES; stage++)
            while (self->qp.at[stage].head)
                free_work(pop(&self->qp.at[stage]));
        free_work(self->qp.loan);
        free(self->qp.unread.memory);
        free(self->qp.unsent.memory);
    }
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    Py_DECREF(self->receives);
    PyObject_Free(self);
    Py_DECREF(type);
}
