/* The progress thread. It serves peers while no caller is waiting, and never takes the GIL.
 *
 * A caller that waits parks its socket, which this thread then ignores. To hand the socket back
 * after each call would cost more than a message does, so it stays parked for as long as the
 * caller keeps renewing a lease.
 */
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "qp.h"

enum { LEASE_NS = 2000000, BATCH = 64 }; /* an unused socket comes back after one or two leases */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken after a queue pair's */
static int epoll = -1, timer = -1;
static bool started;
static struct qp *leases;
static _Atomic unsigned forgotten; /* events fetched before this changed may name freed memory */

void thread_watch(struct qp *qp)
{
    const bool watched = qp->n.report_fd >= 0 && qp->lent && !qp->missed && !qp->parked;
    struct epoll_event event = {watched ? EPOLLIN | EPOLLOUT * has_output(qp) : 0, {qp}};
    const int change = !watched ? EPOLL_CTL_DEL : qp->armed ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (event.events != qp->armed && epoll_ctl(epoll, change, qp->fd, &event) && watched)
        miss(qp); /* so Python watches the socket */
    else
        qp->armed = event.events;
}

static void set_timer(long interval)
{
    timerfd_settime(timer, 0, &(struct itimerspec){{0, interval}, {0, interval}}, NULL);
}

void thread_lease(struct qp *qp)
{
    if (qp->leased || !qp->parked || qp->n.report_fd < 0)
        return;
    qp->leased = true;
    pthread_mutex_lock(&lock);
    if (!(qp->next_leased = leases))
        set_timer(LEASE_NS);
    leases = qp;
    pthread_mutex_unlock(&lock);
}

/* After this, the thread will not touch the queue pair. */
void thread_forget(struct qp *qp)
{
    thread_watch(qp);
    pthread_mutex_lock(&lock);
    forgotten++;
    struct qp **link = &leases;
    while (qp->leased && *link != qp)
        link = &(*link)->next_leased;
    *link = qp->leased ? qp->next_leased : *link;
    pthread_mutex_unlock(&lock);
}

static bool try_lock(struct qp *qp) { return !qp->contenders && !pthread_mutex_trylock(&qp->lock); }

static void end_leases(void)
{
    struct qp *ended = NULL;
    pthread_mutex_lock(&lock);
    for (struct qp **link = &leases, *qp; (qp = *link);)
        if (!atomic_exchange(&qp->used, false) && try_lock(qp)) {
            *link = qp->next_leased;
            qp->next_leased = ended;
            ended = qp;
        } else {
            link = &qp->next_leased;
        }
    set_timer(leases ? LEASE_NS : 0); /* which also clears it */
    pthread_mutex_unlock(&lock);
    for (struct qp *qp; (qp = ended); qp_unlock(qp, true)) {
        ended = qp->next_leased;
        qp->leased = false;
        qp->parked = qp->polled; /* a long wait needs no timer, and takes a lease as it ends */
    }
}

static void serve(struct qp *qp, bool readable, unsigned epoch)
{
    pthread_mutex_lock(&lock);
    const bool alive = epoch == forgotten, locked = alive && try_lock(qp);
    if (alive && !locked && readable)
        qp->readable = true; /* or a caller that only sends could keep the peer waiting for ever */
    pthread_mutex_unlock(&lock);
    if (locked && !qp->parked) {
        const int64_t held = qp->held;
        qp_progress(qp, readable);
        /* A caller that is taking Sends may catch up, which costs far less than a miss would. */
        qp->parked = qp->held > held && nearly_full(qp);
        thread_lease(qp);
    }
    if (locked)
        qp_unlock(qp, true);
    else
        sched_yield(); /* the event comes again */
}

static void *run(void *unused)
{
    for (struct epoll_event events[BATCH];;) {
        const unsigned epoch = forgotten;
        for (int count = epoll_wait(epoll, events, BATCH, -1); count-- > 0;)
            if (events[count].data.ptr)
                serve(events[count].data.ptr, events[count].events != EPOLLOUT, epoch);
            else
                end_leases();
    }
    return unused;
}

void thread_after_fork(void)
{
    close(epoll);
    close(timer);
    epoll = timer = -1;
    leases = NULL;
    started = false;
    pthread_mutex_init(&lock, NULL);
}

/* Returns an error number, or 0. After an error it may be called again. */
int thread_start(void)
{
    sigset_t all, usual;
    pthread_t thread;
    if (started)
        return 0;
    if ((epoll < 0 && (epoll = epoll_create1(EPOLL_CLOEXEC)) < 0) ||
        (timer < 0 && (timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) < 0) ||
        (epoll_ctl(epoll, EPOLL_CTL_ADD, timer, &(struct epoll_event){EPOLLIN}) && errno != EEXIST))
        return errno;
    sigfillset(&all); /* a signal must go to a thread that it can interrupt */
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    const int error = pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    started = !error;
    return error;
}
