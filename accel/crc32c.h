/* CRC32c, the checksum of RFC 5044 section 4.4, with one kernel for each kind of CPU. */
#ifndef IWARP_CRC32C_H
#define IWARP_CRC32C_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Both functions take and return the raw register: the caller inverts it before and after. */
struct crc_kernel {
    const char *name;
    bool (*usable)(void);
    uint32_t (*sum)(uint32_t crc, const uint8_t *data, size_t size);
    /* Sums the very octets that it stores, even if another thread is changing `data`. */
    uint32_t (*copy)(uint32_t crc, const uint8_t *data, size_t size, uint8_t *out);
};

/* Fastest first. The last one runs anywhere, and a null name follows it. */
extern const struct crc_kernel crc_kernels[];

/* Fills the tables, and returns the fastest kernel that this CPU can run. */
const struct crc_kernel *crc_init(void);

#endif
