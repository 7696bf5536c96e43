// thin.c's product in 8-bit integers, with x rounded on the way in. It needs VNNI, and inputs in multiples of four.
#include <immintrin.h>

#include "vectors.h"

enum { TALL = 8 };  // As in `multiply`.

#if defined(__AMX_INT8__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// gcc does not know that AMX's instructions touch memory.
#define FENCE __asm__ volatile("" ::: "memory")

// With AMX, one instruction does 16 outputs by 16 rows by 64 inputs. Returns 0 if this cannot be done so.
static int in_tiles(float *out, const int *lanes, const float *steps, const int *weight, const float *scales,
                    const float *sums, long rows, long outputs, long depth) {
    static int allowed = -1;  // Linux gives a process the tiles only when it asks.
    if (depth % 16 || outputs % 32 || rows < 4) return 0;
#pragma omp single
    if (allowed < 0) allowed = !syscall(SYS_arch_prctl, 0x1023, 18);
    if (!allowed) return 0;
    _Alignas(64) static const struct { char palette[16]; short bytes[16]; char rows[16]; } shapes = {
        {1}, {64, 64, 64, 64, 64}, {16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
#pragma omp for schedule(guided, 2) nowait
    for (long start = 0; start < outputs; start += 32) for (long first = 0; first < rows; first += 16) {
        _Alignas(64) int totals[32][16];
        const int *some = weight + start * depth;
        _tile_zero(0);
        _tile_zero(1);
        for (long k = 0; k < depth; k += 16) {
            if (!first) EACH(n, 32) __builtin_prefetch(some + (depth + k) * 32 + n * 16, 0, 2);
            _tile_loadd(2, some + k, 4 * depth);
            _tile_loadd(3, some + 16 * depth + k, 4 * depth);
            _tile_loadd(4, lanes + first * depth + k * 16, 64);
            _tile_dpbsud(0, 2, 4);
            _tile_dpbsud(1, 3, 4);
        }
        _tile_stored(0, totals[0], 64);
        _tile_stored(1, totals[16], 64);
        FENCE;
        EACH(w, MIN(16, rows - first)) ACROSS(n, 32)
            out[(first + w) * outputs + start + n] =
                (totals[n][w] - 128 * (int)sums[start + n]) * steps[first + w] * scales[start + n];
        FENCE;
    }
    _tile_release();
    return 1;
}
#else
#define in_tiles(...) 0
#endif

// One instruction adds four products in each lane. Bytes of x lie around 128, so 128 times the weights' sum comes off.
void thin_int8(float *out, const float *x, const float *balance, const int *weight, const float *scales,
               const float *sums, long rows, long outputs, long inputs) {
    const long panels = (rows + LANES - 1) / LANES, depth = inputs / 4;
    int *lanes = aligned_alloc(64, panels * LANES * inputs);
    float *steps = calloc(panels, sizeof(vector));
    memset(lanes + (panels - 1) * depth * LANES, 0, LANES * inputs);
#pragma omp parallel
    {
#pragma omp for
        EACH(row, rows) {
            int fours[depth];
            steps[row] = to_bytes((unsigned char *)fours, x + row * inputs, balance, inputs);
            EACH(k, depth) lanes[(row / LANES * depth + k) * LANES + row % LANES] = fours[k];
        }
        const long left = in_tiles(out, lanes, steps, weight, scales, sums, rows, outputs, depth) ? 0 : outputs;
#pragma omp for schedule(guided, 8) nowait
        for (long start = 0; start < left; start += TALL) EACH(panel, panels) {
            const int *some[TALL];
            __m512i totals[TALL];
            PRAGMA(GCC unroll 16) EACH(n, TALL) {
                long output = MIN(start + n, outputs - 1);
                some[n] = weight + output * depth, totals[n] = _mm512_set1_epi32(-128 * (int)sums[output]);
            }
            EACH(k, depth) {
                __builtin_prefetch(some[0] + (depth + k) * TALL, 0, 2);
                __m512i bytes = _mm512_load_si512(lanes + (panel * depth + k) * LANES);
                PRAGMA(GCC unroll 16) EACH(n, TALL)
                    totals[n] = _mm512_dpbusd_epi32(totals[n], bytes, _mm512_set1_epi32(some[n][k]));
            }
            vector found[TALL];
            PRAGMA(GCC unroll 16) EACH(n, TALL) found[n] = _mm512_cvtepi32_ps(totals[n]) * ((vector *)steps)[panel];
            EACH(w, MIN(LANES, rows - panel * LANES)) EACH(n, MIN(TALL, outputs - start))
                out[(panel * LANES + w) * outputs + start + n] = found[n][w] * scales[start + n];
        }
    }
    free(lanes), free(steps);
}
