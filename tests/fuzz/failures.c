/* Makes the extension's calls fail, or wait. Only the instrumented builds have it (builds.py), and
 * tests/engine/failing.py steers it. Its atomics are relaxed, so as to hide no race. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* Calls are counted from 0, and those from `first` up to `end` are hit. With no `code` they wait
 * until they are no longer among those. */
struct plan {
    atomic_long calls, first, end, code;
};

#define LOAD(field) atomic_load_explicit(&plan->field, memory_order_relaxed)

static int is_failing(struct plan *plan)
{
    const long call = atomic_fetch_add_explicit(&plan->calls, 1, memory_order_relaxed);
    while (call >= LOAD(first) && call < LOAD(end)) {
        if (LOAD(code))
            return errno = (int)LOAD(code);
        usleep(200);
    }
    return 0;
}

/* Returns how many calls there had been. */
long set_plan(struct plan *plan, long skipped, long count, long code)
{
    const long calls = LOAD(calls);
    atomic_store_explicit(&plan->end, 0, memory_order_relaxed);
    if (count) {
        atomic_store_explicit(&plan->code, code, memory_order_relaxed);
        atomic_store_explicit(&plan->first, calls + skipped, memory_order_relaxed);
        atomic_store_explicit(&plan->end, calls + skipped + count, memory_order_relaxed);
    }
    return calls;
}

long count_calls(struct plan *plan)
{
    return LOAD(calls);
}

#define WRAP(type, name, kind, failure, parameters, arguments)                                     \
    struct plan kind##_plan;                                                                       \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return is_failing(&kind##_plan) ? failure : __real_##name arguments;                       \
    }
#define CALL(name, ...) WRAP(int, name, name, -1, __VA_ARGS__)

WRAP(void *, malloc, memory, NULL, (size_t a), (a))
WRAP(void *, calloc, memory, NULL, (size_t a, size_t b), (a, b))
WRAP(void *, realloc, memory, NULL, (void *a, size_t b), (a, b))
CALL(epoll_create1, (int a), (a))
CALL(epoll_ctl, (int a, int b, int c, struct epoll_event *d), (a, b, c, d))
CALL(timerfd_create, (int a, int b), (a, b))
CALL(eventfd, (unsigned a, int b), (a, b))
WRAP(int, pthread_create, pthread_create, errno,
     (pthread_t * a, const pthread_attr_t *b, void *(*c)(void *), void *d), (a, b, c, d))
CALL(setsockopt, (int a, int b, int c, const void *d, socklen_t e), (a, b, c, d, e))
CALL(ioctl, (int a, unsigned long b, void *c), (a, b, c))
WRAP(ssize_t, recv, recv, -1, (int a, void *b, size_t c, int d), (a, b, c, d))
CALL(poll, (struct pollfd * a, nfds_t b, int c), (a, b, c))
CALL(sched_yield, (void), ())
/* The copy of a payload to where it belongs (framing.c). */
WRAP(size_t, place, place, 0, (const uint8_t *a, size_t b, int c, size_t d, uint8_t *e, size_t f),
     (a, b, c, d, e, f))
