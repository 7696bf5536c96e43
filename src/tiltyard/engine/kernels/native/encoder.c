// An encoder's attention over texts that lie end to end, its dropout and its GELU.
// Tensors are [token, head, SIZE].
// Dropout stores no mask. Whether a number is kept is a hash of a seed and its place, which the backward pass repeats.
#include "vectors.h"

enum { PADDED = (SIZE + LANES - 1) / LANES * LANES, QUERIES = 32 };  // Queries are taken QUERIES at a time.

INLINE unsigned mixed(unsigned x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// The factor that dropout gives place i of a row: 0, or 1 / (1 - rate).
INLINE float kept(unsigned row_seed, unsigned i, float rate) {
    return (int)(mixed(row_seed + i * 0x9e3779b9u) >> 8) >= (int)(rate * 0x1p24f) ? 1 / (1 - rate) : 0;
}

// out = dropout(x), plus `residual` if that is not null.
void dropout(float *out, const float *x, const float *residual, long rows, long width, float rate, long seed) {
#pragma omp parallel for if (rows * width > 16384)
    EACH(row, rows) {
        const unsigned row_seed = mixed(seed + row);
        const long at = row * width;
        if (residual) { ACROSS(i, width) out[at + i] = x[at + i] * kept(row_seed, i, rate) + residual[at + i]; }
        else { ACROSS(i, width) out[at + i] = x[at + i] * kept(row_seed, i, rate); }
    }
}

// The normal distribution function, within 1e-7 (Abramowitz and Stegun, 7.1.26). `bell` is exp(-x^2 / 2).
INLINE float normal_cdf(float x, float bell) {
    const float t = 1 / (1 + 0.231641888f * fabsf(x));
    const float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const float tail = 0.5f * t * series * bell;
    return x < 0 ? tail : 1 - tail;
}

void gelu(float *out, const float *x, long count) {
#pragma omp parallel for simd if (parallel : count > 16384)
    EACH(i, count) out[i] = x[i] * normal_cdf(x[i], exponential(-0.5f * x[i] * x[i]));
}

void gelu_back(float *out, const float *grad, const float *x, long count) {
#pragma omp parallel for simd if (parallel : count > 16384)
    EACH(i, count) {
        const float bell = exponential(-0.5f * x[i] * x[i]);
        out[i] = grad[i] * (normal_cdf(x[i], bell) + x[i] * bell * 0.398942280f);
    }
}

// out (+)= a @ b, where b's rows are `width` numbers wide, and that is a multiple of LANES.
static void matmul(float *out, Strided a, const float *b, long rows, long width, long depth, int add) {
    long left = 0;
    for (; left + WIDE <= width; left += WIDE) multiply(out + left, width, a, b + left, width, rows, 2, depth, add, 0);
    if (left < width) multiply(out + left, width, a, b + left, width, rows, 1, depth, add, 0);
}

// One head of one text. Its tokens lie `pitch` apart from `at`, and `width` is its length in whole vectors.
typedef struct { long at, pitch, length, width; } Head;

INLINE Head head_of(const long *starts, long text, long head, long heads) {
    long length = starts[text + 1] - starts[text];
    return (Head){(starts[text] * heads + head) * SIZE, heads * SIZE, length, (length + LANES - 1) / LANES * LANES};
}

INLINE void read_rows(float *to, const float *from, Head h) {
    EACH(j, h.length) ACROSS(d, PADDED) to[j * PADDED + d] = d < SIZE ? from[h.at + j * h.pitch + d] : 0;
}

INLINE void read_transposed(float *to, const float *from, Head h) {
    EACH(d, SIZE) ACROSS(w, LANES) to[(d + 1) * h.width - LANES + w] = 0;
    EACH(j, h.length) EACH(d, SIZE) to[d * h.width + j] = from[h.at + j * h.pitch + d];
}

INLINE void write_rows(float *to, const float *from, Head h, long top, long count) {
    EACH(i, count) memcpy(to + h.at + (top + i) * h.pitch, from + i * PADDED, SIZE * sizeof *to);
}

// Turn a query's products with the keys into probabilities. Those past the text's end become 0.
INLINE void softmax(float *row, Head h, float scale, const float *bias) {
    const int length = h.length;
    float top = -INFINITY, total = 0;
    if (bias) EACH(j, length) row[j] += bias[j] / scale;
    ACROSS(j, h.width, reduction(max : top)) row[j] = (int)j < length ? row[j] * scale : -INFINITY, top = MAX(top, row[j]);
    ACROSS(j, h.width, reduction(+ : total)) row[j] = exponential(row[j] - top), total += row[j];
    const float inverse = 1 / total;
    ACROSS(j, h.width) row[j] *= inverse;
}

// `bias` is null, or [head, 2 * longest - 1] by the key's position less the query's, with 0 in the middle.
#define BIAS_AT(head, query) ((head) * (2 * longest - 1) + longest - 1 - (query))
#define ROW_SEED(h, query) mixed(seed + (h.at + (query) * h.pitch) / SIZE)

void attend(float *out, const float *q, const float *k, const float *v, const float *bias, const long *starts,
            long texts, long heads, long longest, float scale, float rate, long seed) {
#pragma omp parallel
    {
        const long room = (longest + QUERIES + LANES) / LANES * LANES * MAX(PADDED, QUERIES);
        float *keys = aligned_alloc(64, 4 * room * sizeof *keys), *values = keys + room;
        float *odds = keys + 2 * room, *result = keys + 3 * room;
#pragma omp for collapse(2) schedule(dynamic, 4) nowait
        EACH(text, texts) EACH(head, heads) {
            const Head h = head_of(starts, text, head, heads);
            read_transposed(keys, k, h), read_rows(values, v, h);
            for (long top = 0; top < h.length; top += QUERIES) {
                const long count = MIN(QUERIES, h.length - top);
                matmul(odds, (Strided){q + h.at + top * h.pitch, h.pitch, 1}, keys, count, h.width, SIZE, 0);
                EACH(i, count) {
                    float *row = odds + i * h.width;
                    const unsigned row_seed = ROW_SEED(h, top + i);
                    softmax(row, h, scale, bias ? bias + BIAS_AT(head, top + i) : NULL);
                    if (rate) { ACROSS(j, h.width) row[j] *= kept(row_seed, j, rate); }
                }
                matmul(result, (Strided){odds, h.width, 1}, values, count, PADDED, h.length, 0);
                write_rows(out, result, h, top, count);
            }
        }
        free(keys);
    }
}

// The probabilities are computed again. `bias_grad` starts at zero, and has one table like `bias` for each text.
void attend_back(float *q_grad, float *k_grad, float *v_grad, float *bias_grad, const float *grad, const float *q,
                 const float *k, const float *v, const float *bias, const long *starts, long texts, long heads,
                 long longest, float scale, float rate, long seed) {
#pragma omp parallel
    {
        const long room = (longest + QUERIES + LANES) / LANES * LANES * MAX(PADDED, QUERIES);
        float *keys = aligned_alloc(64, 10 * room * sizeof *keys), *values = keys + room, *key_rows = keys + 2 * room;
        float *query_rows = keys + 3 * room, *grad_rows = keys + 4 * room, *odds = keys + 5 * room;
        float *slopes = keys + 6 * room, *query_sums = keys + 7 * room, *key_sums = keys + 8 * room;
        float *value_sums = keys + 9 * room;
#pragma omp for collapse(2) schedule(dynamic, 4) nowait
        EACH(text, texts) EACH(head, heads) {
            const Head h = head_of(starts, text, head, heads);
            read_transposed(keys, k, h), read_transposed(values, v, h);
            read_rows(key_rows, k, h), read_rows(query_rows, q, h), read_rows(grad_rows, grad, h);
            for (long top = 0; top < h.length; top += QUERIES) {
                const long count = MIN(QUERIES, h.length - top);
                const float *queries = query_rows + top * PADDED, *grads = grad_rows + top * PADDED;
                matmul(odds, (Strided){queries, PADDED, 1}, keys, count, h.width, SIZE, 0);
                matmul(slopes, (Strided){grads, PADDED, 1}, values, count, h.width, SIZE, 0);
                EACH(i, count) {
                    float *row = odds + i * h.width, *slope = slopes + i * h.width, mean = 0;
                    const unsigned row_seed = ROW_SEED(h, top + i);
                    softmax(row, h, scale, bias ? bias + BIAS_AT(head, top + i) : NULL);
                    ACROSS(j, h.width, reduction(+ : mean)) slope[j] *= kept(row_seed, j, rate), mean += slope[j] * row[j];
                    ACROSS(j, h.width) slope[j] = (slope[j] - mean) * row[j] * scale, row[j] *= kept(row_seed, j, rate);
                    if (bias) EACH(j, h.length) bias_grad[BIAS_AT(text * heads + head, top + i) + j] += slope[j] / scale;
                }
                matmul(query_sums, (Strided){slopes, h.width, 1}, key_rows, count, PADDED, h.length, 0);
                matmul(key_sums, (Strided){slopes, 1, h.width}, queries, h.length, PADDED, count, top > 0);
                matmul(value_sums, (Strided){odds, 1, h.width}, grads, h.length, PADDED, count, top > 0);
                write_rows(q_grad, query_sums, h, top, count);
            }
            write_rows(k_grad, key_sums, h, 0, h.length), write_rows(v_grad, value_sums, h, 0, h.length);
        }
        free(keys);
    }
}
