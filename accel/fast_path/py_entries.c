/* Turns Python's entries into work, and back. All of this needs the GIL. */
#include "py.h"

struct posted {
    struct work work;
    Py_buffer view;
    PyObject *context;
};

void free_work(struct work *work)
{
    if (work && work->posted) {
        PyBuffer_Release(&((struct posted *)work)->view);
        Py_XDECREF(((struct posted *)work)->context);
    }
    free(work ? work->memory : NULL);
    free(work);
}

struct work *as_work(PyObject *entry)
{
    struct posted *posted = malloc(sizeof *posted);
    if (!posted)
        return (struct work *)PyErr_NoMemory();
    *posted = (struct posted){.work = {.stage = WAITING, .posted = true}};
    struct work *w = &posted->work;
    PyObject *context, *buffer;
    bool sound = PyArg_ParseTuple(entry, "OIIOKIKI|IKK", &context, &w->flags, &w->opcode, &buffer,
                                  &w->length, &w->stag, &w->offset, &w->sink_stag, &w->stage,
                                  &w->done, &w->sink_offset);
    const bool fills = w->stage == ARRIVING || w->opcode == READ_REQUEST;
    w->capacity = fills && w->flags & COLLECTS ? w->done : w->length; /* it moves out to grow */
    if (sound && w->stage != OWED) { /* a response is freed without the GIL, so it holds nothing */
        posted->context = Py_NewRef(context);
        const bool writable = fills && w->capacity > w->done;
        sound = !PyObject_GetBuffer(buffer, &posted->view, writable ? PyBUF_WRITABLE : 0) &&
                require(w->capacity <= (size_t)posted->view.len, PyExc_ValueError, "too short");
        w->data = posted->view.buf;
    }
    if (!sound)
        free_work(w);
    return sound ? w : NULL;
}

PyObject *as_bytes(const void *data, size_t size)
{
    return PyBytes_FromStringAndSize(size ? data : "", (Py_ssize_t)size);
}

/* Frees the work. */
PyObject *as_entry(struct work *w)
{
    const struct posted *posted = (struct posted *)w;
    const bool held = w->posted && posted->context;
    PyObject *buffer = w->flags & COLLECTS ? as_bytes(w->data, w->done)
                                           : Py_NewRef(held ? posted->view.obj : Py_None);
    PyObject *entry = Py_BuildValue("OIINKIKIIKK", held ? posted->context : Py_None, w->flags,
                                    w->opcode, buffer, w->length, w->stag, w->offset, w->sink_stag,
                                    w->stage, w->done, w->sink_offset);
    free_work(w);
    return entry;
}

/* Takes all of a sequence's entries, or none. */
bool as_works(PyObject *entries, struct list *works)
{
    PyObject *all = PySequence_Tuple(entries);
    bool sound = all;
    for (Py_ssize_t index = 0; sound && index < PyTuple_Size(all); index++) {
        struct work *work = as_work(PyTuple_GetItem(all, index));
        if ((sound = work))
            push(works, work);
    }
    while (!sound && works->head)
        free_work(pop(works));
    Py_XDECREF(all);
    return sound;
}

/* Appends an entry for each work to a list, and frees them all. */
bool report(struct list *works, PyObject *into, bool sound)
{
    for (struct work *work; (work = pop(works));) {
        PyObject *entry = sound ? as_entry(work) : NULL;
        if (!sound)
            free_work(work);
        sound = entry && !PyList_Append(into, entry);
        Py_XDECREF(entry);
    }
    return sound;
}
