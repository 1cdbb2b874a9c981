#include "crc32c.h"

#include <string.h>

#define POLYNOMIAL 0x82F63B78u /* reflected: the lowest bit is the highest power of x */

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

/* A kernel is written once, with `out` null when nothing is to be copied, and compiled twice. */
#define KERNEL(name, target)                                                                    \
    target static uint32_t name##_sum(uint32_t crc, const uint8_t *data, size_t size)           \
    {                                                                                           \
        return name(crc, data, size, NULL, false);                                              \
    }                                                                                           \
    target static uint32_t name##_copy(uint32_t crc, const uint8_t *data, size_t size,          \
                                       uint8_t *out)                                            \
    {                                                                                           \
        return name(crc, data, size, out, true);                                                \
    }

#define SPAN const uint8_t *data, size_t size, uint8_t *out, const bool copying

#define DEFINE_TAKE(type, name)                                                                 \
    INLINE type name(const uint8_t *data, uint8_t *out, size_t at, bool copying)                \
    {                                                                                           \
        type value;                                                                             \
        memcpy(&value, data + at, sizeof value);                                                \
        if (copying)                                                                            \
            memcpy(out + at, &value, sizeof value);                                             \
        return value;                                                                           \
    }
DEFINE_TAKE(uint8_t, take8)
DEFINE_TAKE(uint32_t, take32)
DEFINE_TAKE(uint64_t, take64)

/* Reads the octets at an offset of the span, and copies them on the way. */
#define TAKE(bits, at) take##bits(data, out, at, copying)

/* ---- Any CPU: eight table look-ups for eight octets ---- */

static uint32_t table[8][256]; /* table[k][octet]: the octet followed by k zero octets */

INLINE uint32_t tables(uint32_t crc, SPAN)
{
    size_t at = 0;
    for (; size - at >= 8; at += 8) {
        uint64_t word = TAKE(64, at);
        uint8_t o[8]; /* in memory order, whichever end the CPU starts from */
        memcpy(o, &word, 8);
        crc = table[7][o[0] ^ (crc & 0xFF)] ^ table[6][o[1] ^ (crc >> 8 & 0xFF)] ^
              table[5][o[2] ^ (crc >> 16 & 0xFF)] ^ table[4][o[3] ^ crc >> 24] ^
              table[3][o[4]] ^ table[2][o[5]] ^ table[1][o[6]] ^ table[0][o[7]];
    }
    for (; at < size; at++)
        crc = table[0][TAKE(8, at) ^ (crc & 0xFF)] ^ crc >> 8;
    return crc;
}
KERNEL(tables, )

static bool always(void) { return true; }

/* ---- x86-64 ---- */

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_X86
#include <immintrin.h>

#define SSE42 __attribute__((target("sse4.2,pclmul")))
#define AVX2 __attribute__((target("sse4.2,pclmul,avx2,vpclmulqdq")))

#define MAX_WORDS 2048
/* power[n] is x^(64n - 33) modulo the polynomial. The multiplication and the `crc32` that
 * reduces its product add the other 33, so it moves a CRC past n words of eight octets. */
static uint32_t power[MAX_WORDS + 1];

SSE42 INLINE uint64_t moved(uint64_t crc, size_t words)
{
    __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128((long long)crc),
                                           _mm_cvtsi32_si128((int)power[words]), 0);
    return (uint64_t)_mm_cvtsi128_si64(product);
}

/* `crc32` takes three cycles but can start on each, so three lanes are summed side by side. */
SSE42 INLINE uint32_t sse42(uint32_t crc, SPAN)
{
    uint64_t a = crc;
    size_t at = 0;
    while (size - at >= 3 * 48) {
        size_t words = (size - at) / 24;
        if (words > MAX_WORDS / 2)
            words = MAX_WORDS / 2;
        const size_t lane = 8 * words;
        uint64_t b = 0, c = 0;
        for (const size_t end = at + lane; at < end; at += 8) {
            a = _mm_crc32_u64(a, TAKE(64, at));
            b = _mm_crc32_u64(b, TAKE(64, at + lane));
            c = _mm_crc32_u64(c, TAKE(64, at + 2 * lane));
        }
        at += 2 * lane;
        a = _mm_crc32_u64(0, moved(a, 2 * words) ^ moved(b, words)) ^ c;
    }
    for (; size - at >= 8; at += 8)
        a = _mm_crc32_u64(a, TAKE(64, at));
    crc = (uint32_t)a;
    if (size - at >= 4) {
        crc = _mm_crc32_u32(crc, TAKE(32, at));
        at += 4;
    }
    for (; at < size; at++)
        crc = _mm_crc32_u8(crc, TAKE(8, at));
    return crc;
}
KERNEL(sse42, SSE42)

static bool has_sse42(void)
{
    return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul");
}

AVX2 DEFINE_TAKE(__m256i, take256)

/* The multipliers that move 128 bits of data forward by so many words. */
AVX2 INLINE __m256i distance(size_t words)
{
    return _mm256_set_epi64x(power[words], power[words + 1], power[words], power[words + 1]);
}

AVX2 INLINE __m256i fold(__m256i x, __m256i by, __m256i onto)
{
    return _mm256_xor_si256(_mm256_xor_si256(_mm256_clmulepi64_epi128(x, by, 0x00), onto),
                            _mm256_clmulepi64_epi128(x, by, 0x11));
}

/* The multiplier and the `crc32` unit work at once. Each step of a block folds 128 octets of
 * its first part, and sums 32 octets in each of the three lanes that follow. */
AVX2 INLINE uint32_t avx2(uint32_t crc, SPAN)
{
    enum { WORDS = 4, STEP = 128 + 3 * 8 * WORDS };
    while (size >= 4 * STEP) {
        size_t steps = size / STEP;
        if (steps > MAX_WORDS / (3 * WORDS))
            steps = MAX_WORDS / (3 * WORDS);
        const size_t words = WORDS * steps, lane = 8 * words;
        const __m256i by = distance(16);
        __m256i x0 = _mm256_xor_si256(TAKE(256, 0), _mm256_set_epi64x(0, 0, 0, crc));
        __m256i x1 = TAKE(256, 32), x2 = TAKE(256, 64), x3 = TAKE(256, 96);
        uint64_t a = 0, b = 0, c = 0;
        for (size_t at = 128 * steps, wide = 128;; wide += 128) {
#pragma GCC unroll 4
            for (int word = 0; word < WORDS; word++, at += 8) {
                a = _mm_crc32_u64(a, TAKE(64, at));
                b = _mm_crc32_u64(b, TAKE(64, at + lane));
                c = _mm_crc32_u64(c, TAKE(64, at + 2 * lane));
            }
            if (wide == 128 * steps)
                break;
            x0 = fold(x0, by, TAKE(256, wide));
            x1 = fold(x1, by, TAKE(256, wide + 32));
            x2 = fold(x2, by, TAKE(256, wide + 64));
            x3 = fold(x3, by, TAKE(256, wide + 96));
        }
        x0 = fold(x0, distance(12), fold(x1, distance(8), fold(x2, distance(4), x3)));
        x0 = fold(x0, distance(2), _mm256_permute2x128_si256(x0, x0, 1));
        uint64_t first = _mm_crc32_u64(0, (uint64_t)_mm256_extract_epi64(x0, 0));
        first = _mm_crc32_u64(first, (uint64_t)_mm256_extract_epi64(x0, 1));
        uint64_t earlier = moved(first, 3 * words) ^ moved(a, 2 * words) ^ moved(b, words);
        crc = (uint32_t)(_mm_crc32_u64(0, earlier) ^ c);

        data += STEP * steps;
        size -= STEP * steps;
        if (copying)
            out += STEP * steps;
    }
    return sse42(crc, data, size, out, copying);
}
KERNEL(avx2, AVX2)

static bool has_avx2(void)
{
    return has_sse42() && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
}
#endif

/* ---- ARMv8 ---- */

#if defined(__AARCH64EL__) && defined(__GNUC__) && (defined(__linux__) || defined(__APPLE__))
#define HAVE_ARM
#ifdef __linux__
#include <sys/auxv.h>
#endif

#ifdef __clang__
#define ARMV8 __attribute__((target("crc")))
#define crc32c_word __builtin_arm_crc32cd
#define crc32c_octet __builtin_arm_crc32cb
#else
#define ARMV8 __attribute__((target("+crc")))
#define crc32c_word __builtin_aarch64_crc32cx
#define crc32c_octet __builtin_aarch64_crc32cb
#endif

ARMV8 INLINE uint32_t armv8(uint32_t crc, SPAN)
{
    size_t at = 0;
    for (; size - at >= 8; at += 8)
        crc = crc32c_word(crc, TAKE(64, at));
    for (; at < size; at++)
        crc = crc32c_octet(crc, TAKE(8, at));
    return crc;
}
KERNEL(armv8, ARMV8)

static bool has_armv8(void)
{
#ifdef __linux__
    return getauxval(AT_HWCAP) & HWCAP_CRC32;
#else
    return true; /* every Apple CPU has it */
#endif
}
#endif

const struct crc_kernel crc_kernels[] = {
#ifdef HAVE_X86
    {"avx2", has_avx2, avx2_sum, avx2_copy},
    {"sse42", has_sse42, sse42_sum, sse42_copy},
#endif
#ifdef HAVE_ARM
    {"armv8", has_armv8, armv8_sum, armv8_copy},
#endif
    {"tables", always, tables_sum, tables_copy},
    {NULL, NULL, NULL, NULL},
};

const struct crc_kernel *crc_init(void)
{
    for (uint32_t octet = 0; octet < 256; octet++) {
        uint32_t crc = octet;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++)
                crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
            table[k][octet] = crc;
        }
    }
#ifdef HAVE_X86
    static const uint8_t zeros[8];
    power[1] = 1; /* x^31 */
    for (size_t n = 2; n <= MAX_WORDS; n++)
        power[n] = tables_sum(power[n - 1], zeros, sizeof zeros);
#endif
    const struct crc_kernel *kernel = crc_kernels;
    while (!kernel->usable())
        kernel++;
    return kernel;
}
