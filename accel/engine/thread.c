/* The progress thread. It serves peers while no caller is waiting, and never takes the GIL.
 *
 * A caller that waits parks its socket, which this thread then ignores. To hand the socket back
 * after each call would cost more than a message does, so it stays parked for as long as the
 * caller keeps renewing a lease.
 */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "engine.h"

enum { LEASE_NS = 2000000, BATCH = 64 }; /* an unused socket comes back after one or two leases */

_Static_assert(POLLIN == (int)EPOLLIN && POLLOUT == (int)EPOLLOUT, "one set of events serves both");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int epoll = -1, timer = -1, news = -1;
static bool started;
static struct qp *leases, *first_reported, *last_reported;
static atomic_uint forgotten; /* events fetched before this changed may name freed memory */

static void report(struct qp *qp);

void thread_watch(struct qp *qp)
{
    const unsigned events = qp->served && !qp->parked ? (unsigned)qp_events(qp) : 0;
    if (events == qp->armed)
        return;
    const int change = !events ? EPOLL_CTL_DEL : qp->armed ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (!epoll_ctl(epoll, change, qp->fd, &(struct epoll_event){events, {qp}}) || !events) {
        qp->armed = events;
        return;
    }
    qp->served = false; /* the system has no room, so Python is to watch the socket from now on */
    qp_publish(qp);
    report(qp);
}

static void set_timer(long interval)
{
    timerfd_settime(timer, 0, &(struct itimerspec){{0, interval}, {0, interval}}, NULL);
}

void thread_lease(struct qp *qp)
{
    if (qp->leased || !qp->parked || !qp->served)
        return;
    qp->leased = true;
    pthread_mutex_lock(&lock);
    if (!leases)
        set_timer(LEASE_NS);
    qp->next_leased = leases;
    leases = qp;
    pthread_mutex_unlock(&lock);
}

/* Puts the queue pair on the list of those that Python is to attend to. */
static void report(struct qp *qp)
{
    pthread_mutex_lock(&lock);
    if (!qp->reported) {
        qp->reported = true;
        qp->next_reported = NULL;
        if (first_reported) {
            last_reported->next_reported = qp;
        } else {
            first_reported = qp;
            eventfd_write(news, 1);
        }
        last_reported = qp;
    }
    pthread_mutex_unlock(&lock);
}

void thread_report(struct qp *qp)
{
    if (qp->served)
        report(qp);
}

/* The next on that list. `keep` is to see to it that it is not freed. */
struct qp *thread_next_reported(void (*keep)(struct qp *qp))
{
    pthread_mutex_lock(&lock);
    struct qp *qp = first_reported;
    if (qp) {
        first_reported = qp->next_reported;
        qp->reported = false;
        keep(qp);
    } else {
        eventfd_read(news, &(eventfd_t){0});
    }
    pthread_mutex_unlock(&lock);
    return qp;
}

static void forget_report(struct qp *qp)
{
    struct qp **link = &first_reported, *before = NULL;
    while (*link != qp) {
        before = *link;
        link = &before->next_reported;
    }
    *link = qp->next_reported;
    if (last_reported == qp)
        last_reported = before;
}

/* After this, the thread will not touch the queue pair. */
void thread_forget(struct qp *qp)
{
    qp->served = false;
    thread_watch(qp);
    pthread_mutex_lock(&lock);
    forgotten++;
    if (qp->leased) {
        struct qp **link = &leases;
        while (*link != qp)
            link = &(*link)->next_leased;
        *link = qp->next_leased;
    }
    if (qp->reported)
        forget_report(qp);
    qp->leased = qp->reported = false;
    pthread_mutex_unlock(&lock);
}

static bool try_lock(struct qp *qp)
{
    return !qp->contenders && !pthread_mutex_trylock(&qp->lock);
}

static void end_leases(void)
{
    struct qp *ended = NULL;
    pthread_mutex_lock(&lock);
    for (struct qp **link = &leases; *link;) {
        struct qp *qp = *link;
        if (atomic_exchange(&qp->used, false) || !try_lock(qp)) {
            link = &qp->next_leased;
            continue;
        }
        *link = qp->next_leased;
        qp->next_leased = ended;
        ended = qp;
    }
    set_timer(leases ? LEASE_NS : 0); /* which also clears it */
    pthread_mutex_unlock(&lock);
    while (ended) {
        struct qp *qp = ended;
        ended = qp->next_leased;
        qp->leased = false;
        qp->parked = qp->sleeping; /* a long wait needs no timer, and takes a lease as it ends */
        qp_unlock(qp, true);
    }
}

static void serve(struct qp *qp, bool readable, unsigned epoch)
{
    pthread_mutex_lock(&lock);
    const bool alive = epoch == forgotten, locked = alive && try_lock(qp);
    if (alive && !locked && readable)
        qp->readable = true; /* or a caller that only sends could keep the peer waiting for ever */
    pthread_mutex_unlock(&lock);
    if (!locked) {
        sched_yield(); /* the event comes again */
        return;
    }
    if (!qp->parked) {
        const uint64_t held = qp->held;
        qp_progress(qp, readable);
        /* A caller that is taking Sends may catch up, and then have them in its own buffer. */
        qp->parked = qp->held > held && is_nearly_full(qp);
        thread_lease(qp);
    }
    qp_unlock(qp, true);
}

static void *run(void *unused)
{
    for (;;) {
        struct epoll_event events[BATCH];
        const unsigned epoch = forgotten;
        const int count = epoll_wait(epoll, events, BATCH, -1);
        for (int index = 0; index < count; index++)
            if (events[index].data.ptr)
                serve(events[index].data.ptr, events[index].events != EPOLLOUT, epoch);
            else
                end_leases();
    }
    return unused;
}

static void close_descriptors(void)
{
    close(epoll);
    close(timer);
    close(news);
    epoll = timer = news = -1;
}

void thread_after_fork(void)
{
    close_descriptors();
    leases = first_reported = NULL;
    started = false;
    pthread_mutex_init(&lock, NULL);
}

static int create(void)
{
    epoll = epoll_create1(EPOLL_CLOEXEC);
    timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    news = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (epoll < 0 || timer < 0 || news < 0 ||
        epoll_ctl(epoll, EPOLL_CTL_ADD, timer, &(struct epoll_event){EPOLLIN}))
        return errno;
    sigset_t all, usual;
    pthread_t thread;
    sigfillset(&all); /* a signal must go to a thread that it can interrupt */
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    const int error = pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return error;
}

/* Gives a descriptor that is readable while there are reports. Returns an error number, or 0.
 * After an error it may be called again, but never by two threads at once. */
int thread_start(int *news_fd)
{
    const int error = started ? 0 : create();
    if (error)
        close_descriptors();
    started = !error;
    *news_fd = news;
    return error;
}
