/* A registered region is a capsule, which pins its buffer. */
#include "py.h"

struct registered {
    struct region *region; /* transfers that began in it may keep it, but not its memory */
    Py_buffer view;
};

static void withdraw(struct registered *it)
{
    if (region_withdraw(it->region)) {
        PyThreadState *gil = PyEval_SaveThread();
        region_await_copies(it->region);
        PyEval_RestoreThread(gil);
    }
    PyBuffer_Release(&it->view);
}

static void free_registered(struct registered *it)
{
    withdraw(it);
    region_drop(it->region);
    free(it);
}

static void free_capsule(PyObject *capsule)
{
    free_registered(PyCapsule_GetPointer(capsule, "region"));
}

static PyObject *py_register(PyObject *module, PyObject *args)
{
    struct registered *it = calloc(1, sizeof *it);
    struct region *region = calloc(1, sizeof *region);
    if (!it || !region) {
        free(it);
        free(region);
        return PyErr_NoMemory();
    }
    it->region = region;
    region->references = 1;
    int *rights = region->rights;
    PyObject *capsule = NULL;
    region->fd = -1;
    if (PyArg_ParseTuple(args, "LLIpppKy*|iKK", &region->domain, &region->stream, &region->stag,
                         &rights[REMOTE_READ], &rights[REMOTE_WRITE], &rights[REMOTE_ATOMIC],
                         &region->offset, &it->view, &region->fd, &region->position, &region->size))
        capsule = PyCapsule_New(it, "region", free_capsule);
    if (!capsule) {
        free_registered(it);
        return NULL;
    }
    region->base = it->view.buf;
    if (region->fd < 0)
        region->size = (size_t)it->view.len;
    region_add(region);
    return capsule;
}

static PyObject *py_deregister(PyObject *module, PyObject *capsule)
{
    struct registered *it = PyCapsule_GetPointer(capsule, "region");
    if (!it)
        return NULL;
    withdraw(it);
    return Py_NewRef(Py_None);
}

static PyObject *py_is_valid(PyObject *module, PyObject *capsule)
{
    const struct registered *it = PyCapsule_GetPointer(capsule, "region");
    return it ? PyBool_FromLong(it->region->valid) : NULL;
}

static PyObject *py_compare_swap(PyObject *module, PyObject *args)
{
    PyObject *capsule;
    unsigned long long at, expected, desired;
    if (!PyArg_ParseTuple(args, "OKKK", &capsule, &at, &expected, &desired))
        return NULL;
    const struct registered *it = PyCapsule_GetPointer(capsule, "region");
    struct region *region = it ? it->region : NULL;
    if (!region || !require(at < region->size && region->size - at >= 8, PyExc_ValueError,
                            "no word lies there"))
        return NULL;
    uint64_t found;
    bool sound = region_enter(region);
    if (sound) {
        sound = region_compare_swap(region, at, expected, desired, &found);
        region_leave(region);
    }
    return require(sound, PyExc_EOFError, "the word has gone") ? PyBool_FromLong(found == expected)
                                                               : NULL;
}

PyMethodDef region_functions[] = {
    METHOD(register, VARARGS),
    METHOD(deregister, O),
    METHOD(is_valid, O),
    METHOD(compare_swap, VARARGS),
    {NULL},
};
