/* The memory that STags open to peers, as Python has registered it. Any thread may use this. */
#ifndef IWARP_STAGS_H
#define IWARP_STAGS_H

#include "framing.h"

enum { REMOTE_READ = 1, REMOTE_WRITE = 2 };

/* A stream and its protection domain, by number. Stream 0 stands for all of the domain's. */
struct owner {
    unsigned long long domain, stream;
};

struct region {
    struct region *next;
    struct owner owner;
    unsigned stag, rights, users;
    _Atomic bool valid;
    unsigned long long offset, size;
    uint8_t *base;
};

/* One lock guards the table and every queue of posted receives. Nothing is copied under it. */
void table_lock(void);
void table_unlock(void);
void table_after_fork(void);

void region_add(struct region *region);
/* Returns once no thread is using the region. */
void region_remove(struct region *region);
/* Finds a region if the access passes every check of RFC 5041 section 7.1, and holds it. */
struct region *region_hold(struct owner user, uint32_t stag, unsigned right, uint64_t offset,
                           uint64_t length);
void region_release(struct region *region);
/* Only an STag that is open to one stream alone may go (RFC 5040 section 8.1.1, rule 7). */
bool region_invalidate(struct owner user, uint32_t stag);

#endif
