// x @ weight.T with a weight that is packed beforehand into 16 or 8 bits. x is rounded to 16 bits on the way in.
//
// One instruction multiplies a pair of neighbouring inputs in each lane, which is twice the work that it does in fp32.
// Each row of both factors is cut into pieces of DEEP inputs, and a piece of integers has its own scale. In int16 that
// gives every piece the same norm, so by the Cauchy-Schwarz inequality no sum can overflow 32 bits. A row's result
// does not depend on the rows beside it.
#if defined(__AVX2__) && !defined(__AVX512F__)
#define ONLY_AVX2
#endif
#if defined(__AVX512BW__) || defined(ONLY_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { DEEP = 384 };  // A piece of a panel stays in the first cache while the rows of x pass over it.
#include "panels.h"

enum { FP32, INT16, BF16, INT8 };  // The arithmetics, as `packed.py` numbers them. With INT8, x is in int16.
// A tile is TALL rows of x by one panel, which is WIDE rows of the weight. A band of rows is rounded together.
enum { TALL = SUMS / 8 * 4, BAND = 64 };
enum { NORM = 32000 };  // The Euclidean norm of a piece in int16.
typedef int integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef short shorts __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE long ceil_div(long count, long size) { return (count + size - 1) / size; }

// Rounding. A NaN or an infinity makes its piece's scale one too, and so reaches the result.

INLINE unsigned bits_of(float x) { return (union { float real; unsigned bits; }){x}.bits; }

// The lowest 16 bits of the result are x as a whole number, or in bf16.
INLINE unsigned rounded(float x, int arithmetic) {
    if (arithmetic != BF16) return bits_of(x + 0x1.8p23f);
    return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

// Return what 1 is worth in a piece whose squares have this sum, and whose largest number has this size.
INLINE float scale_of(float squares, float largest, int arithmetic) {
    if (arithmetic == BF16) return 1;
    if (arithmetic == INT8) return (largest + 1e-18f) / 127 + 0 * squares;
    return (sqrtf(squares) + 1e-18f) / NORM;  // The squares of tiny numbers underflow.
}

// The weight is shaped [panel, piece]. A piece is WIDE scales, and then [pair, WIDE] pairs of numbers.

INLINE long pair_bytes(long arithmetic) { return arithmetic == INT8 ? 2 : 4; }

INLINE long panel_bytes(long depth, long arithmetic) {
    return WIDE * (ceil_div(depth, DEEP) * sizeof(float) + ceil_div(depth, 2) * pair_bytes(arithmetic));
}

long packed_bytes(long outputs, long depth, long arithmetic) {
    return ceil_div(outputs, WIDE) * panel_bytes(depth, arithmetic);
}

INLINE void pack_piece(float *scales, Panel panel, long depth, int arithmetic) {
    if (depth % 2) memset(panel[depth], 0, sizeof panel[depth]);
    const long pairs = ceil_div(depth, 2);
    float even[WIDE] = {0}, odd[WIDE] = {0}, largest[WIDE] = {0}, inverse[WIDE];
    EACH(k, pairs) ACROSS(w, WIDE) {
        const float low = panel[2 * k][w], high = panel[2 * k + 1][w];
        even[w] += low * low, odd[w] += high * high;
        if (arithmetic == INT8) largest[w] = MAX(largest[w], MAX(fabsf(low), fabsf(high)));
    }
    ACROSS(w, WIDE) scales[w] = scale_of(even[w] + odd[w], largest[w], arithmetic), inverse[w] = 1 / scales[w];
    EACH(k, pairs) ACROSS(w, WIDE) {
        const unsigned low = rounded(panel[2 * k][w] * inverse[w], arithmetic);
        const unsigned high = rounded(panel[2 * k + 1][w] * inverse[w], arithmetic);
        if (arithmetic == INT8) ((unsigned short *)(scales + WIDE))[k * WIDE + w] = (low & 0xff) | high << 8;
        else ((unsigned *)(scales + WIDE))[k * WIDE + w] = (low & 0xffff) | high << 16;
    }
}

// Pack a weight that has any strides.
void pack(char *packed, const float *weight, long down, long across, long outputs, long depth, long arithmetic) {
#pragma omp parallel for collapse(2) if (outputs * depth > 16384)
    EACH(piece, ceil_div(depth, DEEP)) EACH(panel, ceil_div(outputs, WIDE)) {
        _Alignas(64) Panel numbers;
        const long count = MIN(DEEP, depth - piece * DEEP);
        const Strided from = {weight + panel * WIDE * down + piece * DEEP * across, down, across};
        float *to = (float *)(packed + panel * panel_bytes(depth, arithmetic) + piece * panel_bytes(DEEP, arithmetic));
        lay_out(&numbers, from, MIN(WIDE, outputs - panel * WIDE), count);
        if (arithmetic == INT16) pack_piece(to, numbers, count, INT16);
        else if (arithmetic == BF16) pack_piece(to, numbers, count, BF16);
        else pack_piece(to, numbers, count, INT8);
    }
}

// One piece of each row in a band of x.
typedef struct { union { short numbers[DEEP]; int pairs[DEEP / 2]; } rows[BAND]; float scales[BAND]; } Piece;

INLINE void round_row(Piece *piece, long row, const float *x, long depth, int arithmetic) {
    piece->scales[row] = scale_of(dot(x, x, depth), 0, arithmetic);
    const float inverse = 1 / piece->scales[row];
    ACROSS(k, depth) piece->rows[row].numbers[k] = rounded(x[k] * inverse, arithmetic);
    if (depth % 2) piece->rows[row].numbers[depth] = 0;
}

// Round up to BAND rows. Those of a transposed x are first gathered, a cache line's worth at a time.
INLINE void round_band(Piece *pieces, Strided x, long rows, long depth, int arithmetic) {
    _Alignas(64) float gathered[16][DEEP];
    for (long top = 0; top < rows; top += 16) EACH(piece, ceil_div(depth, DEEP)) {
        const long height = MIN(16, rows - top), count = MIN(DEEP, depth - piece * DEEP);
        Strided some = {x.at + top * x.down + piece * DEEP * x.across, x.down, x.across};
        if (x.across != 1) {
            const long in_fours = x.down == 1 && height % 4 == 0 ? count / 4 * 4 : 0;
            for (long k = 0; k < in_fours; k += 4) for (long r = 0; r < height; r += 4) {
                __builtin_prefetch(some.at + (k + AHEAD + r / 4) * x.across);
                transpose(&gathered[r][k], DEEP, some.at + r + k * x.across, x.across);
            }
            for (long k = in_fours; k < count; k++) EACH(r, height) gathered[r][k] = some.at[r * x.down + k * x.across];
            some = (Strided){*gathered, DEEP, 1};
        }
        EACH(r, height) round_row(pieces + piece, top + r, some.at + r * some.down, count, arithmetic);
    }
}

// Multiplying.

// In each lane: sums + a.low * b.low + a.high * b.high, where the halves are integers.
INLINE integers add_int16(integers sums, integers a, integers b) {
#if defined(__AVX512VNNI__)
    return (integers)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
    return sums + (integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__) && defined(ONLY_AVX2)
    return (integers)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif defined(ONLY_AVX2)
    return sums + (integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return sums + (integers)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    return sums + (((a & 0xffff) ^ 0x8000) - 0x8000) * (((b & 0xffff) ^ 0x8000) - 0x8000) + (a >> 16) * (b >> 16);
#endif
}

// The same where the halves are in bf16, and the sums in fp32.
INLINE vector add_bf16(vector sums, integers a, integers b) {
#if defined(__AVX512BF16__)
    return (vector)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
#else
    typedef unsigned words __attribute__((vector_size(4 * LANES)));
    sums += (vector)((words)a << 16) * (vector)((words)b << 16);
    return sums + (vector)((words)a & 0xffff0000) * (vector)((words)b & 0xffff0000);
#endif
}

// Return a register of pairs, from bytes that are widened to 16 bits.
INLINE integers widened(const signed char *bytes) {
#if defined(__AVX512BW__)
    return (integers)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)bytes));
#elif defined(ONLY_AVX2)
    return (integers)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)bytes));
#else
    typedef signed char chars __attribute__((vector_size(2 * LANES), aligned(1)));
    return (integers)__builtin_convertvector(*(const chars *)bytes, shorts);
#endif
}

// One panel's columns of a result, whose rows lie `pitch` apart, and of what it starts from.
typedef struct { float *out; long pitch; const float *start; long start_pitch; } Columns;

// out = x @ weight.T + start, for one piece of a panel and of `rows` rows from `top`. It fetches `next`, if not null.
INLINE void add_tile(Columns to, const Piece *x, long top, int rows, const float *weight, long pairs, const char *next,
                     int arithmetic) {
    const long line = WIDE * pair_bytes(arithmetic);
    const signed char *bytes = (const signed char *)(weight + WIDE);
    integers sums[TALL][2] = {0};
    EACH(r, rows) for (long w = 0; w < WIDE; w += 16) __builtin_prefetch(to.out + (top + r) * to.pitch + w, 1);
    PRAGMA(GCC unroll 4) EACH(k, pairs) {
        integers column[2];
        if (next) for (long at = 0; at < line; at += 64) __builtin_prefetch(next + k * line + at, 0, 2);
        EACH(v, 2) {
            const signed char *half = bytes + k * line + v * line / 2;
            column[v] = arithmetic == INT8 ? widened(half) : *(const integers *)half;
        }
        PRAGMA(GCC unroll 8) EACH(r, rows) EACH(v, 2) {
            const integers pair = (integers){0} + x->rows[top + r].pairs[k];
            if (arithmetic == BF16) sums[r][v] = (integers)add_bf16((vector)sums[r][v], pair, column[v]);
            else sums[r][v] = add_int16(sums[r][v], pair, column[v]);
        }
    }
    PRAGMA(GCC unroll 8) EACH(r, rows) EACH(v, 2) {
        const vector found = arithmetic == BF16 ? (vector)sums[r][v] : __builtin_convertvector(sums[r][v], vector);
        const vector start = ((const vector *)(to.start + (top + r) * to.start_pitch))[v];
        vector *out = (vector *)(to.out + (top + r) * to.pitch);
        out[v] = found * x->scales[top + r] * ((const vector *)weight)[v] + start;
    }
}

// out = x @ panel.T + start, for a band of x. One tile of each piece fetches the next piece from memory.
INLINE void add_panel(Columns to, const Piece *x, long rows, const char *panel, long depth, int arithmetic) {
    EACH(piece, ceil_div(depth, DEEP)) {
        const long count = MIN(DEEP, depth - piece * DEEP), pairs = ceil_div(count, 2);
        const float *weight = (const float *)(panel + piece * panel_bytes(DEEP, arithmetic));
        const char *next = (const char *)weight + panel_bytes(DEEP, arithmetic);
        long top = 0;
        if (rows >= TALL) add_tile(to, x + piece, top, TALL, weight, pairs, next, arithmetic), top = TALL;
        for (; top + TALL <= rows; top += TALL) add_tile(to, x + piece, top, TALL, weight, pairs, NULL, arithmetic);
        for (; top + 2 <= rows; top += 2) add_tile(to, x + piece, top, 2, weight, pairs, NULL, arithmetic);
        if (top < rows) add_tile(to, x + piece, top, 1, weight, pairs, NULL, arithmetic);
        to.start = to.out, to.start_pitch = to.pitch;
    }
}

// out = x @ weight.T + start, shared among the threads of the caller's parallel region. `start` is null, or a bias with
// a `start_pitch` of 0, or `out` itself. Each thread rounds the band that it is working on, so none waits for that.
static void multiply_packed(float *out, Strided x, const char *weight, const float *start, long start_pitch, long rows,
                            long outputs, long depth, long arithmetic) {
    Piece *band = aligned_alloc(64, ceil_div(depth, DEEP) * sizeof *band);
    long rounded_top = -1;
    static const float zeros[WIDE];
#pragma omp for collapse(2) schedule(guided, 2)
    for (long top = 0; top < rows; top += BAND) for (long left = 0; left < outputs; left += WIDE) {
        const long height = MIN(BAND, rows - top), width = MIN(WIDE, outputs - left);
        if (top != rounded_top) {
            const Strided some = {x.at + top * x.down, x.down, x.across};
            if (arithmetic == BF16) round_band(band, some, height, depth, BF16);
            else round_band(band, some, height, depth, INT16);
            rounded_top = top;
        }
        float *corner = out + top * outputs + left, aside[BAND][WIDE];
        Columns to = {corner, outputs, start ? start + top * start_pitch + left : zeros, start ? start_pitch : 0};
        if (width < WIDE) {  // A panel that would cross the edge of `out` is computed aside.
            EACH(r, height) EACH(w, WIDE) aside[r][w] = w < width ? to.start[r * to.start_pitch + w] : 0;
            to = (Columns){*aside, WIDE, *aside, WIDE};
        }
        const char *panel = weight + left / WIDE * panel_bytes(depth, arithmetic);
        if (arithmetic == INT16) add_panel(to, band, height, panel, depth, INT16);
        else if (arithmetic == BF16) add_panel(to, band, height, panel, depth, BF16);
        else add_panel(to, band, height, panel, depth, INT8);
        if (width < WIDE) EACH(r, height) memcpy(corner + r * outputs, aside[r], width * sizeof *out);
    }
    free(band);
}

void packed_product(float *out, const float *x, long down, long across, const char *weight, const float *start,
                    long start_pitch, long rows, long outputs, long depth, long arithmetic) {
#pragma omp parallel if (MAX(rows, TALL) * outputs * depth > 1 << 18)
    multiply_packed(out, (Strided){x, down, across}, weight, start, start_pitch, rows, outputs, depth, arithmetic);
}
