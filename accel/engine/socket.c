/* Moves a queue pair's octets through its socket. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include "engine.h"

/* A read takes four of the largest FPDUs, so that it seldom ends inside one. */
enum { READ_SIZE = 4 * 64776, LARGEST_FPDU = 66 * 1024 };
/* After a turn, others have theirs. A system call costs about as much as so many octets. */
enum { TURN = 2 << 20, CALL_COST = 8192 };

_Static_assert(LARGEST_FPDU < READ_SIZE && (int)READ_SIZE <= SCRATCH_SIZE, "a read always fits");

static pthread_key_t scratch_key;

__attribute__((constructor)) static void make_scratch_key(void)
{
    pthread_key_create(&scratch_key, free);
}

/* Each thread has one buffer for all input and output, so that an idle connection has none. */
static uint8_t *scratch(struct qp *qp)
{
    uint8_t *buffer = pthread_getspecific(scratch_key);
    if (!buffer) {
        buffer = malloc(SCRATCH_SIZE);
        pthread_setspecific(scratch_key, buffer);
    }
    if (!buffer && qp->stopped) /* Python has had its say, so only this is left to tell it */
        qp->failure = ENOMEM;
    else if (!buffer)
        qp_out_of_memory(qp);
    return buffer;
}

/* Keeps the last `size` octets of the pieces before `end`. */
static bool keep(struct iovec *kept, const struct iovec *end, size_t size)
{
    free(kept->iov_base);
    *kept = (struct iovec){size ? malloc(size) : NULL, 0};
    if (!kept->iov_base)
        return !size;
    kept->iov_len = size;
    for (size_t left = size; left > 0;) {
        end--;
        const size_t part = least(left, end->iov_len);
        left -= part;
        memcpy((uint8_t *)kept->iov_base + left, (uint8_t *)end->iov_base + end->iov_len - part,
               part);
    }
    return true;
}

static void keep_unsent(struct qp *qp, const struct iovec *end, size_t size)
{
    qp->taken = 0;
    if (!keep(&qp->unsent, end, size))
        qp->halt = (struct halt){.check = "MEMORY"}; /* part of an FPDU may have gone */
}

static void take_input(struct qp *qp, struct iovec input)
{
    const size_t done = execute(qp, input.iov_base, input.iov_len);
    if (!keep(&qp->unparsed, &input + 1, input.iov_len - done)) {
        qp->halt.check = NULL;
        qp_out_of_memory(qp);
    }
    update_pause(qp);
}

/* Reads once, and returns what `recv` did. */
static ssize_t read_once(struct qp *qp, int flags)
{
    uint8_t *buffer = scratch(qp);
    if (!buffer) {
        errno = EAGAIN;
        return -1;
    }
    const size_t kept = qp->stopped ? 0 : qp->unparsed.iov_len; /* an unfinished FPDU */
    const size_t room = is_over_budget(qp) ? qp->free_octets : READ_SIZE - kept;
    const ssize_t count = recv(qp->fd, buffer + kept, least(room, READ_SIZE - kept), flags);
    if (count <= 0)
        return count;
    qp->received.octets += (size_t)count;
    if (kept)
        memcpy(buffer, qp->unparsed.iov_base, kept);
    if (!qp->stopped)
        take_input(qp, (struct iovec){buffer, kept + (size_t)count});
    return count;
}

/* Returns whether anything came. */
bool qp_receive(struct qp *qp, int flags)
{
    if (qp->pace != GOING) {
        qp->backed_up = true;
        update_pause(qp);
        return false;
    }
    const ssize_t count = read_once(qp, flags);
    if (count == 0)
        end_of_stream(qp);
    else if (count < 0 && errno != EAGAIN && errno != EINTR)
        qp->failure = errno;
    return count > 0;
}

/* Lets paced input go on, beginning with what had been read. */
void qp_resume(struct qp *qp)
{
    const bool has_input = qp->pace != GOING && qp->unparsed.iov_len;
    qp->pace = GOING;
    qp->backed_up = false;
    if (has_input && !qp->stopped && !qp->halt.check) {
        const struct iovec input = qp->unparsed;
        qp->unparsed = (struct iovec){0};
        take_input(qp, input);
        free(input.iov_base);
    }
    update_pause(qp);
}

/* What came before the failure may be whole messages, or a Terminate that explains it. */
void qp_fail(struct qp *qp, int code)
{
    while (!qp->halt.check && !qp->stopped && qp->pace == GOING && read_once(qp, MSG_DONTWAIT) > 0)
        continue;
    if (code == EPIPE) /* the peer's FIN came before its reset */
        end_of_stream(qp);
    qp->failure = code;
}

/* Returns how much TCP took, or a negative error number. */
static ssize_t send_pieces(struct qp *qp, struct iovec *pieces, size_t count)
{
    const int flags = MSG_DONTWAIT | MSG_EOR | MSG_NOSIGNAL;
    const struct msghdr all = {.msg_iov = pieces, .msg_iovlen = count};
    const ssize_t sent = count == 1 ? send(qp->fd, pieces->iov_base, pieces->iov_len, flags)
                                    : sendmsg(qp->fd, &all, flags);
    if (sent < 0)
        return errno == EAGAIN ? 0 : -errno;
    qp->sent.octets += (size_t)sent;
    return sent;
}

static ssize_t send_rest(struct qp *qp)
{
    struct iovec rest = {(uint8_t *)qp->unsent.iov_base + qp->taken, qp->unsent.iov_len};
    const ssize_t sent = send_pieces(qp, &rest, 1);
    if (sent > 0) {
        qp->taken += (size_t)sent;
        qp->unsent.iov_len -= (size_t)sent;
    }
    if (!qp->unsent.iov_len)
        keep_unsent(qp, NULL, 0);
    return sent;
}

static ssize_t send_record(struct qp *qp)
{
    struct record record;
    record.count = record.size = 0;
    record.limit = SIZE_MAX;
    record.mixed = false;
    if (!(record.scratch = record.free = scratch(qp)))
        return 0;
    build_record(qp, &record);
    const bool is_halted = qp->halt.check && !qp->stopped;
    const ssize_t sent = is_halted ? 0 : send_pieces(qp, record.pieces, record.count);
    keep_unsent(qp, record.pieces + record.count, record.size - (sent > 0 ? (size_t)sent : 0));
    return sent;
}

/* The MSS grows with the peer's window, so it is read again: soon at first, and then seldom. */
static void follow_mss(struct qp *qp)
{
    int mss = 0;
    qp->mss_due = qp->sent.octets + least(qp->sent.octets + 32768, 1 << 20);
    getsockopt(qp->fd, IPPROTO_TCP, TCP_MAXSEG, &mss, &(socklen_t){sizeof mss});
    if (mss > 0 && (size_t)mss != qp->limits.emss)
        set_emss(qp, (size_t)mss);
}

void qp_transmit(struct qp *qp)
{
    for (size_t turn = 0; turn < TURN && has_output(qp); turn += CALL_COST) {
        const ssize_t sent = qp->unsent.iov_len ? send_rest(qp) : send_record(qp);
        if (sent < 0)
            qp_fail(qp, (int)-sent);
        if (sent <= 0 || qp->unsent.iov_len || (qp->halt.check && !qp->stopped))
            return;
        finish_all(qp, &qp->framed, 0); /* TCP has taken them (RFC 5041 section 5.4) */
        turn += (size_t)sent;
        if (qp->sent.octets > qp->mss_due)
            follow_mss(qp);
    }
}

void qp_progress(struct qp *qp, bool readable)
{
    if (qp->readable)
        readable = atomic_exchange(&qp->readable, false);
    if (readable && qp_is_reading(qp))
        qp_receive(qp, MSG_DONTWAIT);
    qp_transmit(qp);
}

/* `unsent` goes before all FPDUs, and `early` is what came behind the peer's MPA frame. */
void qp_start(struct qp *qp, struct iovec unsent, struct iovec early)
{
    qp->running = true;
    qp->mss_due = 32768;
    qp->received.octets = early.iov_len;
    keep_unsent(qp, &unsent + 1, unsent.iov_len);
    if (!qp->halt.check)
        take_input(qp, early);
}

/* The descriptor is Python's again. */
void qp_release(struct qp *qp)
{
    if (qp->blocking)
        ioctl(qp->fd, FIONBIO, &(int){1});
    qp->blocking = qp->running = false;
    thread_forget(qp);
}
