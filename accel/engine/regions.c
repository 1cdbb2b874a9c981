/* The memory that STags open to peers, as Python has registered it. Any thread may use this.
 *
 * The table's lock is held only to look an STag up. A copy announces itself on its own region, so
 * that withdrawing one region never waits for copies in another.
 */
#include <sched.h>

#include "engine.h"

enum { BUCKETS = 1 << 14 };

static struct region *buckets[BUCKETS];
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

/* Most STags are random, but many domains may each have chosen the same one. */
static struct region **bucket(long long domain, uint32_t stag)
{
    return &buckets[(stag ^ (unsigned long long)domain >> 6) % BUCKETS];
}

void region_add(struct region *region)
{
    region->valid = true;
    pthread_mutex_lock(&table_lock);
    struct region **first = bucket(region->domain, region->stag);
    region->next = *first;
    *first = region;
    pthread_mutex_unlock(&table_lock);
}

/* No copy begins after this. Returns whether one may still be under way. */
bool region_withdraw(struct region *region)
{
    region->valid = false;
    pthread_mutex_lock(&table_lock);
    struct region **link = bucket(region->domain, region->stag);
    while (*link && *link != region)
        link = &(*link)->next;
    if (*link)
        *link = region->next;
    pthread_mutex_unlock(&table_lock);
    return region->copying > 0;
}

/* A copy is of one record at most, and never waits for a peer. */
void region_await_copies(struct region *region)
{
    while (region->copying > 0)
        sched_yield();
}

/* The registration that an STag now names for this stream. Give it to `region_drop`. */
struct region *region_find(const struct qp *qp, uint32_t stag)
{
    pthread_mutex_lock(&table_lock);
    struct region *region = *bucket(qp->domain, stag);
    while (region && !(region->stag == stag && region->domain == qp->domain && region->valid))
        region = region->next;
    if (region && region->stream && region->stream != qp->stream)
        region = NULL;
    if (region)
        region->references++;
    pthread_mutex_unlock(&table_lock);
    return region;
}

void region_drop(struct region *region)
{
    if (region && --region->references == 0)
        free(region);
}

/* RFC 5041 section 7.1 */
bool region_allows(const struct qp *qp, const struct region *region, enum right right, uint64_t at,
                   uint64_t size)
{
    return region && region->rights[right] && qp->rights[right] && at >= region->offset &&
           size <= region->size && at - region->offset <= region->size - size;
}

/* If this returns true, the memory may be touched until `region_leave`. */
bool region_enter(struct region *region)
{
    region->copying++;
    if (region->valid)
        return true;
    region_leave(region);
    return false;
}

void region_leave(struct region *region)
{
    region->copying--;
}

void regions_before_fork(void)
{
    pthread_mutex_lock(&table_lock);
    pthread_mutex_lock(&atomic_lock);
}

void regions_after_fork(bool in_child)
{
    for (size_t index = 0; in_child && index < BUCKETS; index++)
        for (struct region *region = buckets[index]; region; region = region->next)
            region->copying = 0; /* the threads that were copying are not here */
    pthread_mutex_unlock(&atomic_lock);
    pthread_mutex_unlock(&table_lock);
}
