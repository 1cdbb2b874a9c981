/* A registered region is a capsule, which pins its buffer. */
#include "py.h"

struct registered {
    struct region region;
    Py_buffer view;
};

static PyObject *py_deregister(PyObject *module, PyObject *capsule)
{
    struct registered *it = PyCapsule_GetPointer(capsule, "region");
    if (!it)
        return NULL;
    region_remove(&it->region);
    PyBuffer_Release(&it->view);
    return Py_NewRef(Py_None);
}

static void free_region(PyObject *capsule)
{
    Py_XDECREF(py_deregister(NULL, capsule));
    free(PyCapsule_GetPointer(capsule, "region"));
}

static PyObject *py_register(PyObject *module, PyObject *args)
{
    struct registered *it = calloc(1, sizeof *it);
    PyObject *capsule = it ? PyCapsule_New(it, "region", free_region) : PyErr_NoMemory();
    if (!capsule) {
        free(it);
        return NULL;
    }
    struct region *r = &it->region;
    if (!PyArg_ParseTuple(args, "LLIIKy*", &r->domain, &r->stream, &r->stag, &r->rights, &r->offset,
                          &it->view)) {
        Py_DECREF(capsule);
        return NULL;
    }
    r->base = it->view.buf;
    r->size = (size_t)it->view.len;
    region_add(r);
    return capsule;
}

static PyObject *py_is_valid(PyObject *module, PyObject *capsule)
{
    const struct region *region = PyCapsule_GetPointer(capsule, "region");
    return region ? PyBool_FromLong(region->valid) : NULL;
}

PyMethodDef region_functions[] = {METHOD(register, VARARGS), METHOD(deregister, O),
                                  METHOD(is_valid, O), {NULL}};
