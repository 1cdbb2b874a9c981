/* A librdmacm endpoint that says exactly what reached it, which the stock tools do not.
 *
 *   witness listen|connect ADDRESS PORT [NAME=NUMBER | private=HEX | STEP]...
 *
 * Each connection gets receives and a zeroed region, which our private data names to the peer.
 * The peer's private data names a buffer of its own in the same way. Once established, we take
 * the steps in order, each to its completion, and stop at the first that fails:
 *
 *   await:N       wait until N messages have arrived in all
 *   echo          Send back every message so far, all posted at once
 *   send:PIECES   Send pieces of the region, as OFFSET+LENGTH,OFFSET+LENGTH...; or send_se,
 *                 send_inv or send_se_inv, which invalidate the peer's buffer
 *   write:PIECES  Write them to the start of the peer's buffer
 *   read:N        fill the region from the peer's buffer by N Reads, all posted at once
 *   disconnect
 *
 * When a connection ends, one line of JSON gives the length and CRC-32 of each message, the CRC-32
 * of the region, and what the connection manager told us.
 */
#include <endian.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#define MUST(condition) \
    do { \
        if (!(condition)) { \
            perror(#condition); \
            exit(1); \
        } \
    } while (0)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MAX_PIECES = 6, MAX_READS = 256, MAX_STEPS = 32 };

static size_t connections = 1, ird = 16, ord = 16, receives = 1, size = 4096, region = 4096, reject;
static const char *private_hex, *steps[MAX_STEPS + 1];

static const struct {
    const char *prefix;
    size_t *value;
} options[] = {
    {"connections=", &connections}, {"ird=", &ird},   {"ord=", &ord},       {"reject=", &reject},
    {"receives=", &receives},       {"size=", &size}, {"region=", &region},
};

static const struct operation {
    const char *prefix;
    enum ibv_wr_opcode opcode;
    unsigned flags;
} operations[] = {
    {"send:", IBV_WR_SEND, 0},
    {"send_se:", IBV_WR_SEND, IBV_SEND_SOLICITED},
    {"send_inv:", IBV_WR_SEND_WITH_INV, 0},
    {"send_se_inv:", IBV_WR_SEND_WITH_INV, IBV_SEND_SOLICITED},
    {"write:", IBV_WR_RDMA_WRITE, 0},
};

/* As iwarp.RemoteBuffer packs it. */
struct __attribute__((packed)) remote {
    uint32_t stag;
    uint64_t offset, length;
};

struct connection {
    size_t number, reads_done, steps_done, arrived, private_length;
    unsigned ird, ord;
    struct rdma_cm_id *id;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_mr *mr;
    uint32_t *lengths; /* of the messages that have arrived */
    uint8_t *memory;   /* the region, then the receives */
    uint8_t ours[UINT8_MAX], theirs[UINT8_MAX]; /* private data */
};

/* What follows the prefix, if the text has it. */
static const char *after(const char *prefix, const char *text)
{
    return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static void refuse(const char *argument)
{
    fprintf(stderr, "bad argument %s\n", argument);
    exit(2);
}

static void take_argument(const char *argument)
{
    static size_t count;
    const char *rest;

    for (size_t i = 0; i < COUNT(options); i++) {
        if ((rest = after(options[i].prefix, argument))) {
            *options[i].value = strtoul(rest, NULL, 10);
            return;
        }
    }
    if ((rest = after("private=", argument)) && strlen(rest) <= 2 * UINT8_MAX)
        private_hex = rest;
    else if (!strchr(argument, '=') && count < MAX_STEPS)
        steps[count++] = argument;
    else
        refuse(argument);
}

static uint8_t *receive_buffer(struct connection *c, size_t index)
{
    return c->memory + region + index * size;
}

static struct ibv_sge piece(struct connection *c, const uint8_t *start, size_t length)
{
    return (struct ibv_sge){(uintptr_t)start, length, c->mr->lkey};
}

static struct ibv_cq *new_cq(struct ibv_context *device, size_t depth)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(device);
    struct ibv_cq *cq;

    MUST(channel && (cq = ibv_create_cq(device, depth, NULL, channel, 0)));
    return cq;
}

static void destroy_cq(struct ibv_cq *cq)
{
    struct ibv_comp_channel *channel = cq->channel;

    MUST(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
}

static struct connection *prepare(struct rdma_cm_id *id)
{
    static size_t count;
    struct connection *c = id->context = calloc(1, sizeof *c);
    size_t total = region + receives * size, sends = receives + MAX_READS;
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

    MUST(c && (c->memory = calloc(1, total)));
    MUST(c->lengths = calloc(receives + 1, sizeof *c->lengths));
    c->id = id;
    c->number = count++;
    struct ibv_qp_init_attr attributes = {
        .send_cq = c->send_cq = new_cq(id->verbs, sends),
        .recv_cq = c->recv_cq = new_cq(id->verbs, receives + 1),
        .cap = {sends, receives + 1, .max_send_sge = MAX_PIECES, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    MUST(!rdma_create_qp(id, NULL, &attributes));
    MUST(c->mr = ibv_reg_mr(id->pd, c->memory, total, rights));
    for (size_t i = 0; i < receives; i++) {
        struct ibv_sge sge = piece(c, receive_buffer(c, i), size);
        struct ibv_recv_wr work = {.sg_list = &sge, .num_sge = 1}, *bad;
        MUST(!ibv_post_recv(id->qp, &work, &bad));
    }
    return c;
}

static struct rdma_conn_param parameters(struct connection *c)
{
    struct remote ours = {htobe32(c->mr->rkey), htobe64((uintptr_t)c->memory), htobe64(region)};
    size_t length = private_hex ? strlen(private_hex) / 2 : sizeof ours;

    memcpy(c->ours, &ours, sizeof ours);
    for (size_t i = 0; private_hex && i < length; i++)
        MUST(sscanf(private_hex + 2 * i, "%2hhx", &c->ours[i]) == 1);
    return (struct rdma_conn_param){
        .private_data = c->ours,
        .private_data_len = length,
        .responder_resources = ird,
        .initiator_depth = ord,
    };
}

static void keep_parameters(struct connection *c, const struct rdma_conn_param *theirs)
{
    c->ird = theirs->responder_resources;
    c->ord = theirs->initiator_depth;
    if ((c->private_length = theirs->private_data_len))
        memcpy(c->theirs, theirs->private_data, c->private_length);
}

/* It sleeps, since a spin would take the guest's one CPU from siw. */
static struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc done;
    void *context;

    while (ibv_poll_cq(cq, 1, &done) < 1) {
        MUST(!ibv_req_notify_cq(cq, 0));
        __sync_synchronize();
        if (ibv_poll_cq(cq, 1, &done) > 0)
            break;
        MUST(!ibv_get_cq_event(cq->channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
    }
    return done;
}

static bool note_arrival(struct connection *c, struct ibv_wc done)
{
    if (done.status == IBV_WC_SUCCESS)
        c->lengths[c->arrived++] = done.byte_len;
    return done.status == IBV_WC_SUCCESS;
}

/* Posts the work as one list, and returns how much of it succeeded. */
static size_t perform(struct connection *c, struct ibv_send_wr *work, size_t count)
{
    struct ibv_send_wr *bad;
    size_t succeeded = 0;

    for (size_t i = 1; i < count; i++)
        work[i - 1].next = &work[i];
    if (ibv_post_send(c->id->qp, work, &bad))
        return 0;
    for (size_t i = 0; i < count; i++)
        succeeded += next_completion(c->send_cq).status == IBV_WC_SUCCESS;
    return succeeded;
}

/* siw takes the STag to invalidate from `rkey`, and adapters from `invalidate_rkey`. */
static struct ibv_send_wr aimed(struct connection *c, enum ibv_wr_opcode opcode,
                                struct ibv_sge *sge, size_t offset)
{
    struct remote theirs;

    memcpy(&theirs, c->theirs, sizeof theirs);
    return (struct ibv_send_wr){
        .sg_list = sge,
        .num_sge = 1,
        .opcode = opcode,
        .invalidate_rkey = be32toh(theirs.stag),
        .wr.rdma = {be64toh(theirs.offset) + offset, be32toh(theirs.stag)},
    };
}

static bool read_region(struct connection *c, size_t count)
{
    MUST(0 < count && count <= MAX_READS);
    struct ibv_sge sges[count];
    struct ibv_send_wr work[count];

    for (size_t i = 0; i < count; i++) {
        size_t start = region * i / count, end = region * (i + 1) / count;
        sges[i] = piece(c, c->memory + start, end - start);
        work[i] = aimed(c, IBV_WR_RDMA_READ, &sges[i], start);
    }
    size_t done = perform(c, work, count);
    c->reads_done += done;
    return done == count;
}

static bool echo(struct connection *c)
{
    MUST(c->arrived);
    struct ibv_sge sges[c->arrived];
    struct ibv_send_wr work[c->arrived];

    for (size_t i = 0; i < c->arrived; i++) {
        sges[i] = piece(c, receive_buffer(c, i), c->lengths[i]);
        work[i] = aimed(c, IBV_WR_SEND, &sges[i], 0);
    }
    return perform(c, work, c->arrived) == c->arrived;
}

static bool gather(struct connection *c, const struct operation *operation, const char *pieces)
{
    struct ibv_sge sges[MAX_PIECES];
    struct ibv_send_wr work = aimed(c, operation->opcode, sges, 0);
    size_t start, length;
    int used;

    work.send_flags = operation->flags;
    for (work.num_sge = 0; *pieces; pieces += used + (pieces[used] == ',')) {
        if (work.num_sge == MAX_PIECES || sscanf(pieces, "%zu+%zu%n", &start, &length, &used) != 2)
            refuse(pieces);
        sges[work.num_sge++] = piece(c, c->memory + start, length);
    }
    return perform(c, &work, 1);
}

static bool take_step(struct connection *c, const char *step)
{
    const char *rest;

    for (size_t i = 0; i < COUNT(operations); i++)
        if ((rest = after(operations[i].prefix, step)))
            return gather(c, &operations[i], rest);
    if ((rest = after("read:", step)))
        return read_region(c, strtoul(rest, NULL, 10));
    if ((rest = after("await:", step))) {
        while (c->arrived < strtoul(rest, NULL, 10))
            if (!note_arrival(c, next_completion(c->recv_cq)))
                return false;
        return true;
    }
    if (!strcmp(step, "echo"))
        return echo(c);
    if (strcmp(step, "disconnect"))
        refuse(step);
    rdma_disconnect(c->id);
    return true;
}

static void report(struct connection *c, const char *end)
{
    struct ibv_wc done;

    while (ibv_poll_cq(c->recv_cq, 1, &done) > 0)
        note_arrival(c, done);
    printf("{\"number\": %zu, \"end\": \"%s\", \"ird\": %u, \"ord\": %u, ", c->number, end, c->ird,
           c->ord);
    printf("\"steps\": %zu, \"reads\": %zu, \"region\": %lu, \"messages\": [", c->steps_done,
           c->reads_done, crc32(0, c->memory, region));
    for (size_t i = 0; i < c->arrived; i++)
        printf("%s[%u, %lu]", i ? ", " : "", c->lengths[i],
               crc32(0, receive_buffer(c, i), c->lengths[i]));
    printf("], \"private_data\": \"");
    for (size_t i = 0; i < c->private_length; i++)
        printf("%02x", c->theirs[i]);
    puts("\"}");
}

static void release(struct connection *c)
{
    rdma_destroy_qp(c->id);
    MUST(!ibv_dereg_mr(c->mr));
    destroy_cq(c->send_cq);
    destroy_cq(c->recv_cq);
    MUST(!rdma_destroy_id(c->id));
    free(c->lengths);
    free(c->memory);
    free(c);
}

/* Returns whether a connection ended. */
static bool handle_event(struct rdma_event_channel *channel, bool listening)
{
    struct rdma_cm_event *event;
    struct rdma_conn_param ours;

    MUST(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    struct connection *c = id->context;
    enum rdma_cm_event_type type = event->event;
    bool answered = type == RDMA_CM_EVENT_ESTABLISHED || type == RDMA_CM_EVENT_REJECTED;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_ROUTE_RESOLVED)
        c = prepare(id);
    if (listening ? type == RDMA_CM_EVENT_CONNECT_REQUEST : answered)
        keep_parameters(c, &event->param.conn);
    rdma_ack_cm_event(event);

    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        MUST(!rdma_resolve_route(id, 10000));
        return false;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        ours = parameters(c);
        MUST(!rdma_connect(id, &ours));
        return false;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        ours = parameters(c);
        if (reject) {
            MUST(!rdma_reject(id, ours.private_data, ours.private_data_len));
            break;
        }
        MUST(!rdma_accept(id, &ours));
        return false;
    case RDMA_CM_EVENT_ESTABLISHED:
        while (steps[c->steps_done] && take_step(c, steps[c->steps_done]))
            c->steps_done++;
        return false;
    default:
        break;
    }
    const char *end = rdma_event_str(type) + strlen("RDMA_CM_EVENT_");
    if (!c) {
        fprintf(stderr, "%s\n", end);
        exit(1);
    }
    report(c, end);
    release(c);
    return true;
}

int main(int argc, char **argv)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, *address;
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;

    if (argc < 4 || getaddrinfo(argv[2], argv[3], &hints, &address)) {
        fputs("usage: witness listen|connect ADDRESS PORT [NAME=VALUE | STEP]...\n", stderr);
        return 2;
    }
    for (int i = 4; i < argc; i++)
        take_argument(argv[i]);
    setlinebuf(stdout);

    MUST(channel = rdma_create_event_channel());
    bool listening = !strcmp(argv[1], "listen");
    if (listening) {
        MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
        MUST(!rdma_bind_addr(id, address->ai_addr) && !rdma_listen(id, 16));
        puts("listening");
    }
    for (size_t i = 0; i < connections; i++) {
        if (!listening) {
            MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
            MUST(!rdma_resolve_addr(id, NULL, address->ai_addr, 10000));
        }
        while (!handle_event(channel, listening))
            ;
    }
    return 0;
}
