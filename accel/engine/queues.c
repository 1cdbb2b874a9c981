/* Completion queues and receive queues. Connections may share them, so each has its own lock. */
#include <sys/eventfd.h>

#include "engine.h"

/* Work takes its place when it is posted, so that the queue cannot overflow. */
bool cq_reserve(struct cq *cq, long count)
{
    if (atomic_fetch_add(&cq->reserved, count) + count <= cq->depth && !cq->closed)
        return true;
    cq->reserved -= count;
    return false;
}

static bool solicits(const struct work *work)
{
    return work->error || (work->is_receive && operations[work->opcode].solicits);
}

/* Returns whether someone has asked to be told. */
bool cq_push(struct cq *cq, struct work *work, bool first)
{
    pthread_mutex_lock(&cq->lock);
    if (first)
        list_push_front(&cq->completions, work);
    else
        list_push(&cq->completions, work);
    atomic_fetch_add(&cq->solicited, solicits(work));
    if (++cq->count == 1 && cq->wake_fd >= 0)
        eventfd_write(cq->wake_fd, 1);
    pthread_mutex_unlock(&cq->lock);
    return cq->armed && atomic_exchange(&cq->armed, false);
}

/* The oldest completion, or if an `id` is given, the oldest that has it. */
struct work *cq_pop(struct cq *cq, const void *id)
{
    pthread_mutex_lock(&cq->lock);
    struct work *work = cq->completions.head;
    while (work && id && work->python.id != id)
        work = work->next;
    if (work) {
        list_remove(&cq->completions, work);
        atomic_fetch_sub(&cq->solicited, solicits(work));
        if (--cq->count == 0 && cq->wake_fd >= 0)
            eventfd_read(cq->wake_fd, &(eventfd_t){0});
    }
    pthread_mutex_unlock(&cq->lock);
    return work;
}

/* Takes unsignalled work that has succeeded, and frees its place. */
void cq_spend(struct cq *cq, struct work *work)
{
    pthread_mutex_lock(&cq->lock);
    list_push(&cq->spent, work);
    cq->unpinning++;
    pthread_mutex_unlock(&cq->lock);
    cq->reserved--;
}

/* Returns whether there was a receive. One of a ring's is for the caller to make. */
bool rq_take(struct rq *rq, struct work **work)
{
    pthread_mutex_lock(&rq->lock);
    *work = list_pop(&rq->posted);
    const bool has_credit = rq->credits > 0 && !rq->closed;
    if (has_credit)
        rq->credits--;
    pthread_mutex_unlock(&rq->lock);
    return *work || has_credit;
}

void rq_repost(struct rq *rq)
{
    pthread_mutex_lock(&rq->lock);
    rq->credits++;
    pthread_mutex_unlock(&rq->lock);
}
