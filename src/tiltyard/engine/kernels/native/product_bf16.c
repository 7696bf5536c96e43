// x @ weight.T + bias with AVX512-BF16. Factors arrive in fp32 and are rounded as they are laid out, and sums stay in
// fp32. So no bf16 copy of a weight is kept, and a row's result does not depend on the rows beside it.
#include <immintrin.h>

#include "vectors.h"

int omp_get_max_threads(void);

// A factor is laid out in groups of 16 rows. Each vector of a group holds two neighbouring numbers from every row.
// A tile is TALL rows of x by a panel of GROUPS groups of the weight.
enum { GROUPS = 3, PANEL = GROUPS * 16, TALL = 8, AHEAD = 16 };

// The mask of a vector's first `count` lanes.
INLINE __mmask16 first(long count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1 << count) - 1; }

INLINE __m512i rounded(const float *low, long low_count, const float *high, long high_count) {
    __m512 low_half = _mm512_maskz_loadu_ps(first(low_count), low);
    __m512 high_half = _mm512_maskz_loadu_ps(first(high_count), high);
    return (__m512i)_mm512_cvtne2ps_pbh(high_half, low_half);
}

// Interleaving sixteen rows four times transposes them.
INLINE void transpose(__m512i rows[16]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    PRAGMA(GCC unroll 4) EACH(pass, 4) {
        __m512i mixed[16];
        PRAGMA(GCC unroll 8) EACH(i, 8) {
            mixed[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
        }
        PRAGMA(GCC unroll 16) EACH(i, 16) rows[i] = mixed[i];
    }
}

// Lay out one panel of a matrix whose rows are contiguous. Rows past `rows` are zero.
static void lay_out_rows(__m512i *out, long pairs, const float *from, long pitch, long rows, long depth) {
    EACH(group, GROUPS) for (long k = 0; k < depth; k += 32) {
        __m512i block[16];
        PRAGMA(GCC unroll 16) EACH(i, 16) {
            const float *row = from + (group * 16 + i) * pitch + k;
            long count = group * 16 + i < rows ? depth - k : 0;
            __builtin_prefetch(row + 64), __builtin_prefetch(row + 80);
            block[i] = rounded(row, count, row + 16, count - 16);
        }
        transpose(block);
        PRAGMA(GCC unroll 16) EACH(i, 16) out[group * pairs + k / 2 + i] = block[i];
    }
}

// The same for a matrix whose columns are contiguous.
static void lay_out_columns(__m512i *out, long pairs, const float *from, long pitch, long rows, long depth) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i partners = _mm512_slli_epi32(_mm512_add_epi32(lanes, _mm512_set1_epi32(16)), 16);
    const __m512i interleaved = _mm512_or_si512(lanes, partners);
    for (long k = 0; k < depth; k += 2) EACH(group, GROUPS) {
        const float *column = from + k * pitch + group * 16;
        long count = rows - group * 16;
        __builtin_prefetch(column + AHEAD * pitch), __builtin_prefetch(column + (AHEAD + 1) * pitch);
        __m512i both = rounded(column, count, column + pitch, k + 1 < depth ? count : 0);
        out[group * pairs + k / 2] = _mm512_permutexvar_epi16(interleaved, both);
    }
}

INLINE void lay_out(__m512i *out, long pairs, Strided matrix, long top, long rows, long depth) {
    const float *from = matrix.at + top * matrix.down;
    if (matrix.across == 1) lay_out_rows(out, pairs, from, matrix.down, rows - top, depth);
    else lay_out_columns(out, pairs, from, matrix.across, rows - top, depth);
}

// out = x @ panel + start. Rows of `start` lie `start_pitch` apart, which is 0 for a bias.
INLINE void bf16_tile(float *out, long pitch, const int *x, const __m512i *panel, long pairs, long depth, long rows,
                      long columns, const float *start, long start_pitch) {
    __m512 sums[TALL][GROUPS];
    PRAGMA(GCC unroll 8) EACH(r, TALL) PRAGMA(GCC unroll 3) EACH(g, GROUPS) {
        sums[r][g] = _mm512_setzero_ps();
        __builtin_prefetch(out + r * pitch + g * 16, 1, 2);
    }
    EACH(k, (depth + 1) / 2) PRAGMA(GCC unroll 8) EACH(r, TALL) {
        __m512bh pair = (__m512bh)_mm512_set1_epi32(x[k * 16 + r]);
        PRAGMA(GCC unroll 3) EACH(g, GROUPS)
            sums[r][g] = _mm512_dpbf16_ps(sums[r][g], pair, (__m512bh)panel[g * pairs + k]);
    }
    PRAGMA(GCC unroll 8) EACH(r, TALL) PRAGMA(GCC unroll 3) EACH(g, GROUPS) {
        __mmask16 inside = r < rows ? first(columns - g * 16) : 0;
        if (start) sums[r][g] += _mm512_maskz_loadu_ps(inside, start + r * start_pitch + g * 16);
        _mm512_mask_storeu_ps(out + r * pitch + g * 16, inside, sums[r][g]);
    }
}

// Each factor has contiguous rows or contiguous columns. `start` is a bias, or `out` itself, or null.
void product(float *out, const float *x, long x_down, long x_across, const float *weight, long weight_down,
             long weight_across, const float *start, long start_pitch, long rows, long outputs, long depth) {
    const long pairs = (depth + 31) / 32 * 16, panels = (outputs + PANEL - 1) / PANEL;
    // A narrow result is cut across its rows as well, so that each thread gets a few pieces.
    const long bands = (2 * omp_get_max_threads() + panels - 1) / panels;
    const long band = (rows + bands * PANEL - 1) / (bands * PANEL) * PANEL;
    __m512i *groups = aligned_alloc(64, (rows + PANEL - 1) / PANEL * GROUPS * pairs * 64);
#pragma omp parallel if (rows * outputs * depth > 1 << 20)
    {
        __m512i *panel = aligned_alloc(64, GROUPS * pairs * 64);
#pragma omp for
        for (long top = 0; top < rows; top += PANEL)
            lay_out(groups + top / 16 * pairs, pairs, (Strided){x, x_down, x_across}, top, rows, depth);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long top = 0; top < rows; top += band) for (long left = 0; left < outputs; left += PANEL) {
            lay_out(panel, pairs, (Strided){weight, weight_down, weight_across}, left, outputs, depth);
            for (long row = top; row < MIN(rows, top + band); row += TALL)
                bf16_tile(out + row * outputs + left, outputs, (const int *)(groups + row / 16 * pairs) + row % 16, panel,
                          pairs, depth, rows - row, outputs - left, start ? start + row * start_pitch + left : NULL,
                          start_pitch);
        }
        free(panel);
    }
    free(groups);
}
