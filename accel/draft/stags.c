#include "stags.h"

#include <pthread.h>

enum { BUCKETS = 1 << 14 }; /* STags are random, so their low bits spread them */

static struct region *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;

void table_lock(void) { pthread_mutex_lock(&lock); }
void table_unlock(void) { pthread_mutex_unlock(&lock); }

/* The threads that were using regions are not in the child. */
void table_after_fork(void)
{
    for (size_t bucket = 0; bucket < BUCKETS; bucket++)
        for (struct region *region = buckets[bucket]; region; region = region->next)
            region->users = 0;
    pthread_cond_init(&released, NULL);
    table_unlock();
}

void region_add(struct region *region)
{
    table_lock();
    region->valid = true;
    region->next = buckets[region->stag % BUCKETS];
    buckets[region->stag % BUCKETS] = region;
    table_unlock();
}

void region_remove(struct region *region)
{
    table_lock();
    region->valid = false;
    while (region->users)
        pthread_cond_wait(&released, &lock);
    struct region **link = &buckets[region->stag % BUCKETS];
    while (*link && *link != region)
        link = &(*link)->next;
    if (*link)
        *link = region->next;
    table_unlock();
}

static struct region *find(struct owner user, uint32_t stag)
{
    struct region *region = buckets[stag % BUCKETS];
    while (region && !(region->stag == stag && region->valid))
        region = region->next;
    const bool is_open = region && region->owner.domain == user.domain &&
                         (!region->owner.stream || region->owner.stream == user.stream);
    return is_open ? region : NULL;
}

struct region *region_hold(struct owner user, uint32_t stag, unsigned right, uint64_t offset,
                           uint64_t length)
{
    table_lock();
    struct region *region = find(user, stag);
    const bool allowed = region && region->rights & right && offset >= region->offset &&
                         length <= region->size && offset - region->offset <= region->size - length;
    if (allowed)
        region->users++;
    table_unlock();
    return allowed ? region : NULL;
}

void region_release(struct region *region)
{
    table_lock();
    if (!--region->users && !region->valid)
        pthread_cond_broadcast(&released);
    table_unlock();
}

bool region_invalidate(struct owner user, uint32_t stag)
{
    table_lock();
    struct region *region = find(user, stag);
    const bool allowed = region && region->rights && region->owner.stream;
    if (allowed)
        region->valid = false;
    table_unlock();
    return allowed;
}
