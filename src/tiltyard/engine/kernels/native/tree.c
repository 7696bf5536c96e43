// Attention over a prefix tree. Token i sees token j when j <= i < ends[j]. Tensors are [token, head, SIZE].
// The queries of one key head lie along the vector lanes.
#include "lanes.h"

enum { RUN = 64, PADDED = (SIZE + WIDE - 1) / WIDE * WIDE };

typedef struct {
    long count, row[WIDE];  // Each lane's row of q. Spare lanes repeat the last.
    int token[WIDE];
} Queries;

INLINE Queries queries_at(long first, long tokens, long heads, long group, long key_head) {
    Queries these = {.count = MIN(WIDE, tokens * group - first)};
    EACH(w, WIDE) {
        long query = first + MIN(w, these.count - 1);
        these.token[w] = query / group;
        these.row[w] = query / group * heads + key_head * group + query % group;
    }
    return these;
}

// Move `start` to the next key that any of the queries sees, and count those that follow it without a gap.
INLINE long next_run(long *start, const Queries *these, const long *ends) {
    long first = these->token[0], last = these->token[WIDE - 1], count = 0;
    while (*start <= last && ends[*start] <= first) *start = ends[*start];
    while (count < RUN && *start + count <= last && ends[*start + count] > first) count++;
    return count;
}

static void add_over_queries(float *out, float weights[][WIDE], float rows[][PADDED], long count, long queries) {
    for (long d = 0; d < PADDED; d += WIDE)
        multiply(out + d, PADDED, (Strided){*weights, WIDE, 1}, *rows + d, PADDED, count, 2, queries, 1, 0);
}

INLINE void hide(float scores[][WIDE], const Queries *these, const long *ends, long start, long count) {
    EACH(j, count) {
        int key = start + j, end = ends[key];
        ACROSS(w, WIDE) scores[j][w] = (key <= these->token[w]) & (these->token[w] < end) ? scores[j][w] : -INFINITY;
    }
}

void forward(float *out, float *lse, const float *q, const float *k, const float *v, const long *ends, long tokens,
             long heads, long key_heads, float scale) {
    const long group = heads / key_heads, pitch = key_heads * SIZE;
#pragma omp parallel for collapse(2) schedule(dynamic, 4)
    EACH(head, key_heads) for (long first = 0; first < tokens * group; first += WIDE) {
        Queries these = queries_at(first, tokens, heads, group, head);
        _Alignas(64) float query[SIZE][WIDE], mixed[SIZE][WIDE] = {0}, odds[RUN][WIDE], top[WIDE], total[WIDE] = {0};
        EACH(w, WIDE) EACH(d, SIZE) query[d][w] = q[these.row[w] * SIZE + d] * scale;
        EACH(w, WIDE) top[w] = -1e30f;
        for (long start = 0, count; (count = next_run(&start, &these, ends)); start += count) {
            by_key(odds, k + start * pitch + head * SIZE, pitch, query, count);
            hide(odds, &these, ends, start, count);
            absorb(top, total, mixed, odds, v + start * pitch + head * SIZE, pitch, count);
        }
        EACH(d, SIZE) ACROSS(w, WIDE) mixed[d][w] /= total[w];
        EACH(w, these.count) {
            lse[these.row[w]] = top[w] + logf(total[w]);
            EACH(d, SIZE) out[these.row[w] * SIZE + d] = mixed[d][w];
        }
    }
}

long padded(void) { return PADDED; }

// dk and dv are [part, key head, token, PADDED] and start at zero. A part has one writer, so sums keep their order.
void backward(float *dq, float *dk, float *dv, const float *grad, const float *q, const float *k, const float *v,
              const float *out, const float *lse, const long *ends, long tokens, long heads, long key_heads,
              long parts, float scale) {
    const long group = heads / key_heads, pitch = key_heads * SIZE;
#pragma omp parallel for collapse(2) schedule(dynamic)
    EACH(part, parts) EACH(head, key_heads)
    for (long first = part * WIDE; first < tokens * group; first += parts * WIDE) {
        Queries these = queries_at(first, tokens, heads, group, head);
        _Alignas(64) float query[SIZE][WIDE], pull[SIZE][WIDE], query_rows[WIDE][PADDED], pull_rows[WIDE][PADDED];
        _Alignas(64) float query_grad[SIZE][WIDE] = {0}, odds[RUN][WIDE], slopes[RUN][WIDE], shift[WIDE], mean[WIDE];
        EACH(w, WIDE) {
            long at = these.row[w] * SIZE;
            float along = 0;
            ACROSS(d, SIZE, reduction(+ : along)) {
                query_rows[w][d] = q[at + d] * scale, pull_rows[w][d] = grad[at + d];
                along += grad[at + d] * out[at + d];
            }
            for (long d = SIZE; d < PADDED; d++) query_rows[w][d] = pull_rows[w][d] = 0;
            EACH(d, SIZE) query[d][w] = query_rows[w][d], pull[d][w] = pull_rows[w][d];
            shift[w] = lse[these.row[w]], mean[w] = along;
        }
        for (long start = 0, count; (count = next_run(&start, &these, ends)); start += count) {
            long from = start * pitch + head * SIZE, into = ((part * key_heads + head) * tokens + start) * PADDED;
            by_key(odds, k + from, pitch, query, count);
            by_key(slopes, v + from, pitch, pull, count);
            hide(odds, &these, ends, start, count);
            EACH(j, count) ACROSS(w, WIDE) {
                odds[j][w] = exponential(odds[j][w] - shift[w]);
                slopes[j][w] = odds[j][w] * (slopes[j][w] - mean[w]);
            }
            add_over_keys(query_grad, k + from, pitch, slopes, count);
            add_over_queries(dk + into, slopes, query_rows, count, these.count);
            add_over_queries(dv + into, odds, pull_rows, count, these.count);
        }
        EACH(w, these.count) EACH(d, SIZE) dq[these.row[w] * SIZE + d] = query_grad[d][w] * scale;
    }
}
