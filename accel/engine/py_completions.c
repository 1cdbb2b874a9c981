/* The type Completions. iwarp/_endpoint/engine/queues.py has its twin. */
#include "py.h"

#include <structmember.h>
#include <sys/eventfd.h>

static PyObject *completions_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    long depth;
    PyObject *make;
    if (!PyArg_ParseTuple(args, "lO", &depth, &make))
        return NULL;
    Completions *self = (Completions *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->cq = (struct cq){.lock = PTHREAD_MUTEX_INITIALIZER, .depth = depth, .wake_fd = -1};
    self->make = Py_NewRef(make);
    self->held = PyDict_New();
    if (!self->held)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int completions_traverse(Completions *self, visitproc visit, void *arg)
{
    PyObject *all[] = {(PyObject *)Py_TYPE((PyObject *)self), self->held, self->make};
    return visit_all(all, sizeof all / sizeof *all, visit, arg);
}

static void completions_dealloc(Completions *self)
{
    PyObject_GC_UnTrack(self);
    list_free(&self->cq.completions);
    list_free(&self->cq.spent);
    Py_XDECREF(self->held);
    Py_DECREF(self->make);
    free_object(self);
}

void forget_spent(Completions *self)
{
    if (!self->cq.unpinning)
        return;
    pthread_mutex_lock(&self->cq.lock);
    struct list spent = self->cq.spent;
    self->cq.spent = (struct list){0};
    self->cq.unpinning = 0;
    pthread_mutex_unlock(&self->cq.lock);
    forget_works(&spent);
}

/* A queue keeps an engine for as long as one of its receives may be there. */
void forget_origin(Engine *engine)
{
    if (engine->receives && engine->qp.state & STOPPED && !engine->qp.untaken_receives &&
        PyDict_DelItem(engine->recv_cq->held, (PyObject *)engine))
        PyErr_Clear(); /* another thread has seen to it */
}

/* A list of the ids of all completions; or of the holders of those that have this origin. */
static PyObject *list_of(Completions *self, const struct qp *origin)
{
    PyObject *found = PyList_New(0);
    bool sound = found;
    pthread_mutex_lock(&self->cq.lock);
    for (struct work *work = self->cq.completions.head; sound && work; work = work->next) {
        if (!origin)
            sound = !PyList_Append(found, work->python.id);
        else if (work->origin == origin && work->python.holder)
            sound = !PyList_Append(found, work->python.holder);
    }
    pthread_mutex_unlock(&self->cq.lock);
    if (!sound)
        Py_CLEAR(found);
    return found;
}

/* Once a connection has ended its buffers are free, even if its completions are never taken. */
bool unpin_finished(Completions *self, const struct qp *origin)
{
    forget_spent(self);
    PyObject *holders = list_of(self, origin);
    if (!holders)
        return false;
    for (Py_ssize_t index = 0; index < PyList_Size(holders); index++)
        unpin(PyList_GetItem(holders, index));
    Py_DECREF(holders);
    return true;
}

/* The fields of a Completion, in its order. */
enum { ID, OP, CONNECTION, LENGTH, ERROR, SOLICITED, INVALIDATED, IMMEDIATE_DATA, ORIGINAL, DATA };

static PyObject *field_of(const struct work *work, int field)
{
    Engine *engine = ENGINE_OF(work->origin);
    const bool received = work->is_receive && !work->error;
    switch (field) {
    case ID:
        return Py_NewRef((PyObject *)work->python.id);
    case OP:
        return PyObject_GetAttr(work->python.request, names.op);
    case CONNECTION:
        return PyObject_GetAttr((PyObject *)engine, names.connection);
    case LENGTH:
        return PyLong_FromUnsignedLongLong(work->error ? 0 : received ? work->done : work->length);
    case ERROR:
        return Py_NewRef(error_of(engine, work->error));
    case SOLICITED:
        return PyBool_FromLong(received && operations[work->opcode].solicits);
    case INVALIDATED:
        return received ? invalidated_by(work) : Py_NewRef(Py_None);
    case IMMEDIATE_DATA:
        return received ? immediate_of(work) : Py_NewRef(Py_None);
    case ORIGINAL:
        if (work->opcode != ATOMIC_REQUEST || work->error)
            return Py_NewRef(Py_None);
        return PyLong_FromUnsignedLongLong(get_number(work->body, 8));
    default:
        return work->ring ? as_bytes(work->collected, work->done) : Py_NewRef(Py_None);
    }
}

static PyObject *completion_of(Completions *self, const struct work *work)
{
    if (work->python.completion)
        return Py_NewRef((PyObject *)work->python.completion);
    const int last = work->is_receive || work->opcode == ATOMIC_REQUEST ? DATA : ERROR;
    PyObject *fields = PyTuple_New(last + 1);
    for (int index = 0; fields && index <= last; index++) {
        PyObject *field = field_of(work, index);
        if (field)
            PyTuple_SetItem(fields, index, field);
        else
            Py_CLEAR(fields);
    }
    PyObject *completion = fields ? PyObject_Call(self->make, fields, NULL) : NULL;
    Py_XDECREF(fields);
    return completion;
}

/* Frees the place of a completion that has been handed over. */
static void retire(Completions *self, struct work *work)
{
    Engine *receiver = work->is_receive && work->origin ? ENGINE_OF(work->origin) : NULL;
    if (work->ring)
        rq_repost(work->ring);
    else
        self->cq.reserved--;
    Py_XINCREF((PyObject *)receiver);
    forget_work(work);
    if (receiver) {
        receiver->qp.untaken_receives--;
        forget_origin(receiver);
        Py_DECREF(receiver);
    }
}

static PyObject *take(Completions *self, PyObject *taken, Py_ssize_t most, PyObject *id)
{
    struct work *work;
    for (Py_ssize_t count = 0; count < most && (work = cq_pop(&self->cq, id)); count++) {
        PyObject *completion = completion_of(self, work);
        const bool sound = completion && !PyList_Append(taken, completion);
        Py_XDECREF(completion);
        if (!sound) {
            if (cq_push(&self->cq, work, true))
                self->cq.armed = true; /* whoever asked to be told is still to be */
            return NULL;
        }
        retire(self, work);
    }
    forget_spent(self);
    return Py_NewRef(Py_None);
}

static PyObject *completions_take(Completions *self, PyObject *args)
{
    PyObject *taken, *id = NULL;
    Py_ssize_t most;
    return PyArg_ParseTuple(args, "On|O", &taken, &most, &id) ? take(self, taken, most, id) : NULL;
}

static bool is_true(PyObject *completion, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(completion, name);
    const bool result = value && value != Py_None && value != Py_False;
    Py_XDECREF(value);
    return result;
}

/* Adds a completion that Python has made. */
static PyObject *add(Completions *self, PyObject *completion, Receives *ring, bool first)
{
    struct work *work = work_new(SEND);
    if (!work)
        return PyErr_NoMemory();
    PyObject *id = PyObject_GetAttr(completion, names.id);
    PyObject *key = id ? PyLong_FromVoidPtr(work) : NULL;
    PyObject *holder = key ? Py_BuildValue("OOO", completion, id, ring ? (void *)ring : Py_None) : NULL;
    work->is_receive = true;
    work->opcode = is_true(completion, names.solicited) ? SEND_SE : SEND;
    work->error = is_true(completion, names.error);
    work->ring = ring ? &ring->rq : NULL;
    work->python.request = key;
    work->python.id = id;
    work->python.held = self->held;
    work->python.completion = completion;
    const bool sound = !PyErr_Occurred() && !PyDict_SetItem(self->held, key, holder);
    Py_XDECREF(holder);
    Py_XDECREF(key);
    Py_XDECREF(id);
    if (sound)
        cq_push(&self->cq, work, first);
    else
        work_free(work);
    return sound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_push(Completions *self, PyObject *args)
{
    PyObject *completion;
    Receives *ring = NULL;
    if (!PyArg_ParseTuple(args, "O|O!", &completion, ReceivesType, &ring))
        return NULL;
    return add(self, completion, ring, false);
}

static PyObject *py_insert(Completions *self, PyObject *args)
{
    PyObject *completion;
    int first;
    if (!PyArg_ParseTuple(args, "Op", &completion, &first))
        return NULL;
    PyObject *result = add(self, completion, NULL, first);
    if (result)
        self->cq.reserved++;
    return result;
}

static PyObject *py_reserve(Completions *self, PyObject *args)
{
    long count;
    return PyArg_ParseTuple(args, "l", &count) ? PyBool_FromLong(cq_reserve(&self->cq, count)) : NULL;
}

static PyObject *py_unreserve(Completions *self, PyObject *args)
{
    long count;
    if (!PyArg_ParseTuple(args, "l", &count))
        return NULL;
    self->cq.reserved -= count;
    return Py_NewRef(Py_None);
}

static PyObject *py_arm(Completions *self, PyObject *unused)
{
    self->cq.armed = true;
    return PyLong_FromLong(self->cq.count);
}

static PyObject *py_ids(Completions *self, PyObject *unused)
{
    return list_of(self, NULL);
}

static PyObject *py_signal(Completions *self, PyObject *wakeup)
{
    const int fd = wakeup == Py_None ? -1 : PyObject_AsFileDescriptor(wakeup);
    if (PyErr_Occurred())
        return NULL;
    pthread_mutex_lock(&self->cq.lock);
    self->cq.wake_fd = fd;
    if (fd >= 0 && self->cq.count)
        eventfd_write(fd, 1);
    pthread_mutex_unlock(&self->cq.lock);
    return Py_NewRef(Py_None);
}

static PyObject *completions_close(Completions *self, PyObject *unused)
{
    self->cq.closed = true;
    return Py_NewRef(Py_None);
}

static PyObject *completions_closed(Completions *self, void *unused)
{
    return PyBool_FromLong(self->cq.closed);
}

#define COUNT(name) {#name, get_count, NULL, NULL, (void *)offsetof(Completions, cq.name)}

PyType_Spec completions_spec = {
    "iwarp.accel._native.Completions", sizeof(Completions), 0, COLLECTED,
    (PyType_Slot[]){
        {Py_tp_new, completions_new},
        {Py_tp_traverse, completions_traverse},
        {Py_tp_dealloc, completions_dealloc},
        {Py_tp_members, (PyMemberDef[]){{"depth", T_LONG, offsetof(Completions, cq.depth), READONLY},
                                        {NULL}}},
        {Py_tp_getset, (PyGetSetDef[]){COUNT(count), COUNT(solicited), COUNT(reserved),
                                       {"closed", (getter)completions_closed}, {NULL}}},
        {Py_tp_methods, (PyMethodDef[]){
            {"take", (PyCFunction)completions_take, METH_VARARGS},
            {"close", (PyCFunction)completions_close, METH_NOARGS},
            METHOD(push, VARARGS), METHOD(insert, VARARGS), METHOD(reserve, VARARGS),
            METHOD(unreserve, VARARGS), METHOD(arm, NOARGS), METHOD(ids, NOARGS), METHOD(signal, O),
            {NULL},
        }},
        {0},
    },
};
