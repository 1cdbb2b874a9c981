/* The memory that STags open to peers, as Python has registered it. Any thread may use this. */
#include "qp.h"

enum { BUCKETS = 1 << 14 };

static struct region *buckets[BUCKETS];
/* A copy holds it for reading. So once a region has been removed, nothing touches its memory. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;

void table_lock(void) { pthread_rwlock_wrlock(&lock); }
void table_unlock(void) { pthread_rwlock_unlock(&lock); }
void table_after_fork(void) { pthread_rwlock_init(&lock, NULL); }

/* Most STags are random, but many domains may each have chosen the same one. */
static struct region **bucket(long long domain, uint32_t stag)
{
    return &buckets[(stag ^ (unsigned long long)domain >> 6) % BUCKETS];
}

void region_add(struct region *region)
{
    table_lock();
    region->valid = true;
    struct region **first = bucket(region->domain, region->stag);
    region->next = *first;
    *first = region;
    table_unlock();
}

void region_remove(struct region *region)
{
    table_lock();
    region->valid = false;
    struct region **link = bucket(region->domain, region->stag);
    while (*link && *link != region)
        link = &(*link)->next;
    *link = *link ? region->next : NULL;
    table_unlock();
}

/* Takes the lock. */
static struct region *find(const struct qp *qp, uint32_t stag)
{
    pthread_rwlock_rdlock(&lock);
    struct region *region = *bucket(qp->n.domain, stag);
    while (region && !(region->stag == stag && region->domain == qp->n.domain && region->valid))
        region = region->next;
    return region && (!region->stream || region->stream == qp->n.stream) ? region : NULL;
}

/* Returns the memory if the access passes every check of RFC 5041 section 7.1. Either way, the
 * caller must then unlock the table. */
uint8_t *region_hold(const struct qp *qp, uint32_t stag, unsigned right, uint64_t at, size_t size)
{
    const struct region *region = find(qp, stag);
    const bool allowed = region && region->rights & right && at >= region->offset &&
                         size <= region->size && at - region->offset <= region->size - size;
    return allowed ? region->base + (at - region->offset) : NULL;
}

/* Only an STag that is open to one stream alone may go (RFC 5040 section 8.1.1, rule 7). */
bool region_invalidate(const struct qp *qp, uint32_t stag)
{
    struct region *region = find(qp, stag);
    const bool allowed = region && region->rights && region->stream;
    if (allowed)
        region->valid = false;
    table_unlock();
    return allowed;
}
