/* Tells ThreadSanitizer two things that a free-threaded Python ensures with atomics of its own,
 * which the sanitizer cannot see: an object is built before any other thread has it, and is freed
 * only after its last use. Calls in between get no order from this, so their races are reported.
 * races.py has the compiler call the two hooks around each function of the files py_*.c. */
#include <Python.h>
#include <sanitizer/tsan_interface.h>

#define OURS __attribute__((visibility("hidden"))) /* or the C library's would be called */

static char built, used;
static _Thread_local int depth, constructor; /* the second is the depth of one that is running */

OURS void __cyg_profile_func_enter(void *function, void *caller)
{
    depth++;
    __tsan_acquire(&built);
}

OURS void __cyg_profile_func_exit(void *function, void *caller)
{
    __tsan_release(&used);
    if (depth-- == constructor) {
        constructor = 0;
        __tsan_release(&built);
    }
}

#define WRAP(type, name, builds, parameters, arguments)                                            \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        __tsan_acquire(&used);                                                                     \
        if (builds && !constructor)                                                                \
            constructor = depth;                                                                   \
        return __real_##name arguments;                                                            \
    }

WRAP(PyObject *, PyType_GenericAlloc, 1, (PyTypeObject * a, Py_ssize_t b), (a, b))
WRAP(PyObject *, PyCapsule_New, 1, (void *a, const char *b, PyCapsule_Destructor c), (a, b, c))
/* Each destructor begins with one of these. */
WRAP(void, PyObject_GC_UnTrack, 0, (void *a), (a))
WRAP(void *, PyCapsule_GetPointer, 0, (PyObject * a, const char *b), (a, b))
