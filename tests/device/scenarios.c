/* A verbs program for test_scenarios.py. Its argument names a scenario, which exits 0 if all holds. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds)                                                                               \
    ((holds) ? (void)0 : (printf("line %d: %s (errno %d)\n", __LINE__, #holds, errno), exit(1)))
#define OK(call) CHECK(!(call))

enum { SIZE = 1 << 20, PATIENCE_MS = 30000, PSN = 0x123456 };
enum {
    REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    ALL = REMOTE | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
};

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    char *memory;
    struct rdma_cm_id *id;
};

static struct end a, b;
static const char *host = "127.0.0.1";
static int is_managed; /* by the connection manager */

/* ---- Setting up ---- */

static struct ibv_context *open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && !devices[1]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    return context;
}

static struct ibv_qp_init_attr furnish(struct end *end, struct ibv_context *context)
{
    end->context = context;
    CHECK(end->pd = ibv_alloc_pd(context));
    CHECK(end->channel = ibv_create_comp_channel(context));
    CHECK(end->cq = ibv_create_cq(context, 1000, end, end->channel, 0));
    end->memory = mmap(NULL, 2 * SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(end->mr = ibv_reg_mr(end->pd, end->memory, SIZE, ALL));
    return (struct ibv_qp_init_attr){
        .send_cq = end->cq, .recv_cq = end->cq, .cap = {200, 200, 3, 3, 64}, .qp_type = IBV_QPT_RC};
}

static void make(struct end *end)
{
    struct ibv_qp_init_attr wanted = furnish(end, open_device());
    CHECK(end->qp = ibv_create_qp(end->pd, &wanted));
}

static void aim(struct ibv_qp *qp, uint32_t dest, int access, int rnr_retry, int sq_psn)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = dest, .rq_psn = PSN, .sq_psn = sq_psn, .max_dest_rd_atomic = 4,
        .max_rd_atomic = 4, .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7,
        .rnr_retry = rnr_retry, .ah_attr = {.is_global = 1, .port_num = 1}};
    OK(ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid));
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void join_directly(int access, int rnr_retry)
{
    make(&a);
    make(&b);
    aim(a.qp, b.qp->qp_num, access, rnr_retry, PSN);
    aim(b.qp, a.qp->qp_num, access, rnr_retry, PSN);
}

static int is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){fd, POLLIN}, 1, milliseconds);
}

static struct {
    struct rdma_cm_event event;
    char private_data[256];
} last;

static void expect_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    OK(rdma_get_cm_event(channel, &event));
    last.event = *event;
    if (event->param.conn.private_data_len)
        memcpy(last.private_data, event->param.conn.private_data, event->param.conn.private_data_len);
    if (event->event != type)
        printf("%s came in place of %s\n", rdma_event_str(event->event), rdma_event_str(type));
    CHECK(event->event == type);
    OK(rdma_ack_cm_event(event));
}

static struct rdma_cm_id *new_id(void)
{
    struct rdma_cm_id *id;
    OK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
    return id;
}

static struct rdma_cm_id *bound_id(void)
{
    struct sockaddr_in6 six = {.sin6_family = AF_INET6};
    struct sockaddr_in four = {.sin_family = AF_INET};
    const int is_six = inet_pton(AF_INET6, host, &six.sin6_addr);
    inet_pton(AF_INET, host, &four.sin_addr);
    struct rdma_cm_id *id = new_id();
    OK(rdma_bind_addr(id, is_six ? (struct sockaddr *)&six : (struct sockaddr *)&four));
    return id;
}

static void dial(struct rdma_cm_id *listener)
{
    a.id = new_id();
    OK(rdma_resolve_addr(a.id, NULL, rdma_get_local_addr(listener), 1000));
    expect_cm(a.id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    OK(rdma_resolve_route(a.id, 1000));
    expect_cm(a.id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct ibv_qp_init_attr wanted = furnish(&a, a.id->verbs);
    OK(rdma_create_qp(a.id, a.pd, &wanted));
    a.qp = a.id->qp;
    OK(rdma_connect(a.id, &(struct rdma_conn_param){"hello", 5, .responder_resources = 2, 5}));
}

static void answer(struct rdma_cm_id *listener)
{
    expect_cm(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(!memcmp(last.private_data, "hello", 5) && last.event.param.conn.private_data_len == 5);
    b.id = last.event.id;
    struct ibv_qp_init_attr wanted = furnish(&b, b.id->verbs);
    OK(rdma_create_qp(b.id, b.pd, &wanted));
    b.qp = b.id->qp;
    OK(rdma_accept(b.id, &(struct rdma_conn_param){"welcome", 7, .responder_resources = 5, 2}));
}

static void join(void)
{
    if (!is_managed)
        return join_directly(REMOTE, 7);
    struct rdma_cm_id *listener = bound_id();
    OK(rdma_listen(listener, 1));
    dial(listener);
    answer(listener);
    expect_cm(a.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(!memcmp(last.private_data, "welcome", 7));
    expect_cm(b.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(rdma_get_src_port(a.id) == rdma_get_dst_port(b.id));
    CHECK(rdma_get_dst_port(a.id) == rdma_get_src_port(b.id));
}

/* ---- Work ---- */

static struct ibv_sge part(struct end *end, size_t at, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)end->memory + at, length, end->mr->lkey};
}

static struct ibv_send_wr work(enum ibv_wr_opcode opcode, uint64_t id, struct end *target, size_t at)
{
    struct ibv_send_wr wr = {.wr_id = id, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    wr.wr.rdma.remote_addr = (uintptr_t)target->memory + at;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
        wr.wr.atomic.rkey = target->mr->rkey;
    else
        wr.wr.rdma.rkey = target->mr->rkey;
    return wr;
}

static void post(struct end *end, struct ibv_send_wr wr, struct ibv_sge sge)
{
    struct ibv_send_wr *bad;
    wr.sg_list = &sge;
    wr.num_sge = 1;
    OK(ibv_post_send(end->qp, &wr, &bad));
}

static void receive(struct end *end, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr *bad;
    OK(ibv_post_recv(end->qp, &(struct ibv_recv_wr){id, NULL, &sge, 1}, &bad));
}

static struct ibv_wc expect(struct end *end, uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc;
    for (int waited = 0; !ibv_poll_cq(end->cq, 1, &wc); waited++)
        CHECK(waited < 10 * PATIENCE_MS && !usleep(100));
    if (wc.wr_id != id || wc.status != status)
        printf("work %lu had the status %d\n", wc.wr_id, wc.status);
    CHECK(wc.wr_id == id && wc.status == status);
    return wc;
}

static void expect_nothing(struct end *end)
{
    struct ibv_wc wc;
    usleep(50000);
    CHECK(!ibv_poll_cq(end->cq, 1, &wc));
}

static void expect_async(struct end *end, enum ibv_event_type type)
{
    struct ibv_async_event event;
    CHECK(is_readable(end->context->async_fd, PATIENCE_MS));
    OK(ibv_get_async_event(end->context, &event));
    CHECK(event.event_type == type);
    ibv_ack_async_event(&event);
}

static enum ibv_qp_state state_of(struct end *end)
{
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attr.qp_state;
}

static void move(struct end *end, enum ibv_qp_state state)
{
    OK(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

static void fill(char *memory, size_t size)
{
    for (size_t at = 0; at < size; at++)
        memory[at] = (char)(rand() | 1);
}

static int is_zero(const char *memory, size_t size)
{
    return !memory[0] && !memcmp(memory, memory + 1, size - 1);
}

/* ---- Scenarios for both kinds of link ---- */

static void transfers(void)
{
    join();
    for (uint32_t size = 0; size <= SIZE / 4; size = size * 7 + 1) {
        fill(a.memory, size);
        receive(&b, 3, part(&b, SIZE / 2, size));
        post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 3), part(&a, 0, size));
        post(&a, work(IBV_WR_RDMA_READ, 2, &b, 3), part(&a, SIZE / 2, size));
        struct ibv_send_wr fenced = work(IBV_WR_SEND, 4, &b, 0);
        fenced.send_flags |= IBV_SEND_FENCE;
        post(&a, fenced, part(&a, SIZE / 2, size));
        CHECK(expect(&a, 1, IBV_WC_SUCCESS).opcode == IBV_WC_RDMA_WRITE);
        CHECK(expect(&a, 2, IBV_WC_SUCCESS).byte_len == size);
        CHECK(expect(&a, 4, IBV_WC_SUCCESS).opcode == IBV_WC_SEND);
        const struct ibv_wc wc = expect(&b, 3, IBV_WC_SUCCESS);
        CHECK(wc.byte_len == size && wc.opcode == IBV_WC_RECV && wc.qp_num == b.qp->qp_num);
        CHECK(!memcmp(a.memory, b.memory + SIZE / 2, size) && !b.memory[3 + size]);
    }
}

static void lists_and_inline_data(void)
{
    struct ibv_send_wr wr, *bad;
    struct ibv_recv_wr *bad_receive;
    join();
    memcpy(a.memory, "abcdefghij", 10);
    struct ibv_sge from[] = {part(&a, 7, 3), part(&a, 0, 0), part(&a, 0, 4)};
    struct ibv_sge to[] = {part(&b, 100, 2), part(&b, 0, 50)};
    OK(ibv_post_recv(b.qp, &(struct ibv_recv_wr){1, NULL, to, 2}, &bad_receive));
    wr = (struct ibv_send_wr){.sg_list = from, .num_sge = 3, .opcode = IBV_WR_SEND};
    OK(ibv_post_send(a.qp, &wr, &bad));
    CHECK(expect(&b, 1, IBV_WC_SUCCESS).byte_len == 7);
    CHECK(!strcmp(b.memory + 100, "hi") && !strcmp(b.memory, "jabcd"));

    char unregistered[] = "inline";
    receive(&b, 2, part(&b, 200, 64));
    wr = work(IBV_WR_SEND, 3, &b, 0);
    wr.send_flags |= IBV_SEND_INLINE;
    post(&a, wr, (struct ibv_sge){(uintptr_t)unregistered, 6});
    unregistered[0] = '!';
    expect(&a, 3, IBV_WC_SUCCESS); /* and the first, which was not signalled, had none */
    expect(&b, 2, IBV_WC_SUCCESS);
    CHECK(!strcmp(b.memory + 200, "inline"));
}

static void immediate_data(void)
{
    join();
    memcpy(a.memory, "payload", 7);
    for (int id = 1; id <= 3; id++)
        receive(&b, id, part(&b, 100 * id, 50));
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND};
    for (int index = 0; index < 3; index++) {
        struct ibv_send_wr wr = work(opcodes[index], 0, &b, 0);
        wr.imm_data = htonl(0x11223344 + index);
        post(&a, wr, part(&a, 0, 7 - index));
    }
    struct ibv_wc wc = expect(&b, 1, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == 7 && wc.wc_flags == IBV_WC_WITH_IMM);
    CHECK(ntohl(wc.imm_data) == 0x11223344 && !strcmp(b.memory, "payload") && !b.memory[100]);
    wc = expect(&b, 2, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags == IBV_WC_WITH_IMM);
    CHECK(ntohl(wc.imm_data) == 0x11223345 && !strcmp(b.memory + 200, "payloa"));
    CHECK(!expect(&b, 3, IBV_WC_SUCCESS).wc_flags);
}

static void atomics(void)
{
    join();
    uint64_t *word = (uint64_t *)(b.memory + 8), *answers = (uint64_t *)a.memory;
    *word = 40;
    struct ibv_send_wr wr = work(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &b, 8);
    wr.wr.atomic.compare_add = 2;
    post(&a, wr, part(&a, 0, 8));
    for (int id = 1; id <= 2; id++) {
        wr = work(IBV_WR_ATOMIC_CMP_AND_SWP, id, &b, 8);
        wr.wr.atomic.compare_add = 42;
        wr.wr.atomic.swap = 7 * id;
        post(&a, wr, part(&a, 8 * id, 8));
    }
    CHECK(expect(&a, 0, IBV_WC_SUCCESS).opcode == IBV_WC_FETCH_ADD);
    CHECK(expect(&a, 1, IBV_WC_SUCCESS).opcode == IBV_WC_COMP_SWAP);
    expect(&a, 2, IBV_WC_SUCCESS);
    CHECK(answers[0] == 40 && answers[1] == 42 && answers[2] == 7 && *word == 7);
}

static void a_wrong_lkey(void)
{
    join();
    fill(a.memory, 8);
    struct ibv_sge wrong = part(&a, 0, 8);
    wrong.lkey++;
    receive(&a, 9, part(&a, 0, 8));
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 4));
    post(&a, work(IBV_WR_RDMA_WRITE, 2, &b, 8), wrong);
    expect(&a, 1, IBV_WC_SUCCESS);
    expect(&a, 2, IBV_WC_LOC_PROT_ERR);
    expect(&a, 9, IBV_WC_WR_FLUSH_ERR);
    CHECK(state_of(&a) == IBV_QPS_ERR && is_zero(b.memory + 4, 100));
    post(&a, work(IBV_WR_SEND, 3, &b, 0), part(&a, 0, 4));
    expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
    receive(&a, 4, part(&a, 0, 8));
    expect(&a, 4, IBV_WC_WR_FLUSH_ERR);
}

static void a_read_with_a_wrong_rkey(void)
{
    join();
    struct ibv_send_wr wr = work(IBV_WR_RDMA_READ, 1, &b, 0);
    wr.wr.rdma.rkey ^= 0x100;
    post(&a, wr, part(&a, 0, 8));
    expect(&a, 1, IBV_WC_REM_ACCESS_ERR);
    CHECK(state_of(&a) == IBV_QPS_ERR);
}

static void a_write_past_the_region(void)
{
    join();
    fill(a.memory, 64);
    receive(&b, 9, part(&b, 0, 8));
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, SIZE - 48), part(&a, 0, 64));
    expect(&a, 1, is_managed ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    expect(&b, 9, IBV_WC_WR_FLUSH_ERR);
    expect_async(&b, IBV_EVENT_QP_ACCESS_ERR);
    CHECK(is_zero(b.memory, 2 * SIZE));
}

static void a_region_that_has_gone(void)
{
    join();
    fill(a.memory, 64);
    const struct ibv_send_wr wr = work(IBV_WR_RDMA_WRITE, 1, &b, 0);
    OK(ibv_dereg_mr(b.mr));
    post(&a, wr, part(&a, 0, 64));
    expect_async(&b, IBV_EVENT_QP_ACCESS_ERR);
    CHECK(is_zero(b.memory, SIZE));
}

static void memory_that_has_gone(void)
{
    join();
    OK(munmap(b.memory, 4096));
    post(&a, work(IBV_WR_RDMA_READ, 1, &b, 0), part(&a, 0, 64));
    expect(&a, 1, IBV_WC_REM_ACCESS_ERR);
}

static void too_long_a_send(void)
{
    join();
    fill(a.memory, 64);
    receive(&b, 2, part(&b, 0, 63));
    post(&a, work(IBV_WR_SEND, 1, &b, 0), part(&a, 0, 64));
    expect(&b, 2, IBV_WC_LOC_LEN_ERR);
    expect(&a, 1, is_managed ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR);
    CHECK(!b.memory[63]);
}

static void a_receive_with_a_wrong_lkey(void)
{
    join();
    fill(a.memory, 8);
    receive(&b, 1, part(&b, 0, 4));
    receive(&b, 2, part(&b, SIZE - 4, 8));
    post(&a, work(IBV_WR_SEND, 3, &b, 0), part(&a, 0, 4));
    post(&a, work(IBV_WR_SEND, 4, &b, 0), part(&a, 0, 8));
    expect(&b, 1, IBV_WC_SUCCESS);
    expect(&b, 2, IBV_WC_LOC_PROT_ERR);
    expect(&a, 3, IBV_WC_SUCCESS);
    expect(&a, 4, is_managed ? IBV_WC_SUCCESS : IBV_WC_REM_OP_ERR);
    CHECK(is_zero(b.memory + 4, 2 * SIZE - 4));
}

static void nothing_overtakes_a_send_that_waits(void)
{
    join();
    memcpy(a.memory, "sendWRIT", 8);
    post(&a, work(IBV_WR_SEND, 1, &b, 0), part(&a, 0, 4));
    post(&a, work(IBV_WR_RDMA_WRITE, 2, &b, 2), part(&a, 4, 4));
    expect_nothing(&b);
    CHECK(is_zero(b.memory, 8));
    receive(&b, 3, part(&b, 0, 4));
    post(&a, work(IBV_WR_RDMA_READ, 4, &b, 0), part(&a, 100, 6));
    expect(&b, 3, IBV_WC_SUCCESS);
    expect(&a, 1, IBV_WC_SUCCESS);
    expect(&a, 2, IBV_WC_SUCCESS);
    expect(&a, 4, IBV_WC_SUCCESS);
    CHECK(!strcmp(a.memory + 100, "seWRIT"));
}

static uint32_t bind_window(enum ibv_mw_type type, struct ibv_mw **made)
{
    struct ibv_mw *mw = *made = ibv_alloc_mw(b.pd, type);
    CHECK(mw);
    const struct ibv_mw_bind_info info = {b.mr, (uintptr_t)b.memory + 100, 10, REMOTE};
    struct ibv_send_wr wr = {.wr_id = 8, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED}, *bad;
    wr.bind_mw.mw = mw;
    wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
    wr.bind_mw.bind_info = info;
    if (type == IBV_MW_TYPE_1)
        OK(ibv_bind_mw(b.qp, mw, &(struct ibv_mw_bind){8, IBV_SEND_SIGNALED, info}));
    else
        OK(ibv_post_send(b.qp, &wr, &bad));
    CHECK(expect(&b, 8, IBV_WC_SUCCESS).opcode == IBV_WC_BIND_MW);
    return wr.bind_mw.rkey;
}

static void read_by(uint32_t rkey, uint32_t length, enum ibv_wc_status status)
{
    struct ibv_send_wr wr = work(IBV_WR_RDMA_READ, 7, &b, 100);
    wr.wr.rdma.rkey = rkey;
    post(&a, wr, part(&a, 0, length));
    expect(&a, 7, status);
}

static void a_window_has_bounds(void)
{
    struct ibv_mw *mw;
    join();
    fill(b.memory, 200);
    const uint32_t rkey = bind_window(IBV_MW_TYPE_1, &mw);
    CHECK(ibv_dereg_mr(b.mr) == EBUSY);
    read_by(rkey, 10, IBV_WC_SUCCESS);
    read_by(rkey, 11, IBV_WC_REM_ACCESS_ERR);
    CHECK(!memcmp(a.memory, b.memory + 100, 10) && !a.memory[10]);
    OK(ibv_dealloc_mw(mw));
    OK(ibv_dereg_mr(b.mr));
}

static void a_peer_invalidates_a_window(void)
{
    struct ibv_mw *mw;
    join();
    struct ibv_send_wr wr = work(IBV_WR_SEND_WITH_INV, 1, &b, 0);
    wr.invalidate_rkey = bind_window(IBV_MW_TYPE_2, &mw);
    read_by(wr.invalidate_rkey, 10, IBV_WC_SUCCESS);
    receive(&b, 2, part(&b, 0, 8));
    post(&a, wr, part(&a, 0, 8));
    expect(&a, 1, IBV_WC_SUCCESS);
    const struct ibv_wc wc = expect(&b, 2, IBV_WC_SUCCESS);
    CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == wr.invalidate_rkey);
    read_by(wr.invalidate_rkey, 10, IBV_WC_REM_ACCESS_ERR);
    OK(ibv_dereg_mr(b.mr));
}

static void a_window_is_invalidated_locally(void)
{
    struct ibv_mw *mw;
    join();
    struct ibv_send_wr wr = work(IBV_WR_LOCAL_INV, 1, &a, 0);
    wr.invalidate_rkey = bind_window(IBV_MW_TYPE_2, &mw);
    post(&b, wr, part(&b, 0, 0));
    CHECK(expect(&b, 1, IBV_WC_SUCCESS).opcode == IBV_WC_LOCAL_INV);
    read_by(wr.invalidate_rkey, 10, IBV_WC_REM_ACCESS_ERR);
}

static void completion_events(void)
{
    struct ibv_cq *cq;
    void *user;
    join();
    OK(ibv_req_notify_cq(b.cq, 1));
    for (int id = 0; id < 3; id++) {
        struct ibv_send_wr wr = work(IBV_WR_SEND, 0, &b, 0);
        wr.send_flags = id ? IBV_SEND_SOLICITED : 0;
        receive(&b, id, part(&b, 0, 8));
        post(&a, wr, part(&a, 0, 8));
        expect(&b, id, IBV_WC_SUCCESS);
        CHECK(is_readable(b.channel->fd, id ? PATIENCE_MS : 20) == !!id);
        if (id == 1) {
            CHECK(!ibv_get_cq_event(b.channel, &cq, &user) && cq == b.cq && user == &b);
            ibv_ack_cq_events(cq, 1);
            OK(ibv_req_notify_cq(b.cq, 0));
        }
    }
    OK(ibv_destroy_qp(b.qp));
    OK(ibv_destroy_cq(b.cq)); /* which must not wait for the event that was never read */
    CHECK(!is_readable(b.channel->fd, 0));
}

static void a_destroyed_queue_pair_lets_nothing_in(void)
{
    join();
    fill(a.memory, 8);
    post(&a, work(IBV_WR_RDMA_READ, 1, &b, 0), part(&a, 8, 8));
    expect(&a, 1, IBV_WC_SUCCESS);
    OK(ibv_destroy_qp(b.qp));
    post(&a, work(IBV_WR_RDMA_WRITE, 2, &b, 0), part(&a, 0, 8));
    if (is_managed)
        expect_cm(a.id->channel, RDMA_CM_EVENT_DISCONNECTED);
    else
        expect(&a, 2, IBV_WC_RETRY_EXC_ERR);
    CHECK(is_zero(b.memory, SIZE));
}

static void a_full_queue_is_refused(void)
{
    join();
    struct ibv_sge sge = part(&a, 0, SIZE);
    struct ibv_send_wr wr = work(IBV_WR_RDMA_WRITE, 0, &b, 0), *bad;
    wr.sg_list = &sge;
    wr.num_sge = 1;
    post(&a, work(IBV_WR_SEND, 0, &b, 0), part(&a, 0, 0)); /* it holds up all behind it */
    for (wr.wr_id = 1; !ibv_post_send(a.qp, &wr, &bad); wr.wr_id++)
        CHECK(wr.wr_id < 1000);
    receive(&b, 0, part(&b, 0, 0));
    CHECK(wr.wr_id >= 200);
    for (uint64_t id = 0; id < wr.wr_id; id++)
        expect(&a, id, IBV_WC_SUCCESS);
    read_by(b.mr->rkey, 1, IBV_WC_SUCCESS); /* so that no Write is under way when we exit */
}

/* ---- Scenarios without the connection manager ---- */

static void a_completion_means_that_the_peer_has_it(void)
{
    join();
    for (int round = 0; round < 300; round++) {
        memset(a.memory, round, 5000);
        post(&a, work(IBV_WR_RDMA_WRITE, round, &b, 0), part(&a, 0, 5000));
        struct ibv_wc wc;
        while (!ibv_poll_cq(a.cq, 1, &wc))
            continue;
        CHECK(!wc.status && !memcmp(a.memory, b.memory, 5000));
    }
}

static void the_guilty_work_is_blamed(void)
{
    join();
    struct ibv_sge sge = part(&a, 0, 8);
    struct ibv_send_wr wrs[4], *bad;
    for (int id = 0; id < 4; id++) {
        wrs[id] = work(IBV_WR_RDMA_WRITE, id, &b, id == 2 ? SIZE : 8 * id);
        wrs[id].sg_list = &sge;
        wrs[id].num_sge = 1;
        wrs[id].next = id < 3 ? &wrs[id + 1] : NULL;
    }
    OK(ibv_post_send(a.qp, wrs, &bad));
    expect(&a, 0, IBV_WC_SUCCESS);
    expect(&a, 1, IBV_WC_SUCCESS);
    expect(&a, 2, IBV_WC_REM_ACCESS_ERR);
    expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
}

static void a_send_that_waits_holds_up_nothing_else(void)
{
    join();
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 4));
    post(&a, work(IBV_WR_SEND, 2, &b, 0), part(&a, 0, 4));
    expect(&a, 1, IBV_WC_SUCCESS);
    post(&b, work(IBV_WR_RDMA_READ, 3, &a, 0), part(&b, 0, 4));
    expect(&b, 3, IBV_WC_SUCCESS);
    usleep(1200000); /* longer than one may wait under the connection manager */
    expect_nothing(&a);
    receive(&b, 4, part(&b, 0, 4));
    expect(&a, 2, IBV_WC_SUCCESS);
}

static void a_receiver_that_is_never_ready(void)
{
    join_directly(REMOTE, 2);
    post(&a, work(IBV_WR_SEND, 1, &b, 0), part(&a, 0, 4));
    expect(&a, 1, IBV_WC_RNR_RETRY_EXC_ERR);
    CHECK(state_of(&a) == IBV_QPS_ERR && state_of(&b) == IBV_QPS_RTS);
    move(&a, IBV_QPS_RESET);
    aim(a.qp, b.qp->qp_num, REMOTE, 7, PSN);
    receive(&b, 3, part(&b, 0, 4));
    post(&a, work(IBV_WR_SEND, 2, &b, 0), part(&a, 0, 4));
    expect(&a, 2, IBV_WC_SUCCESS);
}

static void access_flags(void)
{
    join_directly(IBV_ACCESS_REMOTE_READ, 7);
    fill(a.memory, 4);
    read_by(b.mr->rkey, 0, IBV_WC_SUCCESS);
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 4));
    expect(&a, 1, IBV_WC_REM_ACCESS_ERR);
    CHECK(is_zero(b.memory, 4));
}

static void a_peer_that_is_late(void)
{
    make(&a);
    make(&b);
    aim(a.qp, b.qp->qp_num, REMOTE, 7, PSN);
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 4));
    expect_nothing(&a);
    aim(b.qp, a.qp->qp_num, REMOTE, 7, PSN);
    expect(&a, 1, IBV_WC_SUCCESS);
}

static void a_wrong_psn(void)
{
    make(&a);
    make(&b);
    aim(a.qp, b.qp->qp_num, REMOTE, 7, PSN + 1);
    aim(b.qp, a.qp->qp_num, REMOTE, 7, PSN);
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 4));
    expect(&a, 1, IBV_WC_RETRY_EXC_ERR);
}

static void a_queue_pair_that_is_its_own_peer(void)
{
    make(&a);
    aim(a.qp, a.qp->qp_num, REMOTE, 7, PSN);
    fill(a.memory, 100);
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &a, 100), part(&a, 0, 100));
    expect(&a, 1, IBV_WC_SUCCESS);
    CHECK(!memcmp(a.memory, a.memory + 100, 100));
}

static void draining(void)
{
    join();
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    expect_async(&a, IBV_EVENT_SQ_DRAINED);
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 4));
    expect_nothing(&a);
    move(&a, IBV_QPS_RTS);
    expect(&a, 1, IBV_WC_SUCCESS);
}

static void a_shared_receive_queue(void)
{
    struct ibv_qp_init_attr wanted = furnish(&b, open_device());
    CHECK(wanted.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {3, 1}}));
    struct end senders[2], receivers[2] = {b, b};
    for (int id = 0; id < 3; id++) {
        struct ibv_sge sge = part(&b, 8 * id, 8);
        struct ibv_recv_wr *bad;
        OK(ibv_post_srq_recv(wanted.srq, &(struct ibv_recv_wr){id, NULL, &sge, 1}, &bad));
    }
    OK(ibv_modify_srq(wanted.srq, &(struct ibv_srq_attr){100, 0, 2}, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
    for (int index = 0; index < 2; index++) {
        make(&senders[index]);
        CHECK(wanted.recv_cq = receivers[index].cq = ibv_create_cq(b.context, 10, NULL, NULL, 0));
        CHECK(receivers[index].qp = ibv_create_qp(b.pd, &wanted));
        aim(senders[index].qp, receivers[index].qp->qp_num, 0, 7, PSN);
        aim(receivers[index].qp, senders[index].qp->qp_num, 0, 7, PSN);
    }
    for (int id = 0; id < 3; id++) {
        struct end *sender = &senders[!(id % 2)], *receiver = &receivers[!(id % 2)];
        CHECK(is_readable(b.context->async_fd, 0) == (id == 2));
        post(sender, work(IBV_WR_SEND, 0, &b, 0), part(sender, 0, 8));
        CHECK(expect(receiver, id, IBV_WC_SUCCESS).qp_num == receiver->qp->qp_num);
    }
    expect_async(&b, IBV_EVENT_SRQ_LIMIT_REACHED);
    move(&receivers[0], IBV_QPS_ERR);
    expect_async(&b, IBV_EVENT_QP_LAST_WQE_REACHED);
    CHECK(ibv_destroy_srq(wanted.srq) == EBUSY);
}

static void a_completion_queue_is_resized_and_overrun(void)
{
    struct ibv_qp_init_attr wanted = furnish(&a, open_device());
    CHECK(wanted.send_cq = a.cq = ibv_create_cq(a.context, 3, NULL, NULL, 0));
    CHECK(a.qp = ibv_create_qp(a.pd, &wanted));
    move(&a, IBV_QPS_ERR);
    for (int id = 0; id < 3; id++)
        post(&a, work(IBV_WR_SEND, id, &a, 0), part(&a, 0, 0));
    expect(&a, 0, IBV_WC_WR_FLUSH_ERR);
    CHECK(ibv_resize_cq(a.cq, 1) == EINVAL && !ibv_resize_cq(a.cq, 7));
    expect(&a, 1, IBV_WC_WR_FLUSH_ERR);
    for (int id = 3; id < 10; id++)
        post(&a, work(IBV_WR_SEND, id, &a, 0), part(&a, 0, 0));
    expect_async(&a, IBV_EVENT_CQ_ERR);
    expect(&a, 2, IBV_WC_WR_FLUSH_ERR);
}

static void a_send_waits_for_a_queue_pair_that_is_destroyed(void)
{
    join();
    post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 8));
    expect(&a, 1, IBV_WC_SUCCESS);
    post(&a, work(IBV_WR_SEND, 2, &b, 0), part(&a, 0, 8));
    expect_nothing(&a);
    OK(ibv_destroy_qp(b.qp));
    expect(&a, 2, IBV_WC_RETRY_EXC_ERR);
}

/* Whichever comes first, the two sides must agree on whether it has arrived. */
static void a_send_races_a_failure(void)
{
    struct ibv_wc sent, received;
    for (int child = 0; child < 60; child++) { /* so many keep the supervisor's turns full */
        if (fork())
            continue;
        join();
        post(&a, work(IBV_WR_RDMA_WRITE, 1, &b, 0), part(&a, 0, 8));
        expect(&a, 1, IBV_WC_SUCCESS);
        receive(&b, 2, part(&b, 0, 8));
        post(&a, work(IBV_WR_SEND, 3, &b, 0), part(&a, 0, 8));
        for (int turn = 0; turn < child % 4; turn++)
            state_of(&b);
        move(&b, IBV_QPS_ERR);
        CHECK(ibv_poll_cq(b.cq, 1, &received));
        while (!ibv_poll_cq(a.cq, 1, &sent))
            usleep(1000);
        CHECK(sent.status || !received.status);
        exit(0);
    }
    for (int status; wait(&status) > 0;)
        OK(status);
}

static void what_is_refused(void)
{
    struct ibv_qp_init_attr wanted = furnish(&a, open_device());
    struct rdma_cm_id *id;
    wanted.qp_type = IBV_QPT_UD;
    for (int time = 0; time < 2; time++)
        CHECK(!ibv_create_qp(a.pd, &wanted) && errno == EOPNOTSUPP);
    CHECK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_UDP) && errno == EOPNOTSUPP);
    wanted.qp_type = IBV_QPT_RC;
    CHECK(a.qp = ibv_create_qp(a.pd, &wanted));
    CHECK(ibv_attach_mcast(a.qp, &(union ibv_gid){{0xFF}}, 0) == EOPNOTSUPP);
    CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){IBV_QPS_RTS}, IBV_QP_STATE) == EINVAL);
    CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){IBV_QPS_INIT}, IBV_QP_STATE) == EINVAL);
    CHECK(ibv_dealloc_pd(a.pd) == EBUSY && ibv_destroy_cq(a.cq) == EBUSY);
    OK(mprotect(a.memory + SIZE, 4096, PROT_READ));
    OK(munmap(a.memory + SIZE + 8192, 4096));
    CHECK(!ibv_reg_mr(a.pd, a.memory, SIZE + 1, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
    CHECK(ibv_reg_mr(a.pd, a.memory, SIZE + 8192, IBV_ACCESS_REMOTE_READ));
    CHECK(!ibv_reg_mr(a.pd, a.memory, SIZE + 8193, IBV_ACCESS_REMOTE_READ) && errno == EFAULT);
    CHECK(!ibv_reg_mr(a.pd, a.memory, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
}

static void *transfer_and_exit(void *unused)
{
    usleep(50000);
    transfers();
    exit(0);
}

static void the_first_thread_has_exited(void)
{
    OK(pthread_create(&(pthread_t){0}, NULL, transfer_and_exit, NULL));
    pthread_exit(NULL);
}

static void unreachable_memory(void)
{
    OK(prctl(PR_SET_DUMPABLE, 0));
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    CHECK(pd && !ibv_reg_mr(pd, &a, 8, 0) && errno == EACCES);
}

static void scribble_on_rings(void)
{
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (size_t start, stop; fgets(line, sizeof line, maps);)
        if (strstr(line, "iwarp ring") && sscanf(line, "%zx-%zx", &start, &stop) == 2 && ++count)
            for (uint32_t *word = (uint32_t *)start; word < (uint32_t *)stop; word++)
                *word = rand() % 3 ? rand() % 12 : (uint32_t)rand() << 1;
    CHECK(count >= 6);
    fclose(maps);
}

static void ring_doorbell(struct end *end)
{
    const uint32_t command[8] = {28, 8, 0, 0, end->qp->handle};
    CHECK(write(end->context->cmd_fd, command, sizeof command) == sizeof command);
}

static void a_scribbler_harms_only_itself(void)
{
    int status;
    for (int round = 0; round < 12; round++) {
        if (!fork()) {
            srand(round);
            join();
            post(&a, work(IBV_WR_SEND, 0, &b, 0), part(&a, 0, 8));
            for (int time = 0; time < 5; time++) {
                scribble_on_rings();
                ring_doorbell(&a);
                ring_doorbell(&b);
                usleep(2000);
                state_of(&a);
            }
            uint32_t junk[64];
            for (uint32_t command = 0; command < 128; command++) {
                for (int index = 0; index < 64; index++)
                    junk[index] = rand() % 2 ? rand() % 8 : rand();
                junk[0] = command % 64 | (command / 64) << 31;
                junk[1] = junk[6] = 0; /* it has no room for a response */
                junk[4] &= command < 64 ? ~0u : 0;
                CHECK(write(a.context->cmd_fd, junk, 4 + rand() % 250) > 0 || errno != EIO);
            }
            exit(!is_zero(a.memory + SIZE, SIZE) || !is_zero(b.memory + SIZE, SIZE));
        }
        CHECK(wait(&status) > 0 && !status);
    }
    transfers();
}

/* ---- Scenarios with the connection manager ---- */

static void completions_come_before_the_disconnection(void)
{
    struct ibv_wc wcs[101];
    join();
    for (int id = 0; id <= 100; id++)
        receive(&b, id, part(&b, 0, 5000));
    for (int id = 0; id < 100; id++)
        post(&a, work(IBV_WR_SEND, id, &b, 0), part(&a, 0, 5000));
    OK(rdma_disconnect(a.id));
    expect_cm(b.id->channel, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(ibv_poll_cq(b.cq, 101, wcs) == 101);
    CHECK(wcs[99].status == IBV_WC_SUCCESS && wcs[100].status == IBV_WC_WR_FLUSH_ERR);
    expect_cm(a.id->channel, RDMA_CM_EVENT_DISCONNECTED);
    OK(rdma_disconnect(b.id));
    CHECK(!is_readable(b.id->channel->fd, 20));
}

static void the_server_speaks_first(void)
{
    struct rdma_cm_id *listener = bound_id();
    OK(rdma_listen(listener, 1));
    dial(listener);
    receive(&a, 1, part(&a, 0, 8));
    answer(listener);
    post(&b, work(IBV_WR_SEND, 2, &a, 0), part(&b, 0, 8));
    expect(&a, 1, IBV_WC_SUCCESS);
}

static void early_work_fails(void)
{
    struct rdma_cm_id *listener = bound_id();
    OK(rdma_listen(listener, 1));
    dial(listener);
    post(&a, work(IBV_WR_SEND, 1, &a, 0), part(&a, SIZE, 8));
    answer(listener);
    expect(&a, 1, IBV_WC_LOC_PROT_ERR);
    expect_cm(a.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_cm(a.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void the_server_fails_before_the_client_is_ready(void)
{
    struct rdma_cm_id *listener = bound_id();
    OK(rdma_listen(listener, 1));
    dial(listener);
    expect_cm(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    b.id = last.event.id;
    struct ibv_qp_init_attr wanted = furnish(&b, b.id->verbs);
    OK(rdma_create_qp(b.id, b.pd, &wanted));
    b.qp = b.id->qp;
    post(&b, work(IBV_WR_SEND, 1, &b, 0), part(&b, SIZE, 8));
    OK(rdma_accept(b.id, NULL));
    expect(&b, 1, IBV_WC_LOC_PROT_ERR);
    expect_cm(b.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_cm(b.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void a_send_with_no_receive(void)
{
    join();
    post(&a, work(IBV_WR_SEND, 1, &b, 0), part(&a, 0, 8));
    expect_cm(a.id->channel, RDMA_CM_EVENT_DISCONNECTED);
    expect_cm(b.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void rejection_and_refusal(void)
{
    struct rdma_cm_id *listener = bound_id();
    CHECK(rdma_bind_addr(new_id(), rdma_get_local_addr(listener)) && errno == EADDRINUSE);
    dial(listener);
    expect_cm(a.id->channel, RDMA_CM_EVENT_REJECTED);
    CHECK(last.event.status == -ECONNREFUSED);
    OK(rdma_listen(listener, 1));
    dial(listener);
    expect_cm(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(last.event.param.conn.responder_resources == 5 && last.event.param.conn.initiator_depth == 2);
    OK(rdma_reject(last.event.id, "busy", 4));
    OK(rdma_destroy_id(last.event.id));
    expect_cm(a.id->channel, RDMA_CM_EVENT_REJECTED);
    CHECK(last.event.param.conn.private_data_len == 4 && !memcmp(last.private_data, "busy", 4));

    dial(listener);
    struct rdma_event_channel *channel = listener->channel;
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    OK(rdma_destroy_id(listener)); /* with the request unread */
    CHECK(!is_readable(channel->fd, 0));
    expect_cm(a.id->channel, RDMA_CM_EVENT_REJECTED);
}

static void a_process_dies(void)
{
    struct rdma_cm_id *listener = bound_id();
    OK(rdma_listen(listener, 1));
    if (!fork()) {
        dial(listener);
        expect_cm(a.id->channel, RDMA_CM_EVENT_ESTABLISHED);
        strcpy(a.memory, "last");
        post(&a, work(IBV_WR_SEND, 1, &a, 0), part(&a, 0, 4));
        expect(&a, 1, IBV_WC_SUCCESS);
        execl("/bin/true", "true", NULL); /* which closes its channel, and not the parent's */
    }
    answer(listener);
    receive(&b, 2, part(&b, 0, 8));
    expect_cm(b.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_cm(b.id->channel, RDMA_CM_EVENT_DISCONNECTED);
    expect(&b, 2, IBV_WC_SUCCESS);
    CHECK(!strcmp(b.memory, "last"));
}

static void ignore(int number) {}

static void *wait_for_cm_event(void *channel)
{
    struct rdma_cm_event *event;
    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void waits_can_be_broken(void)
{
    struct rdma_cm_event *event;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct ibv_cq *cq;
    void *result;
    furnish(&a, open_device());
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    ualarm(20000, 20000);
    CHECK(rdma_get_cm_event(channel, &event) && errno == EINTR);
    CHECK(ibv_get_cq_event(a.channel, &cq, &result) && errno == EINTR);
    ualarm(0, 0);
    pthread_t thread;
    OK(pthread_create(&thread, NULL, wait_for_cm_event, channel));
    usleep(20000);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    CHECK(rdma_get_cm_event(channel, &event) && errno == EAGAIN);
}

/* ---- For tests that look on from outside ---- */

static void stay(void)
{
    transfers();
    printf("%s\n", getenv("IWARP_DEVICE"));
    fflush(stdout);
    getchar();
}

static void become_a_daemon(void)
{
    struct ibv_context *context = open_device();
    OK(daemon(1, 1));
    getchar();
    furnish(&a, context);
    transfers();
    puts("it worked");
}

#define SCENARIO(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} scenarios[] = {
    SCENARIO(transfers), SCENARIO(lists_and_inline_data), SCENARIO(immediate_data), SCENARIO(atomics),
    SCENARIO(a_wrong_lkey), SCENARIO(a_read_with_a_wrong_rkey), SCENARIO(a_write_past_the_region),
    SCENARIO(a_region_that_has_gone), SCENARIO(memory_that_has_gone), SCENARIO(too_long_a_send),
    SCENARIO(a_receive_with_a_wrong_lkey), SCENARIO(nothing_overtakes_a_send_that_waits),
    SCENARIO(a_window_has_bounds), SCENARIO(a_peer_invalidates_a_window),
    SCENARIO(a_window_is_invalidated_locally), SCENARIO(completion_events),
    SCENARIO(a_destroyed_queue_pair_lets_nothing_in), SCENARIO(a_full_queue_is_refused),
    SCENARIO(a_completion_means_that_the_peer_has_it), SCENARIO(the_guilty_work_is_blamed),
    SCENARIO(a_send_that_waits_holds_up_nothing_else), SCENARIO(a_receiver_that_is_never_ready),
    SCENARIO(access_flags), SCENARIO(a_peer_that_is_late), SCENARIO(a_wrong_psn),
    SCENARIO(a_queue_pair_that_is_its_own_peer), SCENARIO(draining), SCENARIO(a_shared_receive_queue),
    SCENARIO(a_completion_queue_is_resized_and_overrun), SCENARIO(what_is_refused),
    SCENARIO(the_first_thread_has_exited), SCENARIO(unreachable_memory), SCENARIO(a_scribbler_harms_only_itself),
    SCENARIO(completions_come_before_the_disconnection), SCENARIO(the_server_speaks_first),
    SCENARIO(a_send_with_no_receive), SCENARIO(rejection_and_refusal), SCENARIO(a_process_dies),
    SCENARIO(waits_can_be_broken), SCENARIO(stay), SCENARIO(become_a_daemon),
    SCENARIO(a_send_waits_for_a_queue_pair_that_is_destroyed), SCENARIO(a_send_races_a_failure),
    SCENARIO(early_work_fails), SCENARIO(the_server_fails_before_the_client_is_ready),
};

/* scenarios NAME [HOST]: with a host, it uses the connection manager. */
int main(int count, char **arguments)
{
    if ((is_managed = count > 2))
        host = arguments[2];
    for (size_t index = 0; index < sizeof scenarios / sizeof *scenarios; index++)
        if (!strcmp(arguments[1], scenarios[index].name))
            return scenarios[index].run(), 0;
    return 2;
}
