/* The peer's Reads and atomics: checked as they arrive, and answered in that order.
 * It follows rdmap/_responses.py. */
#include "engine.h"

enum { FREE_EMPTY_READS = 1 }; /* the tolerance `free-empty-read` */

/* RFC 5040 section 4.4 */
struct read_request {
    uint32_t sink_stag;
    uint64_t sink_offset, length;
    uint32_t source_stag;
    uint64_t source_offset;
};

/* RFC 7306 section 5.2.1 */
struct atomic_request {
    uint32_t operation, identifier, stag;
    uint64_t offset, data, mask, compare, compare_mask;
};

static struct read_request as_read(const uint8_t *body)
{
    return (struct read_request){
        .sink_stag = (uint32_t)get_number(body, 4),
        .sink_offset = get_number(body + 4, 8),
        .length = get_number(body + 12, 4),
        .source_stag = (uint32_t)get_number(body + 16, 4),
        .source_offset = get_number(body + 20, 8),
    };
}

static struct atomic_request as_atomic(const uint8_t *body)
{
    return (struct atomic_request){
        .operation = body[3] & 0xF,
        .identifier = (uint32_t)get_number(body + 4, 4),
        .stag = (uint32_t)get_number(body + 8, 4),
        .offset = get_number(body + 12, 8),
        .data = get_number(body + 20, 8),
        .mask = get_number(body + 28, 8),
        .compare = get_number(body + 36, 8),
        .compare_mask = get_number(body + 44, 8),
    };
}

static bool check_depth(struct qp *qp, bool is_empty)
{
    const size_t free_reads = least(qp->owed_empty + is_empty, FREE_EMPTY_READS);
    if (qp->owed >= qp->inbound_limit + free_reads)
        return qp_halt(qp, "IRD", 0, qp->ird);
    return true;
}

static bool check_read(struct qp *qp, struct read_request read, struct region **region)
{
    if (!check_depth(qp, !read.length))
        return false;
    if (!read.length) /* its source is not to be checked (section 5.2.1) */
        return true;
    *region = region_find(qp, read.source_stag);
    return region_allows(qp, *region, REMOTE_READ, read.source_offset, read.length) ||
           qp_halt(qp, "ACCESS", 0, 0);
}

static bool check_atomic(struct qp *qp, struct atomic_request atomic, struct region **region)
{
    if (!check_depth(qp, false))
        return false;
    if (atomic.operation != FETCH_ADD && atomic.operation != CMP_SWAP)
        return qp_halt(qp, "ATOMIC_OPERATION", atomic.operation, 0);
    *region = region_find(qp, atomic.stag);
    if (!region_allows(qp, *region, REMOTE_ATOMIC, atomic.offset, 8))
        return qp_halt(qp, "ACCESS", 0, 0);
    if (atomic.offset % 8)
        return qp_halt(qp, "ATOMIC_ALIGNMENT", atomic.offset, 0);
    return true;
}

/* Takes a whole request, whose last segment is `in`. */
bool owe(struct qp *qp, const struct input *in, const uint8_t *body)
{
    if (qp->draining && !qp->internal.head && !qp->waiting.head && !qp->outstanding.head)
        qp->ignores_requests = true; /* or a peer that goes on asking holds us open */
    struct region *region = NULL;
    const bool allowed = in->opcode == READ_REQUEST ? check_read(qp, as_read(body), &region)
                                                    : check_atomic(qp, as_atomic(body), &region);
    if (!allowed || qp->ignores_requests) {
        region_drop(region);
        return allowed;
    }
    struct response *response = malloc(sizeof *response);
    if (!response) {
        region_drop(region);
        return qp_out_of_memory(qp);
    }
    *response = (struct response){.region = region, .last_size = in->size};
    memcpy(response->header, in->run.header, UNTAGGED_HEADER);
    memcpy(response->body, body, LARGEST_BODY);
    if (qp->owed++)
        qp->last_owed->next = response;
    else
        qp->first_owed = response;
    qp->last_owed = response;
    qp->owed_empty += !region;
    return true;
}

/* What the target holds afterwards (RFC 7306 section 5.1). */
static uint64_t apply(const struct atomic_request *atomic, uint64_t original)
{
    const uint64_t mask = atomic->mask;
    if (atomic->operation == FETCH_ADD) /* no carry leaves a bit that is set in the mask */
        return ((original & ~mask) + (atomic->data & ~mask)) ^ ((original ^ atomic->data) & mask);
    if ((original ^ atomic->compare) & atomic->compare_mask)
        return original;
    return (original & ~mask) | (atomic->data & mask);
}

static bool modify(struct region *region, const struct atomic_request *atomic, uint64_t *original)
{
    if (!region_enter(region))
        return false;
    const uint64_t at = atomic->offset - region->offset;
    uint64_t expected = 0;
    bool sound;
    while ((sound = region_compare_swap(region, at, expected, apply(atomic, expected), original)) &&
           *original != expected)
        expected = *original;
    region_leave(region);
    return sound;
}

/* An atomic is done only now, after the Reads before it. */
static bool begin_atomic_response(struct qp *qp, struct region *region, struct atomic_request atomic)
{
    uint64_t original;
    if (!modify(region, &atomic, &original)) {
        response_withdrawn(qp);
        return false;
    }
    uint8_t body[ATOMIC_RESPONSE_SIZE];
    put_number(put_number(body, 4, atomic.identifier), 8, original);
    begin_message(qp, ATOMIC_RESPONSE, body, sizeof body);
    return true;
}

bool begin_response(struct qp *qp)
{
    struct response *response = qp->first_owed;
    struct region *region = response->region;
    if ((response->header[1] & 0xF) == ATOMIC_REQUEST)
        return begin_atomic_response(qp, region, as_atomic(response->body));
    const struct read_request read = as_read(response->body);
    qp->out = (struct outbound){
        .active = true,
        .opcode = READ_RESPONSE,
        .stag = read.sink_stag,
        .offset = read.sink_offset,
        .length = read.length,
        .region = region,
        .at = region ? read.source_offset - region->offset : 0,
    };
    return true;
}

/* The region of the oldest response has gone, so the Terminate is to quote its request. */
void response_withdrawn(struct qp *qp)
{
    const struct response *response = qp->first_owed;
    const bool is_read = (response->header[1] & 0xF) == READ_REQUEST;
    qp_halt(qp, "WITHDRAWN", qp->out.done, 0);
    qp->halt.header_size = UNTAGGED_HEADER;
    qp->halt.body_size = is_read ? READ_REQUEST_SIZE : ATOMIC_REQUEST_SIZE;
    qp->halt.length = response->last_size;
    memcpy(qp->halt.header, response->header, UNTAGGED_HEADER);
    memcpy(qp->halt.body, response->body, LARGEST_BODY);
}

void end_response(struct qp *qp)
{
    struct response *response = qp->first_owed;
    qp->first_owed = response->next;
    qp->owed--;
    qp->owed_empty -= !response->region;
    region_drop(response->region);
    free(response);
}
