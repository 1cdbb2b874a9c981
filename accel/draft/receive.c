/* Matches incoming FPDUs against what Python has allowed. rdmap/_receiver.py is the rulebook. */
#include "qp.h"

#include <errno.h>

enum { MESSAGE_OVERHEAD = 512 }; /* as in the inbox */

static uint64_t get(const uint8_t *at, size_t size)
{
    uint64_t value = 0;
    while (size--)
        value = value << 8 | *at++;
    return value;
}

/* Sound FPDUs of one message, and where they lie. */
struct input {
    struct run run;
    const uint8_t *data;
    int phase;
    unsigned opcode;
    bool last;
};

static void copy_out(const struct input *in, uint8_t *out)
{
    place(in->data, in->run.wire_size, in->phase, 0, out, in->run.payload_size);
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
static bool fits(struct work *work, const struct input *in, uint64_t offset)
{
    const size_t end = work->done + in->run.payload_size;
    return offset == work->done && end <= work->length &&
           (end <= work->capacity || own(work, least(in->last ? end : 2 * end, work->length)));
}

static void fill(struct work *work, const struct input *in)
{
    if (in->run.payload_size)
        copy_out(in, work->data + work->done);
    work->done += in->run.payload_size;
}

static bool take_write(struct qp *qp, const struct input *in, uint32_t stag, uint64_t offset)
{
    const size_t size = in->run.payload_size;
    if (size) { /* an empty segment's STag is not to be checked (RFC 5041 section 5.2) */
        struct region *region = region_hold(qp->owner, stag, REMOTE_WRITE, offset, size);
        if (!region)
            return false;
        copy_out(in, region->base + (offset - region->offset));
        region_release(region);
    }
    qp->n.writing = !in->last;
    return true;
}

static bool take_response(struct qp *qp, const struct input *in, uint32_t stag, uint64_t offset)
{
    struct work *read = qp->at[BEGUN].head;
    while (read && (read->opcode != READ_REQUEST || read->flags & FINISHED))
        read = read->next;
    if (!read || read == qp->sending || stag != read->sink_stag ||
        (in->last && read->done + in->run.payload_size != read->length) || !fits(read, in, offset))
        return false;
    fill(read, in);
    read->flags |= in->last ? FINISHED : 0;
    qp->reads -= in->last;
    return true;
}

static bool take_request(struct qp *qp, const struct input *in)
{
    uint8_t body[REQUEST_SIZE];
    if (in->run.count != 1 || !in->last || in->run.payload_size != sizeof body ||
        qp->owed >= qp->n.ird)
        return false;
    copy_out(in, body);
    const struct work response = {
        .opcode = READ_RESPONSE,          .sink_stag = (uint32_t)get(body, 4),
        .sink_offset = get(body + 4, 8),  .length = get(body + 12, 4),
        .stag = (uint32_t)get(body + 16, 4), .offset = get(body + 20, 8),
    };
    if (response.length) { /* an empty Read's source is not checked (RFC 5040 section 5.2.1) */
        struct region *region =
            region_hold(qp->owner, response.stag, REMOTE_READ, response.offset, response.length);
        if (!region)
            return false;
        region_release(region);
    }
    struct work *owed = malloc(sizeof *owed);
    if (owed) {
        *owed = response;
        push(&qp->at[OWED], owed);
        qp->owed++;
    }
    return owed;
}

/* Only the oldest unread Send may use a caller's buffer. */
void lend_buffer(struct qp *qp, struct work *loan)
{
    struct work *work = qp->at[ARRIVING].head;
    qp->loan = loan;
    if (!loan || !work || qp->borrower || qp->held || qp->held_by_python ||
        work->done > loan->capacity)
        return;
    if (work->done)
        memcpy(loan->data, work->data, work->done);
    free(work->memory);
    work->memory = NULL;
    work->data = loan->data;
    work->capacity = loan->capacity;
    qp->borrower = work;
}

void end_borrowing(struct qp *qp)
{
    struct work *work = qp->borrower;
    qp->borrower = NULL;
    if (work && !work->memory && !own(work, work->done)) {
        work->flags &= ~(unsigned)COLLECTS; /* it is lost, and so the connection must be */
        qp->n.read_error = ENOMEM;
        miss(qp);
    }
}

struct work *take_unread(struct qp *qp, bool in_own_loan)
{
    if (!in_own_loan && qp->borrower == qp->at[UNREAD].head)
        end_borrowing(qp);
    if (qp->n.read_error == ENOMEM)
        return NULL;
    struct work *work = pop(&qp->at[UNREAD]);
    qp->borrower = NULL;
    qp->held -= (int64_t)work->done + MESSAGE_OVERHEAD;
    return work;
}

static struct work *arriving(struct qp *qp)
{
    struct work *work = qp->at[ARRIVING].head;
    if (work)
        return work;
    if (qp->posted) {
        table_lock();
        work = pop(qp->posted);
        table_unlock();
    } else if (qp->n.max_unread && (work = malloc(sizeof *work))) {
        *work = (struct work){.flags = COLLECTS, .length = (size_t)qp->n.max_message};
    }
    if (work)
        push(&qp->at[ARRIVING], work);
    lend_buffer(qp, qp->loan);
    return work;
}

static bool take_send(struct qp *qp, const struct input *in, uint32_t stag, uint64_t offset)
{
    const bool invalidates = in->last && (in->opcode == SEND_INV || in->opcode == SEND_SE_INV);
    struct work *work = arriving(qp);
    if (!work || !fits(work, in, offset) || (invalidates && !region_invalidate(qp->owner, stag)))
        return false;
    fill(work, in);
    work->flags |= UNDER_WAY;
    if (in->last) {
        work->opcode = in->opcode;
        work->stag = stag;
        push(&qp->at[qp->posted ? DONE : UNREAD], pop(&qp->at[ARRIVING]));
        qp->held += qp->posted ? 0 : (int64_t)work->done + MESSAGE_OVERHEAD;
        qp->news |= qp->posted || qp->notify;
    }
    return true;
}

static bool match(struct qp *qp, const struct input *in)
{
    const uint8_t *header = in->run.header;
    const uint32_t stag = (uint32_t)get(header + 2, 4);
    if ((header[0] & ~(T_FLAG | L_FLAG)) != DDP_VERSION || header[1] >> 4 != RDMAP_VERSION >> 4)
        return false;
    if (header[0] & T_FLAG) {
        const uint64_t offset = get(header + 6, 8);
        return in->run.header_size == TAGGED_HEADER &&
               (in->opcode == WRITE ? take_write(qp, in, stag, offset)
                                    : in->opcode == READ_RESPONSE && take_response(qp, in, stag, offset));
    }
    const bool is_request = in->opcode == READ_REQUEST;
    const uint64_t offset = get(header + 14, 4);
    int64_t *msn = &qp->n.msn_in[is_request];
    if (in->run.header_size != UNTAGGED_HEADER || get(header + 6, 4) != is_request ||
        get(header + 10, 4) != (uint64_t)*msn)
        return false;
    if (is_request ? stag || offset || !take_request(qp, in)
                   : in->opcode < SEND || in->opcode >= OPCODES || !take_send(qp, in, stag, offset))
        return false;
    *msn = (uint32_t)(*msn + in->last);
    return true;
}

size_t execute(struct qp *qp, const uint8_t *data, size_t size)
{
    size_t done = 0;
    while (done < size) {
        struct input in = {.data = data + done, .phase = (int)qp->n.phase_in};
        const enum fault fault = run_begin(&in.run, in.data, size - done, in.phase, qp->crc);
        if (fault == INCOMPLETE)
            break;
        run_extend(&in.run, in.data, size - done, in.phase, qp->crc);
        in.opcode = in.run.header[1] & 0xF;
        in.last = in.run.header[0] & L_FLAG;
        if (fault != SOUND || !match(qp, &in)) {
            miss(qp);
            break;
        }
        qp->n.received.fpdus += (int64_t)in.run.count;
        qp->n.received.messages[in.opcode] += in.last;
        qp->n.phase_in = phase_after(in.phase, in.run.wire_size);
        done += in.run.wire_size;
    }
    if (qp->n.max_unread && qp->held + qp->held_by_python >= qp->n.max_unread)
        miss(qp); /* it is for Python to stop reading */
    retire(qp, false);
    return done;
}
