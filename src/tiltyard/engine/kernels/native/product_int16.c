// x @ weight.T in 16-bit integers, of which x86 multiplies twice as many at once as it does floats.
// Each row is cut into pieces of DEEP inputs, and each piece is scaled to the same length. By the Cauchy-Schwarz
// inequality no sum can then overflow 32 bits. A row's result does not depend on the rows beside it.
#include <immintrin.h>

enum { DEEP = 384 };  // A block of x and one of the weight fit the first cache together.
#include "panels.h"

// A tile is TALL rows of x by WIDE rows of the weight. A band is the rows of x that stay in the second cache.
enum { LENGTH = 32000, TALL = SUMS / 8 * 4, BAND = 64 };
typedef int integers __attribute__((vector_size(4 * LANES), aligned(4)));

// One piece of each of WIDE rows. An int holds two neighbouring inputs, and `steps` says what 1 is worth in each row.
typedef struct { float steps[WIDE]; int pairs[DEEP / 2][WIDE]; } Block;

// In each lane: sums + a.low * b.low + a.high * b.high.
INLINE integers add_products(integers sums, integers a, integers b) {
#if defined(__AVX512VNNI__)
    return (integers)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
    return sums + (integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
    return (integers)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    return sums + (integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}

// The lowest 16 bits of the result are x, rounded to a whole number.
INLINE unsigned whole(float x) { return (union { float real; unsigned bits; }){x + 0x1.8p23f}.bits; }

// A NaN or an infinity makes its row's step one too, and so reaches the result.
static void round_block(Block *block, Panel panel, long depth) {
    if (depth % 2) memset(panel[depth], 0, sizeof panel[depth]);
    const long pairs = (depth + 1) / 2;
    float even[WIDE] = {0}, odd[WIDE] = {0}, inverse[WIDE];
    EACH(k, pairs) ACROSS(w, WIDE) {
        even[w] += panel[2 * k][w] * panel[2 * k][w];
        odd[w] += panel[2 * k + 1][w] * panel[2 * k + 1][w];
    }
    ACROSS(w, WIDE) {
        block->steps[w] = (sqrtf(even[w] + odd[w]) + 1e-18f) / LENGTH;  // The squares of tiny numbers underflow.
        inverse[w] = 1 / block->steps[w];
    }
    EACH(k, pairs) ACROSS(w, WIDE) {
        const unsigned low = whole(panel[2 * k][w] * inverse[w]), high = whole(panel[2 * k + 1][w] * inverse[w]);
        block->pairs[k][w] = (low & 0xffff) | high << 16;
    }
}

INLINE long parts(long count, long size) { return (count + size - 1) / size; }

long rounded_bytes(long rows, long depth) { return parts(rows, WIDE) * parts(depth, DEEP) * sizeof(Block); }

// Round a matrix with any strides into blocks, shaped [rows / WIDE, depth / DEEP].
void round_matrix(Block *blocks, const float *matrix, long down, long across, long rows, long depth) {
    const long pieces = parts(depth, DEEP);
#pragma omp parallel for collapse(2) if (rows * depth > 16384)
    EACH(piece, pieces) EACH(group, parts(rows, WIDE)) {
        _Alignas(64) Panel panel;
        const long count = MIN(DEEP, depth - piece * DEEP);
        const Strided from = {matrix + group * WIDE * down + piece * DEEP * across, down, across};
        lay_out(&panel, from, MIN(WIDE, rows - group * WIDE), count);
        round_block(blocks + group * pieces + piece, panel, count);
    }
}

// totals += x @ weight.T, for the TALL rows of x's block that start at `top`.
INLINE void add_tile(vector totals[TALL][2], const Block *x, long top, const Block *weight, long pairs) {
    integers sums[TALL][2] = {0};
    PRAGMA(GCC unroll 4) EACH(k, pairs) PRAGMA(GCC unroll 8) EACH(r, TALL) {
        const integers pair = (integers){0} + x->pairs[k][top + r];
        EACH(v, 2) sums[r][v] = add_products(sums[r][v], pair, ((const integers *)weight->pairs[k])[v]);
    }
    PRAGMA(GCC unroll 8) EACH(r, TALL) EACH(v, 2) {
        const vector found = __builtin_convertvector(sums[r][v], vector) * x->steps[top + r];
        totals[r][v] += found * ((const vector *)weight->steps)[v];
    }
}

// out = x @ weight.T + start. `start` is null, or a bias with a `start_pitch` of 0, or `out` itself.
void product(float *out, const Block *x, const Block *weight, const float *start, long start_pitch, long rows,
             long outputs, long depth) {
    const long pieces = parts(depth, DEEP);
#pragma omp parallel for collapse(2) schedule(dynamic, 4) if (rows * outputs * depth > 1 << 18)
    for (long band = 0; band < rows; band += BAND) for (long left = 0; left < outputs; left += WIDE)
        for (long top = band; top < MIN(rows, band + BAND); top += WIDE) {
            const long height = MIN(WIDE, rows - top), width = MIN(WIDE, outputs - left);
            _Alignas(64) vector totals[WIDE][2] = {0};
            EACH(r, height) __builtin_prefetch(out + (top + r) * outputs + left, 1);
            EACH(piece, pieces) for (long r = 0; r < height; r += TALL)
                add_tile(totals + r, x + top / WIDE * pieces + piece, r, weight + left / WIDE * pieces + piece,
                         parts(MIN(DEEP, depth - piece * DEEP), 2));
            EACH(r, height) {
                float *to = out + (top + r) * outputs + left;
                const float *total = (const float *)totals[r];
                if (start) { ACROSS(w, width) to[w] = total[w] + start[(top + r) * start_pitch + left + w]; }
                else { ACROSS(w, width) to[w] = total[w]; }
            }
        }
}
