/* What the parts of iwarp.accel._native share.
 * Newer headers make Py_RETURN_NONE and "#" formats into code that fails on 3.11: use neither. */
#include <Python.h>
#include <stdbool.h>

extern const struct crc_kernel *_Atomic kernel;

int engine_exec(PyObject *module);

static inline bool require(bool condition, PyObject *error, const char *text)
{
    if (!condition)
        PyErr_SetString(error, text);
    return condition;
}
