// What the kernels share: an exponential that vectorises, and one small matrix product held in registers.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 16 };  // Floats in a register, and the registers that can be spared for sums.
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, SUMS = 16 };
#else
enum { LANES = 4, SUMS = 8 };
#endif
enum { WIDE = 2 * LANES };
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define ACROSS(i, count, ...) PRAGMA(omp simd __VA_ARGS__) EACH(i, count)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// e^x = 2^n e^r, with a series for e^r. It is 0 below e^-60, since some processors crawl through denormal numbers.
INLINE float exponential(float x) {
    float bounded = x > 80 ? 80 : x < -60 ? -60 : x;
    union { float real; unsigned bits; } n = {bounded * 1.44269504f + 0x1.8p23f};  // Rounds into the lowest bits.
    float whole = n.real - 0x1.8p23f, r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    n.bits = (n.bits + 127) << 23;
    return x < -60 ? 0 : n.real * (1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail))));
}

// A matrix whose entry (i, j) is at[i * down + j * across]. It is read one number at a time, so any strides do.
typedef struct { const float *at; long down, across; } Strided;

INLINE void tile(float *out, long pitch, Strided a, const float *b, long step, int rows, int vectors, long depth,
                 int add, const float *next) {
    vector sums[SUMS];
    PRAGMA(GCC unroll 16) EACH(s, rows * vectors) sums[s] = (vector){0};
    EACH(k, depth) {
        if (next) __builtin_prefetch(next + k * rows, 0, 2);
        PRAGMA(GCC unroll 16) EACH(s, rows * vectors)
            sums[s] += a.at[s / vectors * a.down + k * a.across] * ((const vector *)(b + k * step))[s % vectors];
    }
    // `out` is added last, or a large total would swallow each small term.
    PRAGMA(GCC unroll 16) EACH(s, rows * vectors)
        if (add) sums[s] += ((vector *)(out + s / vectors * pitch))[s % vectors];
    PRAGMA(GCC unroll 16) EACH(s, rows * vectors) ((vector *)(out + s / vectors * pitch))[s % vectors] = sums[s];
}

// out (+)= a @ b, where b is `vectors` registers wide. Rows of out lie `pitch` apart, and rows of b `step`.
// With `stream`, a's rows follow one another in main memory, and each tile fetches the next one's.
INLINE void multiply(float *out, long pitch, Strided a, const float *b, long step, long rows, int vectors, long depth,
                     int add, int stream) {
    // Rows that lie a multiple of 4 KB apart share one set of the first cache, which holds eight.
    const int tall = MIN(8, SUMS / vectors);
    for (; rows >= tall; rows -= tall, out += tall * pitch, a.at += tall * a.down)
        tile(out, pitch, a, b, step, tall, vectors, depth, add, stream ? a.at + tall * a.down : NULL);
    for (; rows >= 4; rows -= 4, out += 4 * pitch, a.at += 4 * a.down)
        tile(out, pitch, a, b, step, 4, vectors, depth, add, stream ? a.at + 4 * a.down : NULL);
    for (; rows; rows--, out += pitch, a.at += a.down) tile(out, pitch, a, b, step, 1, vectors, depth, add, NULL);
}

INLINE float dot(const float *a, const float *b, long count) {
    union { vector whole; float __attribute__((vector_size(16))) fours[LANES / 4]; } sums = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) sums.whole += *(const vector *)(a + i) * *(const vector *)(b + i);
    __auto_type four = sums.fours[0];
    for (int part = 1; part < LANES / 4; part++) four += sums.fours[part];
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}
