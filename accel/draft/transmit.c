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

/* ORD and the fence (RFC 5040 section 5.5). */
bool may_begin(const struct qp *qp, const struct work *work)
{
    return !(work->flags & FENCED && qp->reads) &&
           !(work->opcode == READ_REQUEST && qp->reads >= qp->n.ord);
}

bool has_output(const struct qp *qp)
{
    const struct work *next = qp->at[WAITING].head;
    return qp->unsent.size || qp->sending || qp->at[OWED].head || (next && may_begin(qp, next));
}

/* Our work and the responses that we owe take turns. */
static struct work *begin(struct qp *qp)
{
    struct work *work = qp->at[WAITING].head, *owed = qp->at[OWED].head;
    qp->n.responded = !work || (owed && !qp->n.responded) || !may_begin(qp, work);
    if (qp->n.responded)
        return owed;
    push(&qp->at[BEGUN], pop(&qp->at[WAITING]));
    int64_t *msn = &qp->n.msn_out[work->opcode == READ_REQUEST];
    *msn = (uint32_t)(*msn + (work->opcode != WRITE));
    qp->reads += work->opcode == READ_REQUEST;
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
        put(put(put(at, 4, asks), 4, (uint64_t)qp->n.msn_out[asks] - 1), 4, asks ? 0 : work->done);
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
}

/* Adds one FPDU, unless TCP could then cut the record where a peer cannot bear it. */
static bool add_fpdu(struct qp *qp, struct record *record, const struct message *fpdu, bool uncut,
                     bool copied)
{
    const struct numbers *n = &qp->n;
    const int phase = (int)n->phase_out;
    const size_t size = framed_size(fpdu, phase), end = record->size + size;
    const int64_t its_limit = uncut ? n->max_uncut : fpdu->size % 4 ? n->max_padded : n->max_record;
    record->limit = least(record->limit, (size_t)its_limit);
    record->mixed |= fpdu->size < fpdu->room;
    const size_t limit = record->mixed ? record->limit : (size_t)n->span;
    if (record->size && end > least(limit, LARGEST_RECORD))
        return false;
    if (copied || phase != NO_MARKERS || fpdu->size < LEAST_UNCOPIED) {
        frame(fpdu, phase, qp->crc, record->free);
        add_piece(record, record->free, size);
        record->free += size;
    } else {
        const size_t head = LENGTH_SIZE + fpdu->header_size, tail = size - head - fpdu->size;
        frame_ends(fpdu, qp->crc, record->free);
        add_piece(record, record->free, head);
        add_piece(record, fpdu->payload, fpdu->size);
        add_piece(record, record->free + head, tail);
        record->free += head + tail;
    }
    qp->n.phase_out = phase_after(phase, size);
    qp->n.sent.fpdus++;
    return true;
}

/* Adds as many segments as the record takes. Returns whether the last was among them. */
static bool add_message(struct qp *qp, struct record *record, struct work *work,
                        const uint8_t *source)
{
    uint8_t header[UNTAGGED_HEADER], body[REQUEST_SIZE];
    for (;;) {
        struct message fpdu = {header, make_header(qp, work, header), body, sizeof body, 0};
        fpdu.room = (size_t)qp->n.mulpdu - fpdu.header_size;
        const bool asks = work->opcode == READ_REQUEST;
        if (asks) {
            uint8_t *at = put(put(put(body, 4, work->sink_stag), 8, 0), 4, work->length);
            put(put(at, 4, work->stag), 8, work->offset);
        } else if ((fpdu.size = least(work->length - work->done, fpdu.room))) {
            fpdu.payload = source + work->done;
        }
        const bool last = asks || work->done + fpdu.size == work->length;
        header[0] |= last ? L_FLAG : 0;
        /* A region may change in flight, so a response is copied as it is summed. */
        if (!add_fpdu(qp, record, &fpdu, asks, work->opcode == READ_RESPONSE))
            return false;
        work->done += asks ? 0 : fpdu.size;
        if (last)
            return true;
    }
}

static bool add_response(struct qp *qp, struct record *record, struct work *work)
{
    if (!work->length)
        return add_message(qp, record, work, NULL);
    struct region *region =
        region_hold(qp->owner, work->stag, REMOTE_READ, work->offset, work->length);
    if (!region) {
        miss(qp);
        return false;
    }
    const bool whole = add_message(qp, record, work, region->base + (work->offset - region->offset));
    region_release(region);
    return whole;
}

void build_record(struct qp *qp, struct record *record)
{
    while (qp->sending || (qp->sending = begin(qp))) {
        struct work *work = qp->sending;
        const bool answers = work->opcode == READ_RESPONSE;
        work->flags |= UNDER_WAY;
        if (!(answers ? add_response(qp, record, work) : add_message(qp, record, work, work->data)))
            return;
        work->flags &= ~(unsigned)UNDER_WAY;
        qp->sending = NULL;
        qp->n.sent.messages[work->opcode]++;
        qp->owed -= answers;
        if (answers)
            free(pop(&qp->at[OWED]));
    }
}

/* A Send or Write is done once TCP has taken it all (RFC 5041 section 5.4). */
void retire(struct qp *qp, bool flushed)
{
    struct list begun = qp->at[BEGUN];
    bool behind = false; /* ordered work before this one has yet to finish */
    qp->at[BEGUN].head = NULL;
    for (struct work *work; (work = pop(&begun));) {
        if (flushed && work->opcode != READ_REQUEST && !(work->flags & (UNDER_WAY | FINISHED))) {
            work->flags |= FINISHED;
            qp->n.work_end = qp->n.sent.octets;
        }
        const bool stays = !(work->flags & FINISHED) || (behind && work->flags & ORDERED);
        const enum stage stage = stays ? BEGUN : work->flags & DIRECT ? RETURNED : DONE;
        behind |= stays && work->flags & ORDERED;
        qp->news |= stage == DONE;
        push(&qp->at[stage], work);
    }
}
