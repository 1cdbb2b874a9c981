/* The octets of a region, which lie in our own memory or in a file. It follows ddp/_spans.py.
 *
 * `at` counts from the region's start, and the caller has entered the region. A file can fail, as
 * /proc/PID/mem does once its process has gone.
 */
#include <unistd.h>

#include "engine.h"

enum { LAST_OCTETS = 8 };

/* One for all STags, since two may cover the same memory (RFC 7306 section 5.3). */
pthread_mutex_t atomic_lock = PTHREAD_MUTEX_INITIALIZER;

static bool load(const struct region *region, uint64_t at, void *out, size_t size)
{
    if (region->fd >= 0)
        return pread(region->fd, out, size, (off_t)(region->position + at)) == (ssize_t)size;
    memcpy(out, region->base + at, size);
    return true;
}

static bool store(const struct region *region, uint64_t at, const void *data, size_t size)
{
    if (region->fd >= 0)
        return pwrite(region->fd, data, size, (off_t)(region->position + at)) == (ssize_t)size;
    memcpy(region->base + at, data, size);
    return true;
}

/* It is never inlined, so that only those who use a file need so much stack. */
__attribute__((noinline)) static bool place_in_file(const struct region *region, uint64_t at,
                                                    const struct input *in, size_t start, size_t stop)
{
    uint8_t buffer[64 * 1024];
    for (size_t part; start < stop; start += part) {
        part = copy_payload(in, start, buffer, least(stop - start, sizeof buffer));
        if (!store(region, at + start, buffer, part))
            return false;
    }
    return true;
}

static bool place_part(const struct region *region, uint64_t at, const struct input *in,
                       size_t start, size_t stop)
{
    if (region->fd >= 0)
        return place_in_file(region, at, in, start, stop);
    copy_payload(in, start, region->base + at + start, stop - start);
    return true;
}

/* Programs watch a Write's last octets, though RFC 5040 promises no order. So those go last. */
bool region_place(const struct region *region, uint64_t at, const struct input *in)
{
    const size_t most = in->size - (in->last ? least(in->size, LAST_OCTETS) : 0);
    if (!place_part(region, at, in, 0, most))
        return false;
    atomic_thread_fence(memory_order_release);
    return place_part(region, at, in, most, in->size);
}

/* Returns where the octets are, which for a file is in `room`. */
const uint8_t *region_fetch(const struct region *region, uint64_t at, size_t size, uint8_t *room)
{
    if (region->fd < 0)
        return region->base + at;
    return load(region, at, room, size) ? room : NULL;
}

/* Says what the word was, and stores `desired` if that was `expected`. The word need not be
 * aligned, since only its tagged offset has to be. */
bool region_compare_swap(const struct region *region, uint64_t at, uint64_t expected,
                         uint64_t desired, uint64_t *found)
{
    pthread_mutex_lock(&atomic_lock);
    bool sound = load(region, at, found, sizeof *found);
    if (sound && *found == expected && desired != expected)
        sound = store(region, at, &desired, sizeof desired);
    pthread_mutex_unlock(&atomic_lock);
    return sound;
}
