/* Incoming FPDUs: each run is judged once, then placed. It follows rdmap/_receiver.py.
 *
 * Every check comes before any change. So a run that fails can be replayed one segment at a
 * time, to find the very segment that the Terminate must quote.
 */
#include "engine.h"

size_t copy_payload(const struct input *in, size_t skip, void *out, size_t room)
{
    return place(in->data, in->run.wire_size, in->phase, skip, out, room);
}

/* The sink has room for the payload, or else drops it. */
void fill(const struct input *in, struct cursor *sink)
{
    for (size_t done = 0; sink->piece && done < in->size;) {
        const struct iovec next = cursor_peek(sink);
        const size_t part = least(next.iov_len, in->size - done);
        copy_payload(in, done, next.iov_base, part);
        cursor_skip(sink, part);
        done += part;
    }
}

/* A Write belongs to the registration in which it began, and not to its STag. */
static bool place_write(struct qp *qp, const struct input *in)
{
    if (!qp->writing || qp->writing->stag != in->stag) {
        region_drop(qp->writing);
        qp->writing = region_find(qp, in->stag);
    }
    struct region *region = qp->writing;
    if (!region)
        return qp_halt(qp, "ACCESS", 0, 0);
    if (!region_enter(region))
        return qp_halt(qp, "WITHDRAWN", 0, 0);
    const bool allowed = region_allows(qp, region, REMOTE_WRITE, in->offset, in->size);
    const bool placed = allowed && region_place(region, in->offset - region->offset, in);
    region_leave(region);
    return placed || qp_halt(qp, allowed ? "WITHDRAWN" : "ACCESS", 0, 0);
}

static bool take_write(struct qp *qp, const struct input *in)
{
    /* An empty segment's STag is not to be checked (RFC 5041 section 5.2). */
    if (in->size && !place_write(qp, in))
        return false;
    qp->inside_write = !in->last;
    if (in->last) {
        region_drop(qp->writing);
        qp->writing = NULL;
    }
    return true;
}

static bool take_read_response(struct qp *qp, const struct input *in)
{
    struct work *read = qp->outstanding.head;
    if (!read || read->opcode != READ_REQUEST)
        return qp_halt(qp, in->size ? "READ_ASKED" : "EMPTY_READ_ASKED", 0, 0);
    if (in->size && in->stag != read->sink_stag)
        return qp_halt(qp, "READ_STAG", in->stag, read->sink_stag);
    if (in->size && in->offset != read->done) {
        const bool wraps = in->offset + in->size < in->offset;
        return qp_halt(qp, wraps ? "READ_WRAP" : "READ_OFFSET", in->offset, read->done);
    }
    const uint64_t total = read->done + in->size;
    if (read->length) { /* or else the tolerance `swollen-empty-read` drops whatever comes */
        if (total > read->length || (in->last && total < read->length))
            return qp_halt(qp, "READ_LENGTH", total, read->length);
        fill(in, &read->buffers);
    }
    read->done = total;
    if (in->last)
        finish(qp, list_pop(&qp->outstanding), 0);
    return true;
}

static bool take_atomic_response(struct qp *qp, const uint8_t *body)
{
    struct work *atomic = qp->outstanding.head;
    if (!atomic || atomic->opcode != ATOMIC_REQUEST)
        return qp_halt(qp, "ATOMIC_ASKED", 0, 0);
    if (get_number(body, 4) != atomic->msn)
        return qp_halt(qp, "ATOMIC_ORDER", get_number(body, 4), 0);
    memcpy(atomic->body, body + 4, 8);
    finish(qp, list_pop(&qp->outstanding), 0);
    return true;
}

static size_t fixed_size(enum opcode opcode)
{
    if (opcode == READ_REQUEST)
        return READ_REQUEST_SIZE;
    return opcode == ATOMIC_REQUEST ? ATOMIC_REQUEST_SIZE : ATOMIC_RESPONSE_SIZE;
}

/* A message that is all RDMAP header. */
static bool take_fixed_size(struct qp *qp, const struct input *in, struct reassembly *partial)
{
    const size_t size = fixed_size(in->opcode), total = partial->size + in->size;
    const size_t capacity = partial->capacity ? partial->capacity : size;
    if (in->offset != partial->size)
        return qp_halt(qp, "MO", in->offset, partial->size);
    if (total > capacity)
        return qp_halt(qp, "FIT", 0, capacity);
    if (in->last && total != size)
        return qp_halt(qp, "SIZE", total, size);
    copy_payload(in, 0, partial->body + partial->size, in->size);
    partial->size = in->last ? 0 : total;
    partial->capacity = in->last ? 0 : capacity;
    if (!in->last)
        return true;
    if (in->opcode == ATOMIC_RESPONSE)
        return take_atomic_response(qp, partial->body);
    if (owe(qp, in, partial->body))
        return true;
    memcpy(qp->halt.body, partial->body, size);
    qp->halt.body_size = size;
    return false;
}

/* Stops with the start of the payload, which Python needs for its words. */
static bool halt_with_payload(struct qp *qp, const struct input *in, const char *check, int due)
{
    qp_halt(qp, check, 0, (uint64_t)due);
    qp->halt.body_size = copy_payload(in, 0, qp->halt.body, LARGEST_BODY);
    return false;
}

/* No other FPDU may come before the RTR that was agreed (RFC 6581 section 5). */
static bool check_rtr(struct qp *qp, const struct input *in)
{
    bool is_empty = !in->size;
    if (in->opcode == READ_REQUEST && in->size == READ_REQUEST_SIZE) {
        uint8_t body[READ_REQUEST_SIZE];
        copy_payload(in, 0, body, sizeof body);
        is_empty = !get_number(body + 12, 4);
    }
    return ((int)in->opcode == qp->rtr && is_empty && in->last) ||
           halt_with_payload(qp, in, "RTR", qp->rtr);
}

static bool take_terminate(struct qp *qp, const struct input *in)
{
    qp->received.fpdus++;
    qp->received.messages[TERMINATE]++;
    return in->offset ? qp_halt(qp, "TERMINATE", 0, 0) : halt_with_payload(qp, in, "TERMINATE", 0);
}

static bool take_untagged(struct qp *qp, const struct input *in, int queue)
{
    const uint32_t msn = (uint32_t)get_number(in->run.header + 10, 4);
    if (msn != qp->msn_in[queue])
        return qp_halt(qp, "MSN", msn, qp->msn_in[queue]);
    bool taken;
    if (queue != SEND_QUEUE)
        taken = take_fixed_size(qp, in, &qp->partial[queue]);
    else if (qp->rtr < 0)
        taken = take_send(qp, in);
    else /* an RTR takes MSN 1, but no receive */
        taken = !in->offset || qp_halt(qp, "MO", in->offset, 0);
    if (taken && in->last)
        qp->msn_in[queue]++;
    return taken;
}

/* Reads the header. Returns false if it is cut short, or is of no operation that we know. */
static bool parse(struct input *in)
{
    const uint8_t *header = in->run.header;
    const bool tagged = header[0] & T_FLAG;
    in->opcode = header[1] & 0xF;
    in->last = header[0] & L_FLAG;
    in->stag = (uint32_t)get_number(header + 2, 4);
    in->offset = tagged ? get_number(header + 6, 8) : get_number(header + 14, 4);
    in->size = in->run.payload_size;
    const int64_t queue = tagged ? TAGGED : (int64_t)get_number(header + 6, 4);
    return in->run.header_size == (tagged ? TAGGED_HEADER : UNTAGGED_HEADER) &&
           (header[0] & 3) == DDP_VERSION && (header[1] & 0xC0) == RDMAP_VERSION &&
           in->opcode < OPCODES && operations[in->opcode].queue == queue;
}

static bool dispatch(struct qp *qp, struct input *in)
{
    if (!parse(in))
        return qp_halt(qp, "HEADER", 0, 0);
    if (in->opcode == TERMINATE) /* never answered by another, so its MSN is not checked */
        return take_terminate(qp, in);
    if (qp->rtr >= 0 && !check_rtr(qp, in))
        return false;
    if (in->opcode == WRITE)
        return take_write(qp, in);
    if (in->opcode == READ_RESPONSE)
        return take_read_response(qp, in);
    return take_untagged(qp, in, operations[in->opcode].queue);
}

/* Only data may be judged a run at a time, since where a run ends is TCP's doing. */
static bool is_bulk(const struct qp *qp, const uint8_t *header)
{
    return qp->rtr < 0 && (header[0] & T_FLAG || get_number(header + 6, 4) == SEND_QUEUE);
}

static void accept_run(struct qp *qp, const struct input *in)
{
    qp->received.fpdus += in->run.count;
    qp->received.messages[in->opcode] += in->last;
    qp->phase_in = phase_after(in->phase, in->run.wire_size);
    qp->heard = true;
    qp->holding = false;
    qp->rtr = qp->first_flight = -1;
}

/* For a Terminate to quote. */
static void note_segment(struct qp *qp, const struct input *in)
{
    memcpy(qp->halt.header, in->run.header, UNTAGGED_HEADER);
    qp->halt.header_size = in->run.header_size;
    qp->halt.length = in->size;
}

/* Executes whole FPDUs until one is refused or must wait. Returns the octets that they took up. */
size_t execute(struct qp *qp, const uint8_t *data, size_t size)
{
    size_t done = 0, singly_until = 0;
    while (done < size && qp->pace == GOING) {
        struct input in = {.data = data + done, .phase = qp->phase_in};
        const enum fault fault = run_begin(&in.run, in.data, size - done, in.phase, qp->crc);
        if (fault == INCOMPLETE)
            break;
        if (fault != SOUND) {
            qp_halt(qp, fault == BAD_CRC ? "CRC" : "MARKER", 0, 0);
            qp->halt.length = in.run.wire_size;
            break;
        }
        if (done >= singly_until && is_bulk(qp, in.run.header))
            run_extend(&in.run, in.data, size - done, in.phase, qp->crc);
        if (dispatch(qp, &in)) {
            accept_run(qp, &in);
            done += in.run.wire_size;
        } else if (in.run.count > 1) {
            qp->halt.check = NULL;
            qp->pace = GOING;
            singly_until = done + in.run.wire_size;
        } else {
            note_segment(qp, &in);
            break;
        }
    }
    return done;
}

static bool is_inside_message(const struct qp *qp)
{
    const struct work *read = qp->outstanding.head;
    bool inside = qp->unparsed.iov_len || qp->inside_write || qp->inside_send ||
                  (read && read->opcode == READ_REQUEST && read->done);
    for (int queue = 0; queue < QUEUES; queue++)
        inside = inside || qp->partial[queue].capacity;
    return inside;
}

void end_of_stream(struct qp *qp)
{
    if (!qp->eof && !qp->stopped)
        qp_halt(qp, "END", is_inside_message(qp), 0);
    qp->eof = true;
}
