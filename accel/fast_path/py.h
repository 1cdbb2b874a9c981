/* The fast path as Python sees it. _native.pyi documents each call. */
#include "../module.h"
#include "qp.h"

#define METHOD(name, kind) {#name, (PyCFunction)py_##name, METH_##kind, NULL}

/* py_entries.c */
struct work *as_work(PyObject *entry);
bool as_works(PyObject *entries, struct list *works);
PyObject *as_bytes(const void *data, size_t size), *as_entry(struct work *work);
bool report(struct list *works, PyObject *into, bool sound);
void free_work(struct work *work);

extern PyMethodDef region_functions[]; /* py_regions.c */
