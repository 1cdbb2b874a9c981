/* What the engine adds to the module. */
#include "py.h"

#include <errno.h>

struct names names;
PyTypeObject *CompletionsType, *ReceivesType, *BudgetType, *EngineType;

void free_object(void *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

int visit_all(PyObject **objects, size_t count, visitproc visit, void *arg)
{
    int result = 0;
    for (size_t index = 0; index < count && !result; index++)
        if (objects[index])
            result = visit(objects[index], arg);
    return result;
}

/* The getter of an `atomic_long` that lies at this offset. */
PyObject *get_count(PyObject *self, void *offset)
{
    return PyLong_FromLong(*(atomic_long *)((char *)self + (size_t)offset));
}

static PyObject *py_start_thread(PyObject *module, PyObject *unused)
{
    int news_fd;
    errno = thread_start(&news_fd);
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(news_fd);
}

static void keep(struct qp *qp)
{
    Py_INCREF((PyObject *)ENGINE_OF(qp));
}

static PyObject *py_next_reported(PyObject *module, PyObject *unused)
{
    struct qp *qp = thread_next_reported(keep);
    return qp ? (PyObject *)ENGINE_OF(qp) : Py_NewRef(Py_None);
}

static void in_parent(void)
{
    regions_after_fork(false);
}

static void in_child(void)
{
    regions_after_fork(true);
    thread_after_fork();
}

__attribute__((constructor)) static void at_load(void)
{
    pthread_atfork(regions_before_fork, in_parent, in_child);
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = PyErr_Occurred() ? NULL : (PyTypeObject *)PyType_FromSpec(spec);
    if (type)
        PyModule_AddType(module, type);
    return type;
}

int engine_exec(PyObject *module)
{
    static PyMethodDef functions[] = {
        METHOD(start_thread, NOARGS),
        METHOD(next_reported, NOARGS),
        {NULL},
    };
#define INTERN(name) names.name = PyUnicode_InternFromString(#name);
    NAMES(INTERN)
    CompletionsType = add_type(module, &completions_spec);
    ReceivesType = add_type(module, &receives_spec);
    BudgetType = add_type(module, &budget_spec);
    EngineType = add_type(module, &engine_spec);
    if (PyErr_Occurred() || PyModule_AddFunctions(module, functions))
        return -1;
    return PyModule_AddFunctions(module, region_functions);
}
