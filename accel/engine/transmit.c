/* Our work and our responses become records, one whole message at a time.
 * It follows rdmap/_sender.py, and mpa/_framer.py, which explains the sizes of records. */
#include "engine.h"

enum { LARGEST_MSS = 65535 - 40, TCP_OPTIONS = 40 };
enum { UNSTEADY_EMSS = 16 * 1024, LONGEST_TRAILER = 3 + 4 };
enum { LEAST_UNCOPIED = 8 * 1024 }; /* below this, a copy is quicker than another piece */
/* Where a payload is put together, if it lies in several buffers or in a file */
enum { GATHERED = SCRATCH_SIZE - LARGEST_RECORD };

_Static_assert(LARGEST_RECORD + LARGEST_RECORD / 100 < GATHERED, "a record fits, with its markers");
_Static_assert(2 * (LARGEST_RECORD / LEAST_UNCOPIED) + 1 <= MOST_PIECES, "and so do its pieces");

/* How long a record of FPDUs of one size may be, so that TCP cannot cut a trailer. */
static size_t safe_span(size_t emss, size_t size)
{
    const size_t shortest = emss > TCP_OPTIONS ? emss - TCP_OPTIONS : 1;
    const size_t longest = emss > LARGEST_MSS ? emss : LARGEST_MSS;
    for (size_t cut = 1; cut * shortest <= LARGEST_RECORD; cut++)
        if (cut * shortest / size != (cut * longest + LONGEST_TRAILER) / size)
            return cut * shortest > emss ? cut * shortest : emss;
    return LARGEST_RECORD;
}

void set_emss(struct qp *qp, size_t emss)
{
    const bool markers = qp->phase_out != NO_MARKERS;
    /* RFC 5044 section 4.5 */
    const size_t overhead = 6 + emss % 4 + (markers ? 4 * ((emss + 511) / 512) : 0);
    const size_t fitting = emss > overhead + MIN_MULPDU ? emss - overhead : MIN_MULPDU;
    const size_t mulpdu = least(fitting, least(qp->largest_mulpdu, MAX_MULPDU));
    const bool whole_trailers = qp->crc && !markers;
    const bool cuts_are_safe = emss % 4 == 0 && emss < UNSTEADY_EMSS;
    const struct message full = {.size = mulpdu, .room = mulpdu};
    qp->limits = (struct limits){
        .emss = emss,
        .mulpdu = mulpdu,
        .span = safe_span(emss, framed_size(&full, NO_MARKERS)),
        .plain = cuts_are_safe || !whole_trailers ? LARGEST_RECORD : emss,
        .padded = whole_trailers ? emss : LARGEST_RECORD,
        .uncut = emss,
    };
}

bool has_output(const struct qp *qp)
{
    if (!qp->running || qp->failure || (qp->halt.check && !qp->stopped))
        return false;
    return qp->unsent.iov_len || (!qp->holding && (qp->out.active || qp->owed || startable(qp)));
}

/* Begins an untagged message that is all header. */
void begin_message(struct qp *qp, enum opcode opcode, const uint8_t *body, size_t size)
{
    struct outbound *out = &qp->out;
    *out = (struct outbound){.active = true, .opcode = opcode, .length = size};
    out->msn = qp->msn_out[operations[opcode].queue]++;
    memcpy(out->body, body, size);
    cursor_set(&out->source, out->body, size);
}

static void begin_work(struct qp *qp, struct work *work)
{
    if (work->opcode == READ_REQUEST) { /* RFC 5040 section 4.4 */
        uint8_t *at = put_number(put_number(work->body, 4, work->sink_stag), 8, 0);
        put_number(put_number(put_number(at, 4, work->length), 4, work->stag), 8, work->offset);
        begin_message(qp, READ_REQUEST, work->body, READ_REQUEST_SIZE);
    } else if (work->opcode == ATOMIC_REQUEST) {
        work->msn = qp->msn_out[REQUEST_QUEUE]; /* which serves as its identifier */
        put_number(work->body + 4, 4, work->msn);
        begin_message(qp, ATOMIC_REQUEST, work->body, ATOMIC_REQUEST_SIZE);
    } else {
        qp->out = (struct outbound){
            .active = true,
            .opcode = work->opcode,
            .stag = work->stag,
            .offset = work->offset,
            .length = work->length,
            .work = work,
        };
        if (work->opcode != WRITE)
            qp->out.msn = qp->msn_out[SEND_QUEUE]++;
    }
}

/* Our work and the responses that we owe take turns. */
static bool begin_next(struct qp *qp)
{
    struct work *work = qp->responded || !qp->owed ? start_work(qp) : NULL;
    qp->responded = !work;
    if (work)
        begin_work(qp, work);
    return work || (qp->owed && begin_response(qp));
}

/* Returns the header's size. */
static size_t make_header(const struct outbound *out, uint8_t *header)
{
    const int queue = operations[out->opcode].queue;
    header[0] = queue == TAGGED ? T_FLAG | DDP_VERSION : DDP_VERSION;
    header[1] = (uint8_t)(RDMAP_VERSION | out->opcode);
    uint8_t *at = put_number(header + 2, 4, out->stag);
    if (queue == TAGGED)
        at = put_number(at, 8, out->offset + out->done);
    else
        at = put_number(put_number(put_number(at, 4, (uint64_t)queue), 4, out->msn), 4, out->done);
    return (size_t)(at - header);
}

static void add_piece(struct record *record, const uint8_t *data, size_t size)
{
    struct iovec *last = record->count ? &record->pieces[record->count - 1] : NULL;
    if (last && (uint8_t *)last->iov_base + last->iov_len == data)
        last->iov_len += size;
    else
        record->pieces[record->count++] = (struct iovec){(void *)data, size};
    record->size += size;
}

static void add_scratch(struct record *record, size_t size)
{
    add_piece(record, record->free, size);
    record->free += size;
}

/* How many such FPDUs may be added, so that TCP cannot cut one where a peer cannot bear it. */
static size_t room_for(const struct qp *qp, struct record *record, const struct message *fpdu)
{
    const struct limits *limits = &qp->limits;
    record->limit = least(record->limit, limits->plain);
    if (fpdu->size % 4)
        record->limit = least(record->limit, limits->padded);
    if (operations[qp->out.opcode].queue == REQUEST_QUEUE)
        record->limit = least(record->limit, limits->uncut);
    if (fpdu->size < fpdu->room)
        record->mixed = true;
    const bool spans = !record->mixed && limits->span > record->limit;
    const size_t limit = least(spans ? limits->span : record->limit, LARGEST_RECORD);
    const size_t count = (limit - least(limit, record->size)) / framed_size(fpdu, NO_MARKERS);
    return count || record->size ? count : 1;
}

static void add_fpdus(struct qp *qp, struct record *record, const struct message *fpdus, bool copied)
{
    const size_t size = framed_size(fpdus, qp->phase_out);
    if (copied) {
        frame(fpdus, qp->phase_out, qp->crc, record->free);
        add_scratch(record, size);
    } else {
        const size_t head = LENGTH_SIZE + fpdus->header_size;
        frame_ends(fpdus, qp->crc, record->free);
        add_scratch(record, head);
        add_piece(record, fpdus->payload, fpdus->size);
        add_scratch(record, size - head - fpdus->size);
    }
    qp->phase_out = phase_after(qp->phase_out, size);
}

/* Adds as many segments as the record takes. Returns whether the last was among them. */
static bool add_message(struct qp *qp, struct record *record)
{
    struct outbound *out = &qp->out;
    struct cursor *source = out->work ? &out->work->buffers : &out->source;
    do {
        uint8_t header[UNTAGGED_HEADER], *gathered = record->scratch + GATHERED;
        const size_t left = out->length - out->done;
        const struct iovec piece =
            left && !out->region ? cursor_peek(source) : (struct iovec){gathered, left};
        struct message next = {header, make_header(out, header), piece.iov_base, 0, 0};
        next.room = qp->limits.mulpdu - next.header_size;
        next.size = least(left, next.room);
        size_t count = room_for(qp, record, &next);
        if (!count)
            return false;
        /* A region may change in flight, so a response is copied as it is summed. */
        const bool gathers = next.size > piece.iov_len;
        const bool copied = gathers || !out->work || qp->phase_out != NO_MARKERS ||
                            next.size < LEAST_UNCOPIED;
        const size_t full = least(left, piece.iov_len) / next.room;
        count = copied && full ? least(count, full) : 1;
        next.size *= count;
        if (out->region) {
            next.payload = region_fetch(out->region, out->at + out->done, next.size, gathered);
            if (!next.payload) {
                response_withdrawn(qp);
                return false;
            }
        } else if (gathers) {
            cursor_gather(source, gathered, next.size);
            next.payload = gathered;
        } else if (left) {
            cursor_skip(source, next.size);
        }
        if (next.size == left)
            header[0] |= L_FLAG;
        add_fpdus(qp, record, &next, copied);
        qp->sent.fpdus += count;
        out->done += next.size;
        if (out->work)
            out->work->done = out->done;
    } while (out->done < out->length);
    return true;
}

static void end_message(struct qp *qp)
{
    struct outbound *out = &qp->out;
    qp->sent.messages[out->opcode]++;
    if (out->work)
        list_push(&qp->framed, out->work);
    else if (out->opcode == READ_RESPONSE || out->opcode == ATOMIC_RESPONSE)
        end_response(qp);
    *out = (struct outbound){0};
}

void build_record(struct qp *qp, struct record *record)
{
    while (qp->out.active || begin_next(qp)) {
        struct region *region = qp->out.region;
        if (region && !region_enter(region)) {
            response_withdrawn(qp);
            return;
        }
        const bool is_whole = add_message(qp, record);
        if (region)
            region_leave(region);
        if (!is_whole)
            return;
        end_message(qp);
    }
}
