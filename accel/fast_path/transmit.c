/* Turns work and responses into records. rdmap/_sender.py and mpa/_framer.py are the rulebook. */
#include "qp.h"

/* Larger records leave the cache. Below the second size, a copy is quicker than another piece. */
enum { LARGEST_RECORD = 260 * 1024, LEAST_UNCOPIED = 8 * 1024 };

static uint8_t *put(uint8_t *at, size_t size, uint64_t value)
{
    for (size_t index = size; index--; value >>= 8)
        at[index] = (uint8_t)value;
    return at + size;
}

/* The next work, if ORD and its fence let it start (RFC 5040 section 5.5). */
static struct work *startable(const struct qp *qp)
{
    struct work *work = qp->at[WAITING].head;
    const bool at_ord = work && work->opcode == READ_REQUEST && qp->reads >= qp->n.ord;
    return work && qp->reads && (at_ord || work->flags & FENCED) ? NULL : work;
}

bool has_output(const struct qp *qp)
{
    return qp->unsent.iov_len || qp->sending || qp->at[OWED].head || startable(qp);
}

/* Our work and the responses that we owe take turns. */
static struct work *begin(struct qp *qp)
{
    struct work *work = startable(qp), *owed = qp->at[OWED].head;
    if ((qp->n.responded = !work || (owed && !qp->n.responded)))
        return owed;
    push(&qp->at[BEGUN], pop(&qp->at[WAITING]));
    const bool asks = work->opcode == READ_REQUEST;
    qp->n.msn_out[asks] = (uint32_t)(qp->n.msn_out[asks] + (work->opcode != WRITE));
    qp->reads += asks;
    return work;
}

/* Returns the header's size. */
static size_t make_header(const struct qp *qp, const struct work *work, uint8_t *header)
{
    const bool answers = work->opcode == READ_RESPONSE, asks = work->opcode == READ_REQUEST;
    const bool tagged = answers || work->opcode == WRITE;
    header[0] = (tagged ? T_FLAG : 0) | DDP_VERSION;
    header[1] = (uint8_t)(RDMAP_VERSION | work->opcode);
    uint8_t *at = put(header + 2, 4, answers ? work->sink_stag : asks ? 0 : work->stag);
    if (tagged)
        put(at, 8, (answers ? work->sink_offset : work->offset) + work->done);
    else
        put(put(put(at, 4, asks), 4, (uint64_t)qp->n.msn_out[asks] - 1), 4, work->done);
    return tagged ? TAGGED_HEADER : UNTAGGED_HEADER;
}

static void add_piece(struct record *record, const uint8_t *data, size_t size)
{
    struct iovec *last = &record->pieces[record->count - (record->count > 0)];
    if (record->count && (uint8_t *)last->iov_base + last->iov_len == data)
        last->iov_len += size;
    else
        record->pieces[record->count++] = (struct iovec){(void *)data, size};
    record->size += size;
    record->free += data == record->free ? size : 0;
}

/* How many such FPDUs may be added, so that TCP cannot cut one where a peer cannot bear it. */
static size_t room_for(const struct numbers *n, struct record *record, const struct message *fpdu,
                       bool uncut)
{
    const int64_t its_limit = uncut ? n->max_uncut : fpdu->size % 4 ? n->max_padded : n->max_record;
    record->limit = least(record->limit, (size_t)its_limit);
    record->mixed |= fpdu->size < fpdu->room;
    const bool spans = !record->mixed && (size_t)n->span > record->limit;
    const size_t limit = least(spans ? (size_t)n->span : record->limit, LARGEST_RECORD);
    const size_t count = (limit - least(limit, record->size)) / framed_size(fpdu, NO_MARKERS);
    return count ? count : !record->size;
}

/* Adds as many segments as the record takes. Returns whether the last was among them. */
static bool add_message(struct qp *qp, struct record *record, struct work *work, const uint8_t *data)
{
    uint8_t header[UNTAGGED_HEADER], body[REQUEST_SIZE];
    const bool asks = work->opcode == READ_REQUEST;
    if (asks) { /* RFC 5040 section 4.4 */
        uint8_t *at = put(put(body, 4, work->sink_stag), 8, 0);
        put(put(put(at, 4, work->length), 4, work->stag), 8, work->offset);
    }
    for (bool last = false; !last;) {
        const int phase = (int)qp->n.phase_out;
        const size_t left = asks ? sizeof body : work->length - work->done;
        struct message next = {header, make_header(qp, work, header), body, 0, 0};
        next.payload = asks || !left ? body : data + work->done;
        next.size = least(left, next.room = (size_t)qp->n.mulpdu - next.header_size);
        /* A region may change in flight, so a response is copied as it is summed. */
        const bool copied = work->opcode == READ_RESPONSE || phase != NO_MARKERS ||
                            next.size < LEAST_UNCOPIED;
        const size_t alike = copied && left > next.room ? left / next.room : 1;
        const size_t count = least(alike, room_for(&qp->n, record, &next, asks));
        if (!count)
            return false;
        next.size *= count;
        last = next.size == left;
        header[0] |= last ? L_FLAG : 0;
        const size_t size = framed_size(&next, phase), head = LENGTH_SIZE + next.header_size;
        if (copied) {
            frame(&next, phase, qp->crc, record->free);
        } else {
            frame_ends(&next, qp->crc, record->free);
            add_piece(record, record->free, head);
            add_piece(record, next.payload, next.size);
        }
        add_piece(record, record->free, copied ? size : size - head - next.size);
        qp->n.phase_out = phase_after(phase, size);
        qp->n.sent.fpdus += (int64_t)count;
        work->done += asks ? 0 : next.size;
    }
    return true;
}

static bool add_response(struct qp *qp, struct record *record, struct work *work)
{
    const uint8_t *source = region_hold(qp, work->stag, REMOTE_READ, work->offset, work->length);
    if (!source && work->length)
        miss(qp);
    const bool whole = !qp->missed && add_message(qp, record, work, source);
    table_unlock();
    return whole;
}

void build_record(struct qp *qp, struct record *record)
{
    for (struct work *work; (work = qp->sending) || (work = qp->sending = begin(qp));) {
        const bool answers = work->opcode == READ_RESPONSE;
        work->flags |= UNDER_WAY;
        if (!(answers ? add_response(qp, record, work) : add_message(qp, record, work, work->data)))
            return;
        work->flags &= ~(unsigned)UNDER_WAY;
        qp->sending = NULL;
        qp->n.sent.messages[work->opcode]++;
        if (answers)
            free(pop(&qp->at[OWED]));
    }
}

/* Passes finished work on. A Send or Write is finished once TCP has taken all that was framed,
 * which `flushed` says (RFC 5041 section 5.4). */
void retire(struct qp *qp, bool flushed)
{
    struct list begun = qp->at[BEGUN];
    bool behind = false; /* ordered work before this one has yet to finish */
    qp->at[BEGUN] = (struct list){0};
    for (struct work *work; (work = pop(&begun));) {
        if (flushed && work->opcode != READ_REQUEST && !(work->flags & (UNDER_WAY | FINISHED))) {
            work->flags |= FINISHED;
            qp->n.work_end = qp->n.sent.octets;
        }
        const bool stays = !(work->flags & FINISHED) || (behind && work->flags & ORDERED);
        const enum stage stage = stays ? BEGUN : work == qp->direct ? RETURNED : DONE;
        behind |= stays && work->flags & ORDERED;
        qp->news |= stage == DONE;
        push(&qp->at[stage], work);
    }
}
