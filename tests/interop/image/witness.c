/* A librdmacm endpoint that says exactly what reached it, which the stock tools do not.
 *
 *   witness listen|connect ADDRESS PORT [NAME=NUMBER]...
 *
 * Each connection gets receives and a zeroed region, which our private data names to the peer.
 * When the peer ends a connection, one line of JSON gives the length and CRC-32 of each message,
 * and the CRC-32 of the region. With `reads`, we first fill the region by that many Reads, all
 * posted at once, from the buffer that the peer's private data names, and then disconnect.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <rdma/rdma_cma.h>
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

static size_t connections = 1, ird = 16, ord = 16, receives = 1, size = 4096, region = 4096, reads;

static const struct {
    const char *prefix;
    size_t *value;
} options[] = {
    {"connections=", &connections}, {"ird=", &ird},   {"ord=", &ord},       {"reads=", &reads},
    {"receives=", &receives},       {"size=", &size}, {"region=", &region},
};

/* As iwarp.RemoteBuffer packs it. */
struct __attribute__((packed)) remote {
    uint32_t stag;
    uint64_t offset, length;
};

struct connection {
    size_t number, reads_done, private_length;
    struct rdma_cm_id *id;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_mr *mr;
    struct remote ours;
    uint8_t *memory; /* the region, then the receives */
    uint8_t private_data[UINT8_MAX];
};

static void set_option(const char *argument)
{
    for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
        size_t length = strlen(options[i].prefix);
        if (!strncmp(argument, options[i].prefix, length)) {
            *options[i].value = strtoul(argument + length, NULL, 10);
            return;
        }
    }
    fprintf(stderr, "unknown option %s\n", argument);
    exit(2);
}

static uint8_t *receive_buffer(struct connection *c, size_t index)
{
    return c->memory + region + index * size;
}

static struct connection *prepare(struct rdma_cm_id *id)
{
    static size_t count;
    struct connection *c = id->context = calloc(1, sizeof *c);
    size_t total = region + receives * size;
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

    MUST(c && (c->memory = calloc(1, total)));
    c->id = id;
    c->number = count++;
    MUST(c->send_cq = ibv_create_cq(id->verbs, reads + 1, NULL, NULL, 0));
    MUST(c->recv_cq = ibv_create_cq(id->verbs, receives + 1, NULL, NULL, 0));
    struct ibv_qp_init_attr attributes = {
        .send_cq = c->send_cq,
        .recv_cq = c->recv_cq,
        .cap = {reads + 1, receives + 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    MUST(!rdma_create_qp(id, NULL, &attributes));
    MUST(c->mr = ibv_reg_mr(id->pd, c->memory, total, rights));
    for (size_t i = 0; i < receives; i++) {
        struct ibv_sge sge = {(uintptr_t)receive_buffer(c, i), size, c->mr->lkey};
        struct ibv_recv_wr work = {.wr_id = i, .sg_list = &sge, .num_sge = 1}, *bad;
        MUST(!ibv_post_recv(id->qp, &work, &bad));
    }
    c->ours = (struct remote){htobe32(c->mr->rkey), htobe64((uintptr_t)c->memory), htobe64(region)};
    return c;
}

static struct rdma_conn_param parameters(struct connection *c)
{
    return (struct rdma_conn_param){
        .private_data = &c->ours,
        .private_data_len = sizeof c->ours,
        .responder_resources = ird,
        .initiator_depth = ord,
    };
}

static void keep_private_data(struct connection *c, const struct rdma_conn_param *theirs)
{
    if (theirs->private_data_len) {
        c->private_length = theirs->private_data_len;
        memcpy(c->private_data, theirs->private_data, c->private_length);
    }
}

static void read_region(struct connection *c)
{
    struct remote theirs;
    struct ibv_sge sges[reads];
    struct ibv_send_wr work[reads], *bad;
    size_t part = region / reads;

    memcpy(&theirs, c->private_data, sizeof theirs);
    for (size_t i = 0; i < reads; i++) {
        sges[i] = (struct ibv_sge){(uintptr_t)c->memory + i * part, part, c->mr->lkey};
        work[i] = (struct ibv_send_wr){
            .next = i + 1 < reads ? &work[i + 1] : NULL,
            .sg_list = &sges[i],
            .num_sge = 1,
            .opcode = IBV_WR_RDMA_READ,
            .wr.rdma = {be64toh(theirs.offset) + i * part, be32toh(theirs.stag)},
        };
    }
    MUST(!ibv_post_send(c->id->qp, work, &bad));
    for (size_t i = 0; i < reads; i++) {
        struct ibv_wc done;
        while (ibv_poll_cq(c->send_cq, 1, &done) < 1)
            ;
        c->reads_done += done.status == IBV_WC_SUCCESS;
    }
    rdma_disconnect(c->id);
}

static void report(struct connection *c, enum rdma_cm_event_type end)
{
    const char *separator = "";
    struct ibv_wc done;

    printf("{\"number\": %zu, \"end\": \"%s\", \"reads\": %zu, \"region\": %lu, \"messages\": [",
           c->number, rdma_event_str(end) + strlen("RDMA_CM_EVENT_"), c->reads_done,
           crc32(0, c->memory, region));
    while (ibv_poll_cq(c->recv_cq, 1, &done) > 0) {
        if (done.status == IBV_WC_SUCCESS) {
            uLong sum = crc32(0, receive_buffer(c, done.wr_id), done.byte_len);
            printf("%s[%u, %lu]", separator, done.byte_len, sum);
            separator = ", ";
        }
    }
    printf("], \"private_data\": \"");
    for (size_t i = 0; i < c->private_length; i++)
        printf("%02x", c->private_data[i]);
    puts("\"}");
}

static void release(struct connection *c)
{
    rdma_destroy_qp(c->id);
    MUST(!ibv_dereg_mr(c->mr) && !ibv_destroy_cq(c->send_cq) && !ibv_destroy_cq(c->recv_cq));
    MUST(!rdma_destroy_id(c->id));
    free(c->memory);
    free(c);
}

/* Returns whether a connection ended. */
static int handle_event(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *event;
    struct rdma_conn_param ours;

    MUST(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    struct connection *c = id->context;
    enum rdma_cm_event_type type = event->event;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_ROUTE_RESOLVED)
        c = prepare(id);
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_ESTABLISHED)
        keep_private_data(c, &event->param.conn);
    rdma_ack_cm_event(event);

    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        MUST(!rdma_resolve_route(id, 10000));
        return 0;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        ours = parameters(c);
        MUST(!rdma_connect(id, &ours));
        return 0;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        ours = parameters(c);
        MUST(!rdma_accept(id, &ours));
        return 0;
    case RDMA_CM_EVENT_ESTABLISHED:
        if (reads)
            read_region(c);
        return 0;
    default:
        MUST(c);
        report(c, type);
        release(c);
        return 1;
    }
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;

    if (argc < 4 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1) {
        fputs("usage: witness listen|connect ADDRESS PORT [NAME=NUMBER]...\n", stderr);
        return 2;
    }
    address.sin_port = htons(atoi(argv[3]));
    for (int i = 4; i < argc; i++)
        set_option(argv[i]);
    setlinebuf(stdout);

    MUST(channel = rdma_create_event_channel());
    int listening = !strcmp(argv[1], "listen");
    if (listening) {
        MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
        MUST(!rdma_bind_addr(id, (struct sockaddr *)&address) && !rdma_listen(id, 16));
        puts("listening");
    }
    for (size_t i = 0; i < connections; i++) {
        if (!listening) {
            MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
            MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 10000));
        }
        while (!handle_event(channel))
            ;
    }
    return 0;
}
