/* Moves a queue pair's octets through its socket, and waits for it. None of this needs the GIL. */
#include "qp.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>

enum { READ_SIZE = 256 * 1024, TURN = 2 << 20, SHARED_CALLS = 10000 };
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
static void make_key(void) { pthread_key_create(&scratch_key, free); }

/* Each thread has one buffer for all input and output, so that an idle connection has none. */
static uint8_t *scratch(struct qp *qp)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_key);
    uint8_t *buffer = pthread_getspecific(scratch_key);
    if (!buffer)
        pthread_setspecific(scratch_key, buffer = malloc(SCRATCH_SIZE));
    if (!buffer)
        miss(qp);
    return buffer;
}

static void fail(struct qp *qp, int64_t *field, int code)
{
    *field = code;
    miss(qp);
}

/* Keeps the last `size` octets of the pieces. */
static void keep(struct qp *qp, struct octets *kept, const struct iovec *end, size_t size)
{
    free(kept->memory);
    *kept = (struct octets){size ? malloc(size) : NULL, 0, 0};
    if (size && !kept->memory)
        fail(qp, &qp->n.read_error, ENOMEM);
    for (size_t left = kept->size = kept->memory ? size : 0, part; left; left -= part) {
        part = least(left, (--end)->iov_len);
        memcpy(kept->memory + left - part, (uint8_t *)end->iov_base + end->iov_len - part, part);
    }
}

/* Reads once. Returns whether anything came. */
static bool receive(struct qp *qp, int flags)
{
    uint8_t *buffer = scratch(qp);
    const size_t kept = qp->unread.size; /* an unfinished FPDU goes in front of what follows it */
    const ssize_t count = buffer ? recv(qp->fd, buffer + kept, READ_SIZE, flags) : 0;
    if (buffer && (!count || (count < 0 && errno != EAGAIN && errno != EINTR)))
        fail(qp, &qp->n.read_error, count ? errno : END_OF_STREAM);
    if (count <= 0)
        return false;
    if (kept)
        memcpy(buffer, qp->unread.memory, kept);
    qp->n.received.octets += count;
    const struct iovec all = {buffer, kept + (size_t)count};
    keep(qp, &qp->unread, &all + 1, all.iov_len - execute(qp, buffer, all.iov_len));
    return true;
}

/* The MSS grows with the peer's window, and Python must then choose the MULPDU anew. */
static void follow_mss(struct qp *qp)
{
    int mss;
    socklen_t size = sizeof mss;
    qp->mss_due = qp->n.sent.octets + (int64_t)least((size_t)qp->n.sent.octets + 32768, 1 << 20);
    if (!getsockopt(qp->fd, IPPROTO_TCP, TCP_MAXSEG, &mss, &size) && mss && mss != qp->n.emss)
        miss(qp);
}

static size_t send_pieces(struct qp *qp, struct iovec *pieces, size_t count)
{
    const int flags = MSG_DONTWAIT | MSG_EOR | MSG_NOSIGNAL;
    const ssize_t sent =
        count == 1 ? send(qp->fd, pieces->iov_base, pieces->iov_len, flags)
                   : sendmsg(qp->fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = count}, flags);
    if (sent < 0 && errno != EAGAIN)
        fail(qp, &qp->n.send_error, errno);
    qp->n.sent.octets += sent < 0 ? 0 : sent;
    return sent < 0 ? 0 : (size_t)sent;
}

static void transmit(struct qp *qp)
{
    struct octets *unsent = &qp->unsent;
    struct record record;
    for (size_t turn = 0; turn < TURN && !qp->missed && has_output(qp); turn += 8192) {
        if (unsent->size) {
            const size_t sent =
                send_pieces(qp, &(struct iovec){unsent->memory + unsent->start, unsent->size}, 1);
            unsent->start += sent;
            if (!(unsent->size -= sent))
                keep(qp, unsent, NULL, 0);
        } else if ((record.free = scratch(qp))) {
            record.count = record.size = record.mixed = 0;
            record.limit = SIZE_MAX;
            build_record(qp, &record);
            const size_t sent = record.size ? send_pieces(qp, record.pieces, record.count) : 0;
            keep(qp, unsent, record.pieces + record.count, record.size - sent);
            turn += sent;
        }
        if (unsent->size || qp->n.read_error)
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

void qp_progress(struct qp *qp, bool readable)
{
    if (!qp->lent || qp->missed)
        return;
    if (readable || qp->readable) {
        qp->readable = false;
        receive(qp, MSG_DONTWAIT);
    }
    transmit(qp);
}

/* A blocking read saves a system call on each message, but no other thread can end it. */
static bool receive_briefly(struct qp *qp)
{
    const struct timeval brief = {0, (long)(BRIEF * 1e6)};
    if (!qp->blocking && !setsockopt(qp->fd, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief))
        qp->blocking = !ioctl(qp->fd, FIONBIO, &(int){0});
    return receive(qp, 0);
}

/* Once another thread has been kept from the lock, callers do not sleep with it for a while. */
bool qp_may_wait(struct qp *qp, double deadline)
{
    if (qp->busy_poll)
        qp->spin_until = now() + qp->busy_poll;
    const bool alone = !qp->shared && !qp->waiters;
    qp->shared -= qp->shared > 0;
    return alone && deadline > 0;
}

/* Sleeps until the socket or `wake_fd` is ready. Returns the socket's events, or -1 to stop. */
static int sleep_on(struct qp *qp, int wake_fd, double seconds)
{
    struct pollfd fds[] = {{qp->fd, POLLIN | (has_output(qp) ? POLLOUT : 0), 0}, {wake_fd, POLLIN, 0}};
    if (wake_fd >= 0) /* the descriptor may now be closed and reused, so it is only polled */
        pthread_mutex_unlock(&qp->lock);
    const int count = poll(fds, 2, seconds > 0 ? (int)(seconds * 1000 + 0.999) : 0);
    if (fds[1].revents)
        eventfd_read(wake_fd, &(eventfd_t){0});
    if (wake_fd >= 0)
        qp_lock(qp);
    return count < 0 || fds[1].revents || (!count && seconds > 0) ? -1 : fds[0].revents;
}

/* Serves the socket until some work reaches `goal`. With no `wake_fd` it keeps the lock, and so
 * gives up after a brief silence, or as soon as another thread wants the lock. */
void qp_wait(struct qp *qp, enum stage goal, int wake_fd, double deadline)
{
    const bool keeps_lock = wake_fd < 0;
    qp->waiters++;
    for (int ready = 0, turns = 0; qp->lent && !qp->missed && !qp->at[goal].head; turns++) {
        const double time = now();
        if (turns == 1 && deadline > time + SLICE)
            deadline = time + SLICE;
        if (ready < 0 || (turns && time >= deadline) || (qp->news && goal != RETURNED) ||
            (keeps_lock && qp->contenders))
            break;
        qp->parked = qp->used = true;
        thread_watch(qp);
        const double left = deadline - time, most = keeps_lock ? BRIEF : LONGEST;
        const bool spins = time < qp->spin_until;
        if (keeps_lock && !has_output(qp) && (spins || left > TICKS)) {
            ready = (spins ? receive(qp, MSG_DONTWAIT) : receive_briefly(qp)) ? POLLOUT : spins - 1;
        } else {
            ready = sleep_on(qp, wake_fd, spins ? 0 : left < most ? left : most);
        }
        if (ready > 0)
            qp_progress(qp, ready != POLLOUT);
        if (ready > 0 && qp->busy_poll)
            qp->spin_until = now() + qp->busy_poll;
    }
    qp->waiters--;
    if (keeps_lock && qp->contenders)
        qp->shared = SHARED_CALLS;
    if (qp->parked)
        thread_lease(qp);
}

/* The descriptor is Python's again. */
void qp_stop(struct qp *qp)
{
    if (qp->blocking)
        qp->blocking = ioctl(qp->fd, FIONBIO, &(int){1});
    qp->lent = false;
    thread_watch(qp);
}
