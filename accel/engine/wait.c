/* A caller that waits serves its own socket, which saves a thread switch on each message. */
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>

#include "engine.h"

/* A caller that keeps the lock sleeps for BRIEF, which the kernel may round up to TICKS. No wait
 * that is kept busy lasts longer than SLICE, since only Python can run a signal's handler. */
static const double BRIEF = 0.001, TICKS = 0.025, SLICE = 0.05, LONGEST = 86400;

/* Once threads have met at the lock, so many waits go by before one keeps it again. */
enum { SHARED_WAITS = 1000 };

/* What came of one sleep. */
enum outcome { SILENCE, SPINNING, SERVED_SOCKET };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int qp_events(const struct qp *qp)
{
    return (qp_is_reading(qp) ? POLLIN : 0) | (has_output(qp) ? POLLOUT : 0);
}

/* A blocking read saves a system call on each message, but no other thread can end it. */
static enum outcome read_briefly(struct qp *qp, bool spins)
{
    const struct timeval brief = {0, (long)(BRIEF * 1e6)};
    if (!spins && !qp->blocking)
        qp->blocking = !setsockopt(qp->fd, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief) &&
                       !ioctl(qp->fd, FIONBIO, &(int){0});
    if (!qp_receive(qp, spins ? MSG_DONTWAIT : 0))
        return spins ? SPINNING : SILENCE;
    qp_transmit(qp); /* answers go before the next read, which may end the connection */
    return SERVED_SOCKET;
}

/* Sleeps until the socket or `wake_fd` is ready. With a `wake_fd`, it lets go of the lock. */
static enum outcome sleep_on(struct qp *qp, int wake_fd, double seconds)
{
    const int events = qp_events(qp);
    struct pollfd fds[] = {{events ? qp->fd : -1, (short)events, 0}, {wake_fd, POLLIN, 0}};
    if (wake_fd >= 0) { /* the descriptor may now be closed and reused, so it is only polled */
        qp->wake_fd = wake_fd;
        qp->polled = events;
        qp->sleeping = true;
        pthread_mutex_unlock(&qp->lock);
    }
    const int count = poll(fds, 2, seconds > 0 ? (int)(seconds * 1000 + 0.999) : 0);
    if (wake_fd >= 0) {
        qp_lock(qp);
        qp->sleeping = false;
    }
    if (fds[1].revents)
        eventfd_read(wake_fd, &(eventfd_t){0});
    if (count < 0 || fds[1].revents)
        return SILENCE;
    if (!count)
        return seconds > 0 ? SILENCE : SPINNING;
    qp_progress(qp, fds[0].revents != POLLOUT);
    return SERVED_SOCKET;
}

/* Takes the socket from the progress thread. Returns false if there is news that cannot wait. */
static bool claim(struct qp *qp, unsigned urgent)
{
    qp_publish(qp);
    if (qp->news & urgent)
        return false;
    qp->used = qp->parked = true;
    thread_watch(qp);
    return true;
}

/* Returns the deadline, which is near if the wait is being kept busy. */
static double after_sleep(struct qp *qp, enum outcome outcome, double time, double deadline)
{
    if (outcome == SERVED_SOCKET)
        qp->spin_until = time + qp->busy_poll;
    if (outcome == SILENCE)
        return time;
    return deadline < time + SLICE ? deadline : time + SLICE;
}

/* Serves the socket until the goal is met. It keeps the lock, so it gives up after a brief silence
 * or when another thread wants the lock, and does not begin where threads have lately met. */
void qp_wait_briefly(struct qp *qp, goal *is_met, const void *subject, double deadline)
{
    double time = now();
    qp->spin_until = time + qp->busy_poll;
    if (qp->sleeping)
        qp->shared = SHARED_WAITS;
    if (qp->shared) {
        qp->shared--;
        return;
    }
    while (!is_met(subject) && qp_events(qp) && claim(qp, OF_STATE | OF_WORK)) {
        const bool spins = time < qp->spin_until;
        const double left = spins ? 0 : deadline - time;
        const enum outcome outcome = qp_events(qp) == POLLIN && (spins || left > TICKS)
                                         ? read_briefly(qp, spins)
                                         : sleep_on(qp, -1, left < BRIEF ? left : BRIEF);
        time = now();
        deadline = after_sleep(qp, outcome, time, deadline);
        if (qp->contenders && outcome == SILENCE)
            qp->shared = SHARED_WAITS;
        if (qp->contenders || time >= deadline)
            break;
    }
    thread_lease(qp);
}

/* Takes in what has come, for a caller that polls and so keeps the GIL from others. */
void qp_poll(struct qp *qp)
{
    qp->used = qp->parked = true;
    qp_progress(qp, true);
    thread_lease(qp);
}

/* Serves the socket until there is news, or `wake_fd` is ready. One thread at a time may call it. */
void qp_wait(struct qp *qp, int wake_fd, double deadline)
{
    double time = now();
    while (claim(qp, OF_STATE | OF_WORK | OF_FIRST_FPDU)) {
        const double left = time < qp->spin_until ? 0 : deadline - time;
        const enum outcome outcome = sleep_on(qp, wake_fd, left < LONGEST ? left : LONGEST);
        time = now();
        deadline = after_sleep(qp, outcome, time, deadline);
        if (time >= deadline)
            break;
    }
    thread_lease(qp);
}
