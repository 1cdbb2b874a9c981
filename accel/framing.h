/* The loops that run for each FPDU (RFC 5044 section 4).
 *
 * They know the layout of an FPDU, and where a DDP header keeps its flags and offset
 * (RFC 5041 section 4). What a header may say is for Python to judge.
 */
#ifndef IWARP_FRAMING_H
#define IWARP_FRAMING_H

#include "crc32c.h"

enum { LENGTH_SIZE = 2, TAGGED_HEADER = 14, UNTAGGED_HEADER = 18, MAX_ULPDU = 0xFFFF };
enum { T_FLAG = 0x80, L_FLAG = 0x40 };

/* A phase is a position in the stream modulo 512, a multiple of 4; or else NO_MARKERS. */
enum { MARKER_INTERVAL = 512, NO_MARKERS = -1 };

/* The numbers are MPA's own error codes (RFC 5044 section 8). */
enum fault { INCOMPLETE = -1, SOUND = 0, BAD_CRC = 2, BAD_MARKER = 3 };

/* All or the next part of one DDP message. */
struct message {
    const uint8_t *header; /* that of the first segment, with the L flag of the last */
    size_t header_size;    /* 0 frames the payload as one bare ULPDU */
    const uint8_t *payload;
    size_t size;
    size_t room; /* payload octets in a full segment */
};

/* Consecutive FPDUs that hold contiguous segments of one DDP message. */
struct run {
    uint8_t header[UNTAGGED_HEADER]; /* that of the first segment, with the L flag of the last */
    size_t header_size;              /* less than a header's if the ULPDU is too short for one */
    size_t wire_size, payload_size, count;
};

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
int phase_after(int phase, size_t size);

/* A null `crc` means that CRCs are off. */

size_t framed_size(const struct message *message, int phase);
void frame(const struct message *message, int phase, const struct crc_kernel *crc, uint8_t *out);
/* Writes what goes before one FPDU's payload, then what goes after it. There are no markers. */
void frame_ends(const struct message *fpdu, const struct crc_kernel *crc, uint8_t *out);

/* Checks the first FPDU. Unless that is INCOMPLETE, `run` describes it. */
enum fault run_begin(struct run *run, const uint8_t *data, size_t size, int phase,
                     const struct crc_kernel *crc);
bool run_is_open(const struct run *run);
/* Adds the sound FPDUs that follow and continue the run. Takes the arguments of run_begin. */
void run_extend(struct run *run, const uint8_t *data, size_t size, int phase,
                const struct crc_kernel *crc);

/* Copies the payload of whole FPDUs, less its first `skip` octets, until `out` is full.
 * Returns the number of octets copied. Stays in bounds whatever `data` holds. */
size_t place(const uint8_t *data, size_t size, int phase, size_t skip, uint8_t *out, size_t room);

#endif
