/* The engine as Python sees it. _native.pyi documents each call. */
#include "../module.h"

#include "engine.h"

#define METHOD(name, kind) {#name, (PyCFunction)py_##name, METH_##kind, NULL}

typedef struct {
    PyObject_HEAD
    struct cq cq;
    PyObject *held; /* the holders of posted work, and engines whose receives complete here */
    PyObject *make; /* the class Completion */
} Completions;

typedef struct {
    PyObject_HEAD
    struct rq rq;
    Completions *completions;
    PyObject *held;
    PyObject *ring, *sample; /* what makes a ring's receives, and one of them */
} Receives;

typedef struct {
    PyObject_HEAD
    struct budget budget;
} Budget;

typedef struct {
    PyObject_HEAD
    struct qp qp;
    Completions *send_cq, *recv_cq;
    Receives *receives;
    Budget *budget;
    PyObject *calls;  /* the holders of the work that calls wait for */
    PyObject *errors; /* those that work has been flushed with; the first is None */
    PyObject *_Atomic lender, *loan_pin; /* the buffer of a waiting `take`; the first is borrowed */
    atomic_bool rooted;                  /* the progress thread has a reference */
} Engine;

#define ENGINE_OF(queue_pair) ((Engine *)((char *)(queue_pair) - offsetof(Engine, qp)))

/* py_module.c */
#define NAMES(X)                                                                                   \
    X(buffers) X(connection) X(context) X(data) X(done) X(error) X(fence) X(id) X(invalidated)     \
    X(length) X(limit) X(message) X(offset) X(on_news) X(op) X(opcode) X(original) X(pack)         \
    X(request) X(signalled) X(sink_stag) X(solicited) X(stag)
#define DECLARE(name) PyObject *name;
extern struct names {
    NAMES(DECLARE)
} names;
extern PyTypeObject *CompletionsType, *ReceivesType, *BudgetType, *EngineType;
enum { COLLECTED = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC };
void free_object(void *self);
int visit_all(PyObject **objects, size_t count, visitproc visit, void *arg);
PyObject *get_count(PyObject *self, void *offset);

/* py_work.c */
PyObject *pin(PyObject *buffer, bool writable, struct iovec *memory);
bool as_works(PyObject *requests, PyObject *held, Engine *engine, struct list *works);
struct work *as_work(PyObject *request, enum owner owner, PyObject *held, Engine *engine);
void unpin(PyObject *holder);
void forget_work(struct work *work);
void forget_works(struct list *works);
bool return_work(Engine *engine, struct work *work);
PyObject *as_bytes(const void *data, size_t size);
PyObject *invalidated_by(const struct work *work);
PyObject *immediate_of(const struct work *work);
PyObject *error_of(Engine *engine, unsigned number);

/* py_completions.c */
extern PyType_Spec completions_spec;
void forget_spent(Completions *completions);
void forget_origin(Engine *engine);
bool unpin_finished(Completions *completions, const struct qp *origin);

/* py_receives.c */
extern PyType_Spec receives_spec, budget_spec;
const char *post_receives(Receives *receives, struct list *works);

/* py_engine.c */
extern PyType_Spec engine_spec;
PyThreadState *enter(Engine *self);
PyThreadState *drop_gil(PyThreadState *gil);
void leave(Engine *self, PyThreadState *gil);
void leave_and_report(Engine *self, PyThreadState *gil);
PyObject *tell(Engine *self, bool sound);

/* py_verbs.c */
PyObject *py_perform(Engine *self, PyObject *args);
PyObject *py_post(Engine *self, PyObject *args);
PyObject *py_withdraw(Engine *self, PyObject *request);
PyObject *py_detach(Engine *self, PyObject *request);
PyObject *py_is_half_sent(Engine *self, PyObject *request);
PyObject *py_take(Engine *self, PyObject *args);
PyObject *py_end_loan(Engine *self, PyObject *view);
PyObject *py_has_message(Engine *self, PyObject *unused);
PyObject *py_discard(Engine *self, PyObject *unused);
PyObject *py_poll(Engine *self, PyObject *args);
PyObject *py_take_news(Engine *self, PyObject *unused);

/* py_regions.c */
extern PyMethodDef region_functions[];
