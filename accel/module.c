/* iwarp.accel._native: checks arguments and calls the loops. _python.py documents each function. */
#include "module.h"

#include "framing.h"

/* Smaller work takes microseconds, and winning the GIL back from a busy thread takes 5 ms. */
#define LARGE (128 * 1024)

#define UNLOCKED_IF(large, statement)                                                           \
    do {                                                                                        \
        PyThreadState *thread = (large) ? PyEval_SaveThread() : NULL;                           \
        statement;                                                                              \
        if (thread)                                                                             \
            PyEval_RestoreThread(thread);                                                       \
    } while (0)

const struct crc_kernel *_Atomic kernel;

/* ---- Arguments. Each function returns false with an exception set. ---- */

static int as_size(PyObject *object, size_t *size)
{
    const Py_ssize_t value = PyLong_AsSsize_t(object);
    *size = (size_t)value;
    return !PyErr_Occurred() && require(value >= 0, PyExc_ValueError, "negative size");
}

static int as_phase(PyObject *object, int *phase)
{
    size_t value = 0;
    if (object != Py_None && !as_size(object, &value))
        return false;
    *phase = object == Py_None ? NO_MARKERS : (int)value;
    return require(value < MARKER_INTERVAL && value % 4 == 0, PyExc_ValueError, "not a phase");
}

/* The four arguments that name received FPDUs: data, start, stop and phase. */
struct wire {
    Py_buffer view;
    size_t start, stop;
    int phase;
};
#define WIRE "y*O&O&O&"
#define INTO(w) &w.view, as_size, &w.start, as_size, &w.stop, as_phase, &w.phase
#define FPDUS(w) (const uint8_t *)w.view.buf + w.start, w.stop - w.start, w.phase

static bool is_inside(const struct wire *wire)
{
    return require(wire->start <= wire->stop && wire->stop <= (size_t)wire->view.len,
                   PyExc_ValueError, "start or stop is outside the data");
}

/* ---- Functions ---- */

static PyObject *summed(PyObject *data, PyObject *value)
{
    uint32_t crc = 0;
    if (value) {
        int overflow;
        const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (PyErr_Occurred() || !require(number >= 0 && number <= 0xFFFFFFFF, PyExc_ValueError,
                                         "value must fit in 32 bits"))
            return NULL;
        crc = (uint32_t)number;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE))
        return NULL;
    UNLOCKED_IF(view.len >= LARGE, crc = ~kernel->sum(~crc, view.buf, (size_t)view.len));
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLong(crc);
}

static PyObject *py_crc32c(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (!names && (count == 1 || count == 2))
        return summed(args[0], count == 2 ? args[1] : NULL);

    PyObject *given[2] = {count > 0 ? args[0] : NULL, NULL};
    bool fits = names && count < 2;
    for (Py_ssize_t i = 0; fits && i < PyTuple_Size(names); i++) {
        PyObject *name = PyTuple_GetItem(names, i);
        const bool is_value = !PyUnicode_CompareWithASCIIString(name, "value");
        fits = !given[is_value] && (is_value || !PyUnicode_CompareWithASCIIString(name, "data"));
        given[is_value] = args[count + i];
    }
    if (!require(fits && given[0], PyExc_TypeError, "the call is crc32c(data, value=0)"))
        return NULL;
    return summed(given[0], given[1]);
}

static PyObject *py_frame(PyObject *self, PyObject *args)
{
    struct message message;
    PyObject *header;
    Py_buffer payload;
    int phase, crc;
    if (!PyArg_ParseTuple(args, "Sy*O&O&p", &header, &payload, as_size, &message.room, as_phase,
                          &phase, &crc))
        return NULL;
    const size_t header_size = message.header_size = (size_t)PyBytes_Size(header);
    message.header = (const uint8_t *)PyBytes_AsString(header);
    message.payload = payload.buf;
    message.size = (size_t)payload.len;

    const bool bare = header_size == 0 && message.size <= message.room;
    PyObject *result = NULL;
    if (require(bare || header_size == TAGGED_HEADER || header_size == UNTAGGED_HEADER,
                PyExc_ValueError, "not a DDP header") &&
        require(message.room > 0 && message.room <= MAX_ULPDU - message.header_size,
                PyExc_ValueError, "room does not fit a ULPDU") &&
        /* An octet of payload never takes 32 on the wire, so the size cannot overflow. */
        require(message.size < PY_SSIZE_T_MAX / 32, PyExc_MemoryError, "payload is too large"))
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)framed_size(&message, phase));
    if (result) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(result);
        UNLOCKED_IF(message.size >= LARGE, frame(&message, phase, crc ? kernel : NULL, out));
    }
    PyBuffer_Release(&payload);
    return result;
}

static PyObject *py_scan(PyObject *self, PyObject *args)
{
    struct wire wire;
    struct run run;
    int summed;
    if (!PyArg_ParseTuple(args, WIRE "p", INTO(wire), &summed))
        return NULL;
    const struct crc_kernel *crc = summed ? kernel : NULL;
    const enum fault fault = is_inside(&wire) ? run_begin(&run, FPDUS(wire), crc) : INCOMPLETE;
    if (fault == SOUND && run_is_open(&run))
        UNLOCKED_IF(wire.stop - wire.start >= LARGE, run_extend(&run, FPDUS(wire), crc));
    PyBuffer_Release(&wire.view);
    if (fault == INCOMPLETE)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("inNnn", (int)fault, (Py_ssize_t)(wire.start + run.wire_size),
                         PyBytes_FromStringAndSize((char *)run.header, (Py_ssize_t)run.header_size),
                         (Py_ssize_t)run.payload_size, (Py_ssize_t)run.count);
}

static size_t placed(struct wire wire, size_t skip, void *out, size_t room)
{
    size_t done;
    UNLOCKED_IF(least(wire.stop - wire.start, room) >= LARGE,
                done = place(FPDUS(wire), skip, out, room));
    return done;
}

static PyObject *py_place(PyObject *self, PyObject *args)
{
    struct wire wire;
    Py_buffer out;
    size_t skip;
    if (!PyArg_ParseTuple(args, WIRE "w*O&", INTO(wire), &out, as_size, &skip))
        return NULL;
    PyObject *result =
        is_inside(&wire) ? PyLong_FromSize_t(placed(wire, skip, out.buf, (size_t)out.len)) : NULL;
    PyBuffer_Release(&out);
    PyBuffer_Release(&wire.view);
    return result;
}

static PyObject *py_gather(PyObject *self, PyObject *args)
{
    struct wire wire;
    size_t size;
    if (!PyArg_ParseTuple(args, WIRE "O&", INTO(wire), as_size, &size))
        return NULL;
    static const char less[] = "the FPDUs hold less than that";
    PyObject *result = NULL;
    if (is_inside(&wire) && require(size <= wire.stop - wire.start, PyExc_ValueError, less))
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    /* What was not filled is old heap, and must not be seen. */
    if (result &&
        !require(placed(wire, 0, PyBytes_AsString(result), size) == size, PyExc_ValueError, less))
        Py_CLEAR(result);
    PyBuffer_Release(&wire.view);
    return result;
}

static PyObject *py_kernels(PyObject *self, PyObject *unused)
{
    PyObject *names = PyList_New(0);
    for (const struct crc_kernel *each = crc_kernels; names && each->name; each++) {
        if (!each->usable())
            continue;
        PyObject *name = PyUnicode_FromString(each->name);
        if (!name || PyList_Append(names, name))
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *py_use(PyObject *self, PyObject *name)
{
    if (!require(PyUnicode_Check(name), PyExc_TypeError, "a kernel is named by a string"))
        return NULL;
    for (const struct crc_kernel *each = crc_kernels; each->name; each++)
        if (!PyUnicode_CompareWithASCIIString(name, each->name) && each->usable()) {
            kernel = each;
            return Py_NewRef(Py_None);
        }
    return PyErr_Format(PyExc_ValueError, "this CPU has no CRC kernel %R", name);
}

static PyMethodDef methods[] = {
    {"crc32c", (PyCFunction)(void (*)(void))py_crc32c, METH_FASTCALL | METH_KEYWORDS,
     "crc32c(data, value=0)\n--\n\nThe CRC32c of data, continuing from that of what came before."},
    {"frame", py_frame, METH_VARARGS, NULL},
    {"scan", py_scan, METH_VARARGS, NULL},
    {"place", py_place, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"kernels", py_kernels, METH_NOARGS, "The CRC kernels that this CPU can run, fastest first."},
    {"use", py_use, METH_O, "Makes every function use the named CRC kernel."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef __linux__
    {Py_mod_exec, engine_exec},
#endif
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "iwarp.accel._native",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void)
{
    if (!kernel) /* a second import must not refill tables that are in use */
        kernel = crc_init();
    return PyModuleDef_Init(&module);
}
