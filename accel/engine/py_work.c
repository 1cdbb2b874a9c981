/* Turns Python's work requests into work, and gives the results back. All of this needs the GIL.
 *
 * Work moves between lists without the GIL, where the garbage collector could not follow it. So it
 * owns no Python object. A dictionary, `held`, maps its request to its holder: a list of its engine
 * and then the views that pin its buffers. The work borrows from those.
 */
#include "py.h"

PyObject *as_bytes(const void *data, size_t size)
{
    return PyBytes_FromStringAndSize(size ? data : "", (Py_ssize_t)size);
}

/* Takes bytes, or a view that the application cannot release. Returns a new reference to it, which
 * keeps `memory` in place. */
PyObject *pin(PyObject *buffer, bool writable, struct iovec *memory)
{
    Py_buffer view;
    const bool is_fixed = PyBytes_CheckExact(buffer) || PyMemoryView_Check(buffer);
    if (!require(is_fixed, PyExc_TypeError, "neither bytes nor a view") ||
        PyObject_GetBuffer(buffer, &view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE))
        return NULL;
    *memory = (struct iovec){view.buf, (size_t)view.len};
    PyBuffer_Release(&view);
    return Py_NewRef(buffer);
}

static bool hold(PyObject *holder, PyObject *pinned)
{
    const bool sound = pinned && !PyList_Append(holder, pinned);
    Py_XDECREF(pinned);
    return sound;
}

static bool pin_list(struct work *work, PyObject *buffers, bool writable, uint64_t *total)
{
    PyObject *all = PySequence_Tuple(buffers);
    if (!all)
        return false;
    const Py_ssize_t count = PyTuple_Size(all);
    struct iovec *pieces = calloc((size_t)count + 1, sizeof *pieces);
    work->buffers = (struct cursor){.piece = pieces, .allocated = pieces};
    bool sound = pieces || PyErr_NoMemory();
    for (Py_ssize_t index = 0; sound && index < count; index++) {
        sound = hold(work->python.holder, pin(PyTuple_GetItem(all, index), writable, &pieces[index]));
        *total += pieces[index].iov_len;
    }
    Py_DECREF(all);
    return sound;
}

/* `total` is set to how much the buffers hold. */
static bool pin_buffers(struct work *work, PyObject *buffers, uint64_t *total)
{
    const bool is_read = work->opcode == READ_REQUEST, writable = is_read || work->is_receive;
    if (PyList_Check(buffers) || PyTuple_Check(buffers))
        return pin_list(work, buffers, writable, total);
    PyObject *pinned;
    if (is_read && buffers == Py_None) { /* nobody sees these octets until all have been filled */
        pinned = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)work->length);
        work->collects = true;
        cursor_set(&work->buffers, pinned ? PyBytes_AsString(pinned) : NULL, work->length);
    } else {
        work->buffers.piece = &work->buffers.only;
        pinned = pin(buffers, writable, work->buffers.piece);
    }
    *total = work->buffers.only.iov_len;
    return hold(work->python.holder, pinned);
}

/* The work takes the request's buffers over. */
static bool take_buffers(struct work *work, PyObject *request)
{
    uint64_t total = 0;
    PyObject *buffers = PyObject_GetAttr(request, names.buffers);
    const bool pinned = buffers && pin_buffers(work, buffers, &total);
    Py_XDECREF(buffers);
    if (work->is_receive)
        work->length = total;
    const bool fits = work->opcode == READ_REQUEST ? total >= work->length : total == work->length;
    return pinned &&
           require(fits, PyExc_ValueError, "the buffers do not have that length") &&
           !PyObject_SetAttr(request, names.buffers, Py_None);
}

static bool take_operands(struct work *work, PyObject *request)
{
    PyObject *operands = PyObject_GetAttr(request, names.request);
    PyObject *packed = operands ? PyObject_CallMethodObjArgs(operands, names.pack, NULL) : NULL;
    const bool sound = packed && require(PyBytes_Size(packed) == ATOMIC_REQUEST_SIZE,
                                         PyExc_ValueError, "not an Atomic Request");
    if (sound)
        memcpy(work->body, PyBytes_AsString(packed), ATOMIC_REQUEST_SIZE);
    Py_XDECREF(packed);
    Py_XDECREF(operands);
    return sound;
}

/* After an error, this and `flag` do nothing. */
static uint64_t number(PyObject *request, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(request, name);
    const uint64_t result = value ? PyLong_AsUnsignedLongLong(value) : 0;
    Py_XDECREF(value);
    return result;
}

static bool flag(PyObject *request, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(request, name);
    const bool result = value && PyObject_IsTrue(value) > 0;
    Py_XDECREF(value);
    return result;
}

static bool read_fields(struct work *work, PyObject *request)
{
    const uint64_t opcode = number(request, names.opcode);
    work->length = number(request, names.length);
    work->stag = (uint32_t)number(request, names.stag);
    work->offset = number(request, names.offset);
    work->fence = flag(request, names.fence);
    if (work->owner == POSTER)
        work->signalled = flag(request, names.signalled);
    if (opcode == READ_REQUEST)
        work->sink_stag = (uint32_t)number(request, names.sink_stag);
    work->opcode = (enum opcode)opcode;
    const bool is_work = opcode <= ATOMIC_REQUEST && opcode != READ_RESPONSE && opcode != TERMINATE;
    return !PyErr_Occurred() &&
           require(is_work && work->length <= UINT32_MAX, PyExc_ValueError, "not a work request");
}

static bool read_request(struct work *work, PyObject *request)
{
    if (!work->is_receive && !read_fields(work, request))
        return false;
    if (work->owner == POSTER) {
        work->python.id = PyObject_GetAttr(request, names.context);
        Py_XDECREF((PyObject *)work->python.id); /* the request keeps it */
        if (!work->python.id)
            return false;
    }
    if (work->opcode == ATOMIC_REQUEST)
        return take_operands(work, request);
    return take_buffers(work, request);
}

/* With no engine, the request is a receive. */
struct work *as_work(PyObject *request, enum owner owner, PyObject *held, Engine *engine)
{
    PyObject *holder = PyList_New(0);
    struct work *work = holder ? work_new(SEND) : NULL;
    if (holder && !work)
        PyErr_NoMemory();
    if (work) {
        work->owner = owner;
        work->is_receive = !engine;
        work->python.request = request;
        work->python.holder = holder;
        work->python.held = held;
    }
    const bool sound = work && !PyList_Append(holder, engine ? (PyObject *)engine : Py_None) &&
                       read_request(work, request) && !PyDict_SetItem(held, request, holder);
    Py_XDECREF(holder);
    if (sound)
        return work;
    work_free(work);
    return NULL;
}

/* Takes all of a sequence's requests, or none. */
bool as_works(PyObject *requests, PyObject *held, Engine *engine, struct list *works)
{
    PyObject *all = PySequence_Tuple(requests);
    bool sound = all;
    for (Py_ssize_t index = 0; sound && index < PyTuple_Size(all); index++) {
        struct work *work = as_work(PyTuple_GetItem(all, index), POSTER, held, engine);
        sound = work;
        if (work)
            list_push(works, work);
    }
    if (!sound)
        forget_works(works);
    Py_XDECREF(all);
    return sound;
}

void unpin(PyObject *holder)
{
    /* The list keeps its size, so this needs no memory, and two threads may do it at once. */
    for (Py_ssize_t index = 1; index < PyList_Size(holder); index++)
        PyList_SetItem(holder, index, Py_NewRef(Py_None));
}

/* Frees work, and lets go of all that was held for it. This cannot fail. */
void forget_work(struct work *work)
{
    if (work->python.held) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyDict_DelItem(work->python.held, work->python.request);
        PyErr_Restore(type, value, traceback);
    }
    work_free(work);
}

void forget_works(struct list *works)
{
    while (works->head)
        forget_work(list_pop(works));
}

static bool set_result(const struct work *work)
{
    PyObject *request = work->python.request, *holder = work->python.holder;
    if (work->opcode == ATOMIC_REQUEST) {
        PyObject *original = PyLong_FromUnsignedLongLong(get_number(work->body, 8));
        const bool sound = original && !PyObject_SetAttr(request, names.original, original);
        Py_XDECREF(original);
        return sound;
    }
    const bool has_data = work->collects && work->buffers.piece && work->length;
    return !has_data || !PyObject_SetAttr(request, names.data, PyList_GetItem(holder, 1));
}

/* Tells a call's request how its work turned out, and then frees the work. */
bool return_work(Engine *engine, struct work *work)
{
    PyObject *request = work->python.request;
    const bool sound =
        work->error ? !PyObject_SetAttr(request, names.error, error_of(engine, work->error))
                    : set_result(work);
    if (!sound)
        return false;
    work->collects = false;     /* its data has been given, should this be tried again */
    unpin(work->python.holder); /* before its caller can see that it is done */
    if (PyObject_SetAttr(request, names.done, Py_True))
        return false;
    forget_work(work);
    return true;
}

/* The STag that a received Send invalidated, or None. Python then lets go of that region. */
PyObject *invalidated_by(const struct work *work)
{
    if (work->error || !operations[work->opcode].invalidates)
        return Py_NewRef(Py_None);
    PyObject *stag = PyLong_FromUnsignedLong(work->stag), *engine = (PyObject *)ENGINE_OF(work->origin);
    PyObject *result = stag ? PyObject_CallMethodObjArgs(engine, names.invalidated, stag, NULL) : NULL;
    if (!result)
        Py_CLEAR(stag);
    Py_XDECREF(result);
    return stag;
}

PyObject *immediate_of(const struct work *work)
{
    return work->opcode >= IMMEDIATE ? as_bytes(work->body, IMMEDIATE_SIZE) : Py_NewRef(Py_None);
}

/* Borrowed. The list only grows, so that is safe on any thread. */
PyObject *error_of(Engine *engine, unsigned number)
{
    return PyList_GetItem(engine->errors, number);
}
