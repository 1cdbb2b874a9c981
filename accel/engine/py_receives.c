/* The types Receives and Budget. iwarp/_endpoint/engine/queues.py has their twins. */
#include "py.h"

static bool make_ring(Receives *self)
{
    self->sample = PyObject_CallNoArgs(self->ring);
    PyObject *limit = self->sample ? PyObject_GetAttr(self->sample, names.limit) : NULL;
    self->rq.size = limit ? PyLong_AsUnsignedLongLong(limit) : 0;
    self->rq.credits = self->rq.depth;
    self->rq.request = self->sample;
    self->rq.id = Py_None;
    Py_XDECREF(limit);
    return !PyErr_Occurred();
}

static PyObject *receives_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *completions, *ring;
    long depth;
    if (!PyArg_ParseTuple(args, "O!lO", CompletionsType, &completions, &depth, &ring))
        return NULL;
    Receives *self = (Receives *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->rq = (struct rq){.lock = PTHREAD_MUTEX_INITIALIZER, .depth = depth};
    self->completions = (Completions *)Py_NewRef(completions);
    self->ring = Py_NewRef(ring);
    self->held = PyDict_New();
    if (!self->held || (ring != Py_None && !make_ring(self)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int receives_traverse(Receives *self, visitproc visit, void *arg)
{
    PyObject *all[] = {(PyObject *)Py_TYPE((PyObject *)self), (PyObject *)self->completions,
                       self->held, self->ring, self->sample};
    return visit_all(all, sizeof all / sizeof *all, visit, arg);
}

static void receives_dealloc(Receives *self)
{
    PyObject_GC_UnTrack(self);
    self->completions->cq.reserved -= (long)self->rq.posted.count;
    list_free(&self->rq.posted);
    Py_XDECREF(self->held);
    Py_XDECREF(self->sample);
    Py_DECREF(self->ring);
    Py_DECREF(self->completions);
    free_object(self);
}

/* Posts them all, or else names the queue that has no room. */
const char *post_receives(Receives *self, struct list *works)
{
    const char *full = NULL;
    pthread_mutex_lock(&self->rq.lock);
    if (self->rq.closed || self->rq.posted.count + works->count > (size_t)self->rq.depth)
        full = "receive";
    else if (!cq_reserve(&self->completions->cq, (long)works->count))
        full = "receive completion";
    while (!full && works->head)
        list_push(&self->rq.posted, list_pop(works));
    pthread_mutex_unlock(&self->rq.lock);
    return full;
}

static PyObject *receives_post(Receives *self, PyObject *requests)
{
    struct list works = {0};
    if (!as_works(requests, self->held, NULL, &works))
        return NULL;
    const char *full = post_receives(self, &works);
    forget_works(&works);
    return full ? PyUnicode_FromString(full) : Py_NewRef(Py_None);
}

/* Gives the request its buffers again, for Python's engine to fill. */
static PyObject *request_of(const struct work *work)
{
    PyObject *request = work->python.request;
    PyObject *pins = PyList_GetSlice(work->python.holder, 1, PY_SSIZE_T_MAX);
    const bool sound = pins && !PyObject_SetAttr(request, names.buffers, pins);
    Py_XDECREF(pins);
    return sound ? Py_NewRef(request) : NULL;
}

static PyObject *receives_take(Receives *self, PyObject *unused)
{
    struct work *work;
    if (!rq_take(&self->rq, &work))
        return Py_NewRef(Py_None);
    PyObject *request = work ? request_of(work) : PyObject_CallNoArgs(self->ring);
    if (request && work) {
        forget_work(work);
    } else if (work) {
        pthread_mutex_lock(&self->rq.lock);
        list_push_front(&self->rq.posted, work);
        pthread_mutex_unlock(&self->rq.lock);
    } else if (!request) {
        rq_repost(&self->rq);
    }
    return request;
}

static PyObject *py_repost(Receives *self, PyObject *unused)
{
    rq_repost(&self->rq);
    return Py_NewRef(Py_None);
}

static PyObject *py_close(Receives *self, PyObject *unused)
{
    pthread_mutex_lock(&self->rq.lock);
    self->rq.closed = true;
    pthread_mutex_unlock(&self->rq.lock);
    return Py_NewRef(Py_None);
}

static PyObject *receives_count(Receives *self, void *unused)
{
    pthread_mutex_lock(&self->rq.lock);
    const size_t count = self->rq.posted.count;
    pthread_mutex_unlock(&self->rq.lock);
    return PyLong_FromSize_t(count);
}

PyType_Spec receives_spec = {
    "iwarp.accel._native.Receives", sizeof(Receives), 0, COLLECTED,
    (PyType_Slot[]){
        {Py_tp_new, receives_new},
        {Py_tp_traverse, receives_traverse},
        {Py_tp_dealloc, receives_dealloc},
        {Py_tp_getset, (PyGetSetDef[]){{"count", (getter)receives_count}, {NULL}}},
        {Py_tp_methods, (PyMethodDef[]){
            {"post", (PyCFunction)receives_post, METH_O},
            {"take", (PyCFunction)receives_take, METH_NOARGS},
            METHOD(repost, NOARGS), METHOD(close, NOARGS),
            {NULL},
        }},
        {0},
    },
};

/* ---- Budget ---- */

static PyObject *budget_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    long long limit;
    if (!PyArg_ParseTuple(args, "L", &limit))
        return NULL;
    Budget *self = (Budget *)PyType_GenericAlloc(type, 0);
    if (self)
        self->budget.limit = limit;
    return (PyObject *)self;
}

static PyObject *py_charge(Budget *self, PyObject *args)
{
    long long octets;
    if (!PyArg_ParseTuple(args, "L", &octets))
        return NULL;
    self->budget.held += octets;
    return Py_NewRef(Py_None);
}

static PyObject *budget_left(Budget *self, void *unused)
{
    return PyLong_FromLongLong(self->budget.limit - self->budget.held);
}

PyType_Spec budget_spec = {
    "iwarp.accel._native.Budget", sizeof(Budget), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){
        {Py_tp_new, budget_new},
        {Py_tp_getset, (PyGetSetDef[]){{"left", (getter)budget_left}, {NULL}}},
        {Py_tp_methods, (PyMethodDef[]){METHOD(charge, VARARGS), {NULL}}},
        {0},
    },
};
