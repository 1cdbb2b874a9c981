#include "framing.h"

#include <string.h>

enum { CRC_SIZE = 4, MARKER_SIZE = 4, STRETCH = MARKER_INTERVAL - MARKER_SIZE };

static size_t get16(const uint8_t *at) { return (size_t)at[0] << 8 | at[1]; }

static void put16(uint8_t *at, size_t value)
{
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

/* ---- Where things lie. "Plain" sizes and positions do not count markers. ---- */

static size_t plain_size(size_t ulpdu) { return ((LENGTH_SIZE + ulpdu + 3) & ~(size_t)3) + CRC_SIZE; }

/* The distance to the next marker, which is 0 if one comes first. */
static size_t gap(int phase) { return (size_t)(MARKER_INTERVAL - phase) % MARKER_INTERVAL; }

/* The stream octets that so many plain ones take up. A marker belongs to what follows it. */
static size_t marked_size(size_t plain, int phase)
{
    if (phase == NO_MARKERS || plain <= gap(phase))
        return plain;
    return plain + MARKER_SIZE * ((plain - gap(phase) + STRETCH - 1) / STRETCH);
}

int phase_after(int phase, size_t size)
{
    return phase == NO_MARKERS ? phase : (int)(((size_t)phase + size) % MARKER_INTERVAL);
}

static size_t length_field(int phase) { return phase == 0 ? MARKER_SIZE : 0; }

/* What the marker at this position of an FPDU points back by (RFC 5044 section 4.3). */
static size_t fpduptr(size_t position, int phase)
{
    return position ? (position - length_field(phase)) & 0xFFFF : 0;
}

/* Copies between plain octets and their places in an FPDU, stepping over the markers. */
static inline void transfer(uint8_t *fpdu, int phase, size_t from, uint8_t *plain, size_t size,
                            bool inward)
{
    size_t at = marked_size(from + 1, phase) - 1;
    size_t piece = phase == NO_MARKERS ? size : gap(phase_after(phase, at));
    for (; size; piece = STRETCH) {
        piece = least(piece, size);
        /* For memcpy of a bounded size, compilers inline a string instruction that is slower. */
        memmove(inward ? fpdu + at : plain, inward ? plain : fpdu + at, piece);
        at += piece + MARKER_SIZE;
        plain += piece;
        size -= piece;
    }
}

static void put(uint8_t *fpdu, int phase, size_t from, const uint8_t *plain, size_t size)
{
    transfer(fpdu, phase, from, (uint8_t *)plain, size, true);
}

static void get(const uint8_t *fpdu, int phase, size_t from, uint8_t *plain, size_t size)
{
    transfer((uint8_t *)fpdu, phase, from, plain, size, false);
}

/* Adds to the TO or MO that ends a header. Returns false if the field wraps. */
static bool advance(uint8_t *header, size_t header_size, uint64_t octets)
{
    const size_t field = header_size - (header_size == TAGGED_HEADER ? 8 : 4);
    for (size_t at = header_size; at > field && octets; octets >>= 8) {
        octets += header[--at];
        header[at] = (uint8_t)octets;
    }
    return !octets;
}

/* ---- Sending ---- */

size_t framed_size(const struct message *message, int phase)
{
    const size_t full = message->size ? (message->size - 1) / message->room : 0;
    const size_t rest = message->size - full * message->room;
    return marked_size(full * plain_size(message->header_size + message->room) +
                           plain_size(message->header_size + rest),
                       phase);
}

static void put_crc(uint8_t *at, uint32_t sum)
{
    for (size_t octet = 0; octet < CRC_SIZE; octet++) /* the one little-endian field */
        at[octet] = (uint8_t)(sum >> 8 * octet);
}

/* `head` is the length field and the header. Returns the size of the FPDU. */
static size_t frame_one(const uint8_t *head, size_t head_size, const uint8_t *payload, size_t size,
                        int phase, const struct crc_kernel *crc, uint8_t *out)
{
    static const uint8_t zeros[3];
    const size_t used = head_size + size, pad = -used & 3;
    const size_t summed = marked_size(used + pad + CRC_SIZE, phase) - CRC_SIZE;
    uint32_t sum = 0;

    if (crc && phase == NO_MARKERS) {
        sum = crc->copy(~sum, head, head_size, out);
        sum = crc->copy(sum, payload, size, out + head_size);
        sum = ~(pad ? crc->copy(sum, zeros, pad, out + used) : sum);
    } else {
        put(out, phase, 0, head, head_size);
        put(out, phase, head_size, payload, size);
        put(out, phase, used, zeros, pad);
        for (size_t at = gap(phase); phase != NO_MARKERS && at < summed; at += MARKER_INTERVAL) {
            put16(out + at, 0);
            put16(out + at + 2, fpduptr(at, phase));
        }
        if (crc)
            sum = ~crc->sum(~sum, out, summed);
    }
    put_crc(out + summed, sum);
    return summed + CRC_SIZE;
}

void frame(const struct message *message, int phase, const struct crc_kernel *crc, uint8_t *out)
{
    uint8_t head[LENGTH_SIZE + UNTAGGED_HEADER] = {0}, *header = head + LENGTH_SIZE;
    memcpy(header, message->header, message->header_size);
    const uint8_t control = header[0];

    for (size_t done = 0;;) {
        const size_t size = least(message->size - done, message->room);
        const bool final = done + size == message->size;
        put16(head, message->header_size + size);
        header[0] = final ? control : control & (uint8_t)~L_FLAG;
        const size_t written = frame_one(head, LENGTH_SIZE + message->header_size,
                                         message->payload + done, size, phase, crc, out);
        if (final)
            return;
        out += written;
        done += size;
        phase = phase_after(phase, written);
        advance(header, message->header_size, size);
    }
}

void frame_ends(const struct message *fpdu, const struct crc_kernel *crc, uint8_t *out)
{
    const size_t head = LENGTH_SIZE + fpdu->header_size, pad = -(head + fpdu->size) & 3;
    put16(out, fpdu->header_size + fpdu->size);
    memcpy(out + LENGTH_SIZE, fpdu->header, fpdu->header_size);
    memset(out + head, 0, pad);
    const uint32_t sum = crc ? crc->sum(crc->sum(~0u, out, head), fpdu->payload, fpdu->size) : 0;
    put_crc(out + head + pad, crc ? ~crc->sum(sum, out + head, pad) : 0);
}

/* ---- Receiving ---- */

/* Describes the FPDU at `data`, all but its header's octets. Returns false if it is not whole. */
static bool measure(struct run *fpdu, const uint8_t *data, size_t size, int phase)
{
    const size_t start = length_field(phase);
    if (size < start + LENGTH_SIZE)
        return false;
    /* Another thread may be changing the data, and a compiler may repeat a plain load. Every
     * bound follows from these octets, so each is loaded exactly once. */
    const volatile uint8_t *const head = data + start;
    const size_t ulpdu = (size_t)head[0] << 8 | head[1];
    fpdu->wire_size = marked_size(plain_size(ulpdu), phase);
    if (size < fpdu->wire_size)
        return false;
    const bool tagged = head[LENGTH_SIZE] & T_FLAG;
    fpdu->header_size = least(ulpdu, tagged ? TAGGED_HEADER : UNTAGGED_HEADER);
    fpdu->payload_size = ulpdu - fpdu->header_size;
    fpdu->count = 1;
    return true;
}

static enum fault verify(const uint8_t *fpdu, size_t size, int phase, const struct crc_kernel *crc)
{
    if (crc) {
        const uint8_t *field = fpdu + size - CRC_SIZE;
        const uint32_t stored = (uint32_t)field[0] | (uint32_t)field[1] << 8 |
                                (uint32_t)field[2] << 16 | (uint32_t)field[3] << 24;
        if (~crc->sum(0xFFFFFFFF, fpdu, size - CRC_SIZE) != stored)
            return BAD_CRC;
    }
    /* The reserved half and the low two bits are ignored (RFC 5044 section 4.2). */
    for (size_t at = gap(phase); phase != NO_MARKERS && at < size; at += MARKER_INTERVAL)
        if ((get16(fpdu + at + 2) & ~(size_t)3) != fpduptr(at, phase))
            return BAD_MARKER;
    return SOUND;
}

enum fault run_begin(struct run *run, const uint8_t *data, size_t size, int phase,
                     const struct crc_kernel *crc)
{
    if (!measure(run, data, size, phase))
        return INCOMPLETE;
    memset(run->header, 0, sizeof run->header);
    get(data, phase, LENGTH_SIZE, run->header, run->header_size);
    return verify(data, run->wire_size, phase, crc);
}

bool run_is_open(const struct run *run)
{
    const size_t whole = run->header[0] & T_FLAG ? TAGGED_HEADER : UNTAGGED_HEADER;
    return run->header_size == whole && !(run->header[0] & L_FLAG);
}

void run_extend(struct run *run, const uint8_t *data, size_t size, int phase,
                const struct crc_kernel *crc)
{
    uint8_t expected[UNTAGGED_HEADER];
    struct run next = *run;
    memcpy(expected, run->header, sizeof expected);

    while (run_is_open(run) && advance(expected, run->header_size, next.payload_size)) {
        const uint8_t *fpdu = data + run->wire_size;
        const int its_phase = phase_after(phase, run->wire_size);
        if (!measure(&next, fpdu, size - run->wire_size, its_phase) ||
            next.header_size != run->header_size)
            return;
        get(fpdu, its_phase, LENGTH_SIZE, next.header, next.header_size);
        const uint8_t last = next.header[0] & L_FLAG;
        next.header[0] &= (uint8_t)~L_FLAG;
        if (memcmp(next.header, expected, sizeof expected) ||
            verify(fpdu, next.wire_size, its_phase, crc) != SOUND)
            return;
        run->header[0] |= last;
        run->wire_size += next.wire_size;
        run->payload_size += next.payload_size;
        run->count++;
    }
}

size_t place(const uint8_t *data, size_t size, int phase, size_t skip, uint8_t *out, size_t room)
{
    struct run fpdu;
    size_t done = 0;
    while (done < room && measure(&fpdu, data, size, phase)) {
        const size_t skipped = least(skip, fpdu.payload_size);
        const size_t piece = least(fpdu.payload_size - skipped, room - done);
        get(data, phase, LENGTH_SIZE + fpdu.header_size + skipped, out + done, piece);
        skip -= skipped;
        done += piece;
        data += fpdu.wire_size;
        size -= fpdu.wire_size;
        phase = phase_after(phase, fpdu.wire_size);
    }
    return done;
}
