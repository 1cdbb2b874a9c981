/* Matches incoming FPDUs against what Python has allowed. rdmap/_receiver.py is the rulebook. */
#include <errno.h>
#include <stdatomic.h>

#include "qp.h"

/* Sound FPDUs of one message, where they lie, and what their header says. */
struct input {
    struct run run;
    const uint8_t *data;
    int phase;
    uint32_t opcode, stag;
    uint64_t offset;
    bool last;
};

static uint64_t get(const uint8_t *at, size_t size)
{
    uint64_t value = 0;
    while (size--)
        value = value << 8 | *at++;
    return value;
}

/* Moves what has arrived into memory of our own. */
static bool own(struct work *work, size_t capacity)
{
    uint8_t *memory = realloc(work->memory, capacity + 1);
    if (!memory)
        return false;
    if (!work->memory && work->done)
        memcpy(memory, work->data, work->done);
    work->data = work->memory = memory;
    work->capacity = capacity;
    return true;
}

/* A sink fills from its start with no gaps, and takes memory only as octets arrive. */
static bool fits(struct work *work, const struct input *in)
{
    const size_t end = work->done + in->run.payload_size;
    return in->offset == work->done && end <= work->length &&
           (end <= work->capacity || own(work, least(in->last ? end : 2 * end, work->length)));
}

static void fill(const struct input *in, uint8_t *sink, size_t at)
{
    if (in->run.payload_size)
        place(in->data, in->run.wire_size, in->phase, 0, sink + at, in->run.payload_size);
}

static bool take_write(struct qp *qp, const struct input *in)
{
    const size_t size = in->run.payload_size, tail = least(size, 8), most = size - tail;
    uint8_t *sink = region_hold(qp, in->stag, REMOTE_WRITE, in->offset, size);
    if (sink) { /* programs watch a Write's last octets, though RFC 5040 promises no order */
        place(in->data, in->run.wire_size, in->phase, 0, sink, most);
        atomic_thread_fence(memory_order_release);
        place(in->data, in->run.wire_size, in->phase, most, sink + most, tail);
    }
    table_unlock();
    const bool allowed = sink || !size; /* RFC 5041 section 5.2 */
    qp->n.writing = allowed ? !in->last : qp->n.writing;
    return allowed;
}

static bool take_response(struct qp *qp, const struct input *in)
{
    struct work *read = qp->at[BEGUN].head;
    while (read && (read->opcode != READ_REQUEST || read->flags & FINISHED))
        read = read->next;
    if (in->opcode != READ_RESPONSE || !read || read == qp->sending || in->stag != read->sink_stag ||
        (in->last && read->done + in->run.payload_size != read->length) || !fits(read, in))
        return false;
    fill(in, read->data, read->done);
    read->done += in->run.payload_size;
    if (in->last) {
        read->flags |= FINISHED;
        qp->reads--;
        retire(qp, false);
    }
    return true;
}

static bool take_request(struct qp *qp, const struct input *in)
{
    uint8_t body[REQUEST_SIZE];
    if (in->run.count != 1 || !in->last || in->run.payload_size != sizeof body || in->stag ||
        in->offset || qp->at[OWED].count >= (size_t)qp->n.ird)
        return false;
    fill(in, body, 0);
    const struct work asked = {.opcode = READ_RESPONSE, .sink_stag = (uint32_t)get(body, 4),
                               .sink_offset = get(body + 4, 8), .length = get(body + 12, 4),
                               .stag = (uint32_t)get(body + 16, 4), .offset = get(body + 20, 8)};
    const bool allowed = region_hold(qp, asked.stag, REMOTE_READ, asked.offset, asked.length) ||
                         !asked.length; /* RFC 5040 section 5.2.1 */
    table_unlock();
    struct work *response = allowed ? malloc(sizeof asked) : NULL;
    if (response)
        push(&qp->at[OWED], memcpy(response, &asked, sizeof asked));
    return response;
}

/* Only the oldest unread Send may use the buffer of the caller that is waiting for it. */
void begin_loan(struct qp *qp)
{
    struct work *work = qp->at[ARRIVING].head;
    if (!work || !qp->loan.iov_len || qp->at[UNREAD].head || work->done > qp->loan.iov_len ||
        work->data == qp->loan.iov_base)
        return;
    if (work->done)
        memcpy(qp->loan.iov_base, work->data, work->done);
    free(work->memory);
    work->memory = NULL;
    work->data = qp->loan.iov_base;
    work->capacity = qp->loan.iov_len;
}

/* Moves a Send out of the loan, which is then not touched again. */
void end_loan(struct qp *qp)
{
    struct work *work = qp->at[qp->at[UNREAD].head ? UNREAD : ARRIVING].head;
    if (work && qp->loan.iov_len && work->data == qp->loan.iov_base && !own(work, work->done)) {
        work->capacity = work->done = 0; /* it is lost, and so the connection must be */
        while (qp->at[UNREAD].head)
            push(&qp->at[ARRIVING], pop(&qp->at[UNREAD]));
        fail(qp, &qp->n.send_error, ENOMEM);
    }
    qp->loan = (struct iovec){0};
}

static struct work *arriving(struct qp *qp)
{
    struct work *work = qp->at[ARRIVING].head;
    if (work)
        return work;
    if (qp->posted) {
        table_lock();
        work = qp->posted->head && !(qp->posted->head->flags & OPAQUE) ? pop(qp->posted) : NULL;
        table_unlock();
    } else if (qp->n.max_unread && (work = malloc(sizeof *work))) {
        *work = (struct work){.flags = COLLECTS, .length = (size_t)qp->n.max_message};
    }
    if (work)
        push(&qp->at[ARRIVING], work);
    begin_loan(qp);
    return work;
}

static bool take_send(struct qp *qp, const struct input *in)
{
    const bool invalidates = in->last && (in->opcode == SEND_INV || in->opcode == SEND_SE_INV);
    struct work *work = in->opcode >= SEND && in->opcode < OPCODES ? arriving(qp) : NULL;
    if (!work || !fits(work, in) || (invalidates && !region_invalidate(qp, in->stag)))
        return false;
    fill(in, work->data, work->done);
    work->done += in->run.payload_size;
    work->flags |= UNDER_WAY;
    if (in->last) {
        work->opcode = in->opcode;
        work->stag = in->stag;
        push(&qp->at[qp->posted ? DONE : UNREAD], pop(&qp->at[ARRIVING]));
        qp->held += qp->posted ? 0 : (int64_t)work->done + MESSAGE_OVERHEAD;
        qp->news |= qp->posted || qp->n.wanted;
    }
    return true;
}

static bool match(struct qp *qp, struct input *in)
{
    const uint8_t *header = in->run.header;
    const bool tagged = header[0] & T_FLAG, asks = (in->opcode = header[1] & 0xF) == READ_REQUEST;
    in->last = header[0] & L_FLAG;
    in->stag = (uint32_t)get(header + 2, 4);
    in->offset = tagged ? get(header + 6, 8) : get(header + 14, 4);
    if (in->run.header_size != (tagged ? TAGGED_HEADER : UNTAGGED_HEADER) ||
        (header[0] & ~(T_FLAG | L_FLAG)) != DDP_VERSION || (header[1] & 0xF0) != RDMAP_VERSION)
        return false;
    if (tagged)
        return in->opcode == WRITE ? take_write(qp, in) : take_response(qp, in);
    if (get(header + 6, 4) != asks || get(header + 10, 4) != (uint64_t)qp->n.msn_in[asks] ||
        !(asks ? take_request(qp, in) : take_send(qp, in)))
        return false;
    qp->n.msn_in[asks] = (uint32_t)(qp->n.msn_in[asks] + in->last);
    return true;
}

/* Executes whole FPDUs until one is a miss, and returns how many octets they take up. */
size_t execute(struct qp *qp, const uint8_t *data, size_t size)
{
    size_t done = 0;
    while (done < size) {
        struct input in = {.data = data + done, .phase = (int)qp->n.phase_in};
        const enum fault fault = run_begin(&in.run, in.data, size - done, in.phase, qp->crc);
        if (fault == INCOMPLETE)
            break;
        run_extend(&in.run, in.data, size - done, in.phase, qp->crc);
        if (fault != SOUND || !match(qp, &in)) {
            miss(qp);
            break;
        }
        qp->n.received.fpdus += (int64_t)in.run.count;
        qp->n.received.messages[in.opcode] += in.last;
        qp->n.phase_in = phase_after(in.phase, in.run.wire_size);
        done += in.run.wire_size;
    }
    const struct work *first = qp->at[UNREAD].head; /* in the loan, it takes no memory of ours */
    const int64_t lent = first && !first->memory ? (int64_t)first->done : 0;
    if (qp->n.max_unread && qp->held - lent + qp->n.held >= qp->n.max_unread)
        miss(qp); /* it is for Python to stop reading */
    return done;
}
