/* Work, lists of it, and its buffers. */
#include "engine.h"

const struct operation operations[OPCODES] = {
    [WRITE] = {TAGGED},
    [READ_REQUEST] = {REQUEST_QUEUE},
    [READ_RESPONSE] = {TAGGED},
    [SEND] = {SEND_QUEUE},
    [SEND_INV] = {SEND_QUEUE, .invalidates = true},
    [SEND_SE] = {SEND_QUEUE, .solicits = true},
    [SEND_SE_INV] = {SEND_QUEUE, .solicits = true, .invalidates = true},
    [TERMINATE] = {TERMINATE_QUEUE},
    [IMMEDIATE] = {SEND_QUEUE},
    [IMMEDIATE_SE] = {SEND_QUEUE, .solicits = true},
    [ATOMIC_REQUEST] = {REQUEST_QUEUE},
    [ATOMIC_RESPONSE] = {RESPONSE_QUEUE},
};

uint64_t get_number(const uint8_t *at, size_t size)
{
    uint64_t value = 0;
    for (size_t index = 0; index < size; index++)
        value = value << 8 | at[index];
    return value;
}

/* Returns where the next field goes. */
uint8_t *put_number(uint8_t *at, size_t size, uint64_t value)
{
    for (size_t index = size; index > 0; index--, value >>= 8)
        at[index - 1] = (uint8_t)value;
    return at + size;
}

struct work *work_new(enum opcode opcode)
{
    struct work *work = malloc(sizeof *work);
    if (work)
        *work = (struct work){.opcode = opcode};
    return work;
}

void work_free(struct work *work)
{
    if (work)
        free(work->buffers.allocated);
    free(work);
}

void list_push(struct list *list, struct work *work)
{
    work->next = NULL;
    if (list->head)
        list->tail->next = work;
    else
        list->head = work;
    list->tail = work;
    list->count++;
}

void list_push_front(struct list *list, struct work *work)
{
    if (!list->head)
        list->tail = work;
    work->next = list->head;
    list->head = work;
    list->count++;
}

struct work *list_pop(struct list *list)
{
    struct work *work = list->head;
    if (work)
        list_remove(list, work);
    return work;
}

void list_remove(struct list *list, struct work *work)
{
    struct work **link = &list->head, *before = NULL;
    while (*link != work) {
        before = *link;
        link = &before->next;
    }
    *link = work->next;
    if (list->tail == work)
        list->tail = before;
    list->count--;
}

void list_free(struct list *list)
{
    while (list->head)
        work_free(list_pop(list));
}

void cursor_set(struct cursor *cursor, void *data, size_t size)
{
    cursor->only = (struct iovec){data, size};
    cursor->piece = &cursor->only;
}

/* The next octets that lie together. There must be some left. */
struct iovec cursor_peek(struct cursor *cursor)
{
    while (!cursor->piece->iov_len)
        cursor->piece++;
    return *cursor->piece;
}

/* Passes over some of what `cursor_peek` gave. */
void cursor_skip(struct cursor *cursor, size_t size)
{
    cursor->piece->iov_base = (uint8_t *)cursor->piece->iov_base + size;
    cursor->piece->iov_len -= size;
}

void cursor_gather(struct cursor *cursor, uint8_t *out, size_t size)
{
    for (size_t done = 0; done < size;) {
        const struct iovec next = cursor_peek(cursor);
        const size_t part = least(next.iov_len, size - done);
        memcpy(out + done, next.iov_base, part);
        cursor_skip(cursor, part);
        done += part;
    }
}
