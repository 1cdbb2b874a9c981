/* Moves a queue pair's octets through its socket, and waits for it. None of this needs the GIL. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "qp.h"

/* A read takes four of the largest FPDUs, so that it seldom ends inside one. */
enum { READ_SIZE = 4 * 64776, SCRATCH_SIZE = 384 * 1024, TURN = 2 << 20 };
/* A caller that keeps the lock sleeps for BRIEF, which the kernel may round up to TICKS. No wait
 * that is kept busy lasts longer than SLICE, since only Python can run a signal's handler. */
static const double BRIEF = 0.001, TICKS = 0.025, SLICE = 0.05, LONGEST = 86400;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static pthread_key_t scratch_key;
__attribute__((constructor)) static void make_key(void) { pthread_key_create(&scratch_key, free); }

/* Each thread has one buffer for all input and output, so that an idle connection has none. */
static uint8_t *scratch(struct qp *qp)
{
    uint8_t *buffer = pthread_getspecific(scratch_key);
    if (!buffer)
        pthread_setspecific(scratch_key, buffer = malloc(SCRATCH_SIZE));
    if (!buffer)
        miss(qp);
    return buffer;
}

/* Keeps the last `size` octets of the pieces before `end`. */
void keep(struct qp *qp, struct iovec *kept, const struct iovec *end, size_t size)
{
    free(kept->iov_base);
    uint8_t *memory = kept->iov_base = size ? malloc(size) : NULL;
    if (size && !memory)
        fail(qp, &qp->n.send_error, ENOMEM);
    for (size_t left = kept->iov_len = memory ? size : 0, part; left; left -= part) {
        part = least(left, (--end)->iov_len);
        memcpy(memory + left - part, (uint8_t *)end->iov_base + end->iov_len - part, part);
    }
}

/* Reads once. Returns whether anything came. */
static bool receive(struct qp *qp, int flags)
{
    uint8_t *buffer = scratch(qp);
    const size_t kept = qp->unread.iov_len; /* an unfinished FPDU goes before what follows it */
    const ssize_t count = buffer ? recv(qp->fd, buffer + kept, READ_SIZE - kept, flags) : 0;
    if (buffer && (!count || (count < 0 && errno != EAGAIN && errno != EINTR)))
        fail(qp, &qp->n.read_error, count ? errno : END_OF_STREAM);
    if (count <= 0)
        return false;
    if (kept)
        memcpy(buffer, qp->unread.iov_base, kept);
    qp->n.received.octets += count;
    const struct iovec all = {buffer, kept + (size_t)count};
    keep(qp, &qp->unread, &all + 1, all.iov_len - execute(qp, buffer, all.iov_len));
    return true;
}

static size_t send_pieces(struct qp *qp, struct iovec *pieces, size_t count)
{
    const int flags = MSG_DONTWAIT | MSG_EOR | MSG_NOSIGNAL;
    const struct msghdr all = {.msg_iov = pieces, .msg_iovlen = count};
    const ssize_t sent = count == 1 ? send(qp->fd, pieces->iov_base, pieces->iov_len, flags)
                                    : sendmsg(qp->fd, &all, flags);
    if (sent < 0 && errno != EAGAIN)
        fail(qp, &qp->n.send_error, errno);
    qp->n.sent.octets += sent < 0 ? 0 : sent;
    return sent < 0 ? 0 : (size_t)sent;
}

/* The MSS grows with the peer's window, and Python must then choose the MULPDU anew. */
static void follow_mss(struct qp *qp)
{
    int mss = 0;
    qp->mss_due = qp->n.sent.octets + (int64_t)least((size_t)qp->n.sent.octets + 32768, 1 << 20);
    getsockopt(qp->fd, IPPROTO_TCP, TCP_MAXSEG, &mss, &(socklen_t){sizeof mss});
    if (mss && mss != qp->n.emss)
        miss(qp);
}

void qp_progress(struct qp *qp, bool readable)
{
    struct record record;
    if (qp->lent && !qp->missed && (readable || qp->readable)) {
        qp->readable = false;
        receive(qp, MSG_DONTWAIT);
    }
    /* A system call costs about as much as 8192 octets. After a turn, others have theirs. */
    for (size_t turn = 0; turn < TURN && qp->lent && !qp->missed && has_output(qp); turn += 8192) {
        if (qp->unsent.iov_len) {
            struct iovec rest = {(uint8_t *)qp->unsent.iov_base + qp->taken, qp->unsent.iov_len};
            const size_t sent = send_pieces(qp, &rest, 1);
            qp->taken += (int64_t)sent;
            if (!(qp->unsent.iov_len -= sent))
                keep(qp, &qp->unsent, NULL, qp->taken = 0);
        } else if ((record.free = scratch(qp))) {
            record.count = record.size = record.mixed = 0;
            record.limit = SIZE_MAX;
            build_record(qp, &record);
            const size_t sent = record.size ? send_pieces(qp, record.pieces, record.count) : 0;
            keep(qp, &qp->unsent, record.pieces + record.count, record.size - sent);
            turn += sent;
        }
        if (qp->unsent.iov_len || qp->n.send_error)
            return;
        retire(qp, true);
        if (qp->n.sent.octets > qp->mss_due)
            follow_mss(qp);
    }
}

void qp_lock(struct qp *qp)
{
    qp->contenders++;
    pthread_mutex_lock(&qp->lock);
    qp->contenders--;
}

/* Wakes a caller whose sleep is out of date. With `tells`, news is sure to reach Python. */
void qp_unlock(struct qp *qp, bool tells)
{
    thread_watch(qp);
    if (qp->polled && (qp->news || !qp->lent || (has_output(qp) && !(qp->polled & POLLOUT))))
        eventfd_write(qp->wake_fd, 1);
    const int fd = qp->fd, report_fd = (int)qp->n.report_fd;
    tells = tells && report_fd >= 0 && qp->news && !qp->polled && !qp->reported;
    qp->reported |= tells;
    pthread_mutex_unlock(&qp->lock);
    while (tells && write(report_fd, &fd, sizeof fd) < 0 && errno == EINTR)
        ;
}

/* A blocking read saves a system call on each message, but no other thread can end it. */
static int receive_briefly(struct qp *qp)
{
    const struct timeval brief = {0, (long)(BRIEF * 1e6)};
    if (!qp->blocking && !setsockopt(qp->fd, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief))
        qp->blocking = !ioctl(qp->fd, FIONBIO, &(int){0});
    return receive(qp, 0) ? POLLOUT : -1;
}

/* Sleeps until the socket or `wake_fd` is ready. Returns the socket's events, or -1 to stop. */
static int sleep_on(struct qp *qp, int wake_fd, double seconds)
{
    struct pollfd fds[] = {{qp->fd, POLLIN | POLLOUT * has_output(qp), 0}, {wake_fd, POLLIN, 0}};
    if (wake_fd >= 0) { /* the descriptor may now be closed and reused, so it is only polled */
        qp->wake_fd = wake_fd;
        qp->polled = fds[0].events;
        pthread_mutex_unlock(&qp->lock);
    }
    const int count = poll(fds, 2, seconds > 0 ? (int)(seconds * 1000 + 0.999) : 0);
    if (wake_fd >= 0) {
        qp_lock(qp);
        qp->polled = 0;
    }
    if (fds[1].revents)
        eventfd_read(wake_fd, &(eventfd_t){0});
    return count < 0 || fds[1].revents || (!count && seconds > 0) ? -1 : fds[0].revents;
}

/* Serves the socket until some work reaches `goal`, or there is news. With no `wake_fd` it keeps
 * the lock, so it gives up after a brief silence, or when another thread wants the lock; and it
 * does not begin where threads have lately shared the connection. */
void qp_wait(struct qp *qp, enum stage goal, int wake_fd, double deadline)
{
    const bool keeps_lock = wake_fd < 0;
    double time = now();
    int ready = keeps_lock && qp->shared ? -1 : 0;
    qp->shared -= ready < 0;
    if (keeps_lock)
        qp->spin_until = time + (double)qp->n.busy_poll / 1e6;
    while (ready >= 0 && qp->lent && !qp->news && !qp->at[goal].head) {
        qp->used = qp->parked = true;
        thread_watch(qp);
        const bool spins = time < qp->spin_until;
        const double left = spins ? 0 : deadline - time, most = keeps_lock ? BRIEF : LONGEST;
        if (keeps_lock && !has_output(qp) && (spins || left > TICKS))
            ready = spins ? POLLOUT * receive(qp, MSG_DONTWAIT) : receive_briefly(qp);
        else
            ready = sleep_on(qp, wake_fd, left < most ? left : most);
        if (ready > 0)
            qp_progress(qp, ready != POLLOUT);
        time = now();
        if ((ready > 0 || spins) && deadline > time + SLICE)
            deadline = time + SLICE;
        if (ready > 0)
            qp->spin_until = time + (double)qp->n.busy_poll / 1e6;
        if (keeps_lock && qp->contenders && ready < 0)
            qp->shared = SHARED_WAITS;
        if (time >= deadline || (keeps_lock && qp->contenders))
            break;
    }
    thread_lease(qp);
}

/* The descriptor is Python's again. */
void qp_stop(struct qp *qp)
{
    if (qp->blocking)
        ioctl(qp->fd, FIONBIO, &(int){1});
    qp->blocking = qp->lent = qp->missed = qp->news = qp->reported = false;
    qp->reads = qp->held = qp->taken = 0;
    qp->sending = NULL;
}
