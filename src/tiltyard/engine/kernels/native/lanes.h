// Attention for WIDE queries that lie along the vector lanes. Keys and values are then read where they are, and a
// softmax never has to sum across lanes.
#include "vectors.h"

static void by_key(float out[][WIDE], const float *keys, long pitch, float lanes[SIZE][WIDE], long count) {
    multiply(*out, WIDE, (Strided){keys, pitch, 1}, *lanes, WIDE, count, 2, SIZE, 0, 0);
}

static void add_over_keys(float out[SIZE][WIDE], const float *keys, long pitch, float weights[][WIDE], long count) {
    multiply(*out, WIDE, (Strided){keys, 1, pitch}, *weights, WIDE, SIZE, 2, count, 1, 0);
}

// Take `count` more keys' scores into a running softmax: its highest score, its total and its weighted values.
INLINE void absorb(float top[WIDE], float total[WIDE], float mixed[SIZE][WIDE], float odds[][WIDE], const float *values,
                   long pitch, long count) {
    float shrink[WIDE];
    memcpy(shrink, top, sizeof shrink);
    EACH(j, count) ACROSS(w, WIDE) top[w] = MAX(top[w], odds[j][w]);
    ACROSS(w, WIDE) shrink[w] = exponential(shrink[w] - top[w]), total[w] *= shrink[w];
    EACH(d, SIZE) ACROSS(w, WIDE) mixed[d][w] *= shrink[w];
    EACH(j, count) ACROSS(w, WIDE) odds[j][w] = exponential(odds[j][w] - top[w]), total[w] += odds[j][w];
    add_over_keys(mixed, values, pitch, odds, count);
}
