// Attention for one new token in each row. q and out are [row, head, SIZE]; the cache is [row, head, length, SIZE].
#include "lanes.h"

enum { RUN = 32 };

// Queries of the first key head, whose rows share a start with `twin`.
typedef struct { long twin, count, query[WIDE]; } Block;

// A block's softmax over the shared keys, as matrix products. `out`, `tops` and `totals` are left to be carried on.
static void begin_together(float *out, float *tops, float *totals, const float *q, const float *keys,
                           const float *values, const Block *block, long shared, float scale) {
    _Alignas(64) float query[SIZE][WIDE], mixed[SIZE][WIDE] = {0}, odds[RUN][WIDE], top[WIDE], total[WIDE] = {0};
    EACH(w, WIDE) EACH(d, SIZE) query[d][w] = q[block->query[MIN(w, block->count - 1)] * SIZE + d] * scale;
    EACH(w, WIDE) top[w] = -1e30f;
    for (long start = 0; start < shared; start += RUN) {
        by_key(odds, keys + start * SIZE, SIZE, query, MIN(RUN, shared - start));
        absorb(top, total, mixed, odds, values + start * SIZE, SIZE, MIN(RUN, shared - start));
    }
    EACH(w, block->count) {
        tops[block->query[w]] = top[w], totals[block->query[w]] = total[w];
        EACH(d, SIZE) out[block->query[w] * SIZE + d] = mixed[d][w];
    }
}

// The work is shared among the threads of the caller's parallel region. `places` holds three lists: each row's
// position, its twin, and how many first positions the two share. Those are read from the twin, and once for all its
// rows where they fill enough lanes. A `window` of 0 is none. `softmaxes` has room for two floats for each query.
static void attend_cached(float *out, float *softmaxes, const float *q, const float *k, const float *v, float *keys,
                          float *values, const long *places, long rows, long heads, long key_heads, long length,
                          long window, float scale) {
    const long group = heads / key_heads, *positions = places, *twins = places + rows, *shared = places + 2 * rows;
    long members[rows], begun[rows], blocks = 0;
    float *tops = softmaxes, *totals = softmaxes + rows * heads;
    Block together[rows + rows * group / WIDE];
    EACH(row, rows) members[row] = begun[row] = 0;
    EACH(row, rows) members[twins[row]]++;
    EACH(twin, rows) if (shared[twin] >= RUN && members[twin] * group >= WIDE / 4)
        EACH(row, rows) if (twins[row] == twin && (!window || positions[row] < window)) EACH(g, group) {
            if (!blocks || together[blocks - 1].twin != twin || together[blocks - 1].count == WIDE)
                together[blocks++] = (Block){.twin = twin};
            Block *last = together + blocks - 1;
            last->query[last->count++] = row * heads + g, begun[row] = shared[twin];
        }
    if (blocks) {
#pragma omp for collapse(2) schedule(dynamic)
        EACH(head, key_heads) EACH(at, blocks) {
            const long first = head * group, twin = together[at].twin, from = (twin * key_heads + head) * length * SIZE;
            begin_together(out + first * SIZE, tops + first, totals + first, q + first * SIZE, keys + from,
                           values + from, together + at, shared[twin], scale);
        }
    }
#pragma omp for collapse(2) schedule(guided)
    EACH(head, key_heads) EACH(row, rows) {
        const long first = (row * heads + head * group) * SIZE;
        const long line = row * key_heads + head, newest = (line * length + positions[row]) * SIZE;
        ACROSS(d, SIZE) keys[newest + d] = k[line * SIZE + d], values[newest + d] = v[line * SIZE + d];
        float top[group], total[group];
        EACH(g, group) top[g] = begun[row] ? tops[first / SIZE + g] : -1e30f;
        EACH(g, group) total[g] = begun[row] ? totals[first / SIZE + g] : 0;
        if (!begun[row]) memset(out + first, 0, group * SIZE * sizeof(float));
        const long oldest = window ? positions[row] + 1 - window : 0;
        for (long start = MAX(begun[row], oldest); start <= positions[row]; start += RUN) {
            long count = MIN(RUN, positions[row] + 1 - start), source = start + RUN <= shared[row] ? twins[row] : row;
            long from = ((source * key_heads + head) * length + start) * SIZE;
            EACH(g, group) {
                const float *query = q + first + g * SIZE;
                float odds[RUN], mixed[SIZE], highest = top[g], sum = 0;
                EACH(j, count) {
                    // Asking for the next run a little at a time keeps memory busy during the arithmetic.
                    for (long at = (RUN + j) * SIZE + g * 16; at < (RUN + j + 1) * SIZE; at += group * 16)
                        __builtin_prefetch(keys + from + at), __builtin_prefetch(values + from + at);
                    odds[j] = dot(query, keys + from + j * SIZE, SIZE) * scale;
                    highest = MAX(highest, odds[j]);
                }
                for (long j = count; j < RUN; j++) odds[j] = -INFINITY;
                ACROSS(j, RUN, reduction(+ : sum)) odds[j] = exponential(odds[j] - highest), sum += odds[j];
                float shrink = exponential(top[g] - highest);
                top[g] = highest, total[g] = total[g] * shrink + sum;
                ACROSS(d, SIZE) mixed[d] = out[first + g * SIZE + d] * shrink;
                EACH(j, count) ACROSS(d, SIZE) mixed[d] += odds[j] * values[from + j * SIZE + d];
                memcpy(out + first + g * SIZE, mixed, sizeof mixed);
            }
        }
        EACH(g, group) ACROSS(d, SIZE) out[first + g * SIZE + d] /= total[g];
    }
}

void attend(float *out, const float *q, const float *k, const float *v, float *keys, float *values, const long *places,
            long rows, long heads, long key_heads, long length, long window, float scale) {
    float softmaxes[2 * rows * heads];
#pragma omp parallel
    attend_cached(out, softmaxes, q, k, v, keys, values, places, rows, heads, key_heads, length, window, scale);
}
