// Choose a row's next token from its logits. `distribution.draw` defines this, and takes the same random numbers.
#include "vectors.h"

enum { STRETCH = 512 };  // A token is found by the totals of stretches of the vocabulary, and then within one of them.

// `c_structs.py` has the same fields. The last three are the results.
typedef struct {
    double (*uniform)(void *generator);  // numpy's own function for a number from 0 up to 1.
    void *generator;
    const unsigned char *allowed;  // Null, or [vocabulary].
    const long *seen;              // The row's tokens so far, if there is a penalty.
    long seen_count, top_k, measure;
    float temperature, top_p, min_p, penalty;
    long token;
    float logprob, entropy;
} Draw;

INLINE float largest(const float *x, long count) {
    float top = -INFINITY;
    ACROSS(i, count, reduction(max : top)) top = MAX(top, x[i]);
    return top;
}

// Return the sum of the weights that are above `floor`.
INLINE float total_above(const float *weights, long count, float floor) {
    float total = 0;
    ACROSS(i, count, reduction(+ : total)) total += weights[i] > floor ? weights[i] : 0;
    return total;
}

static double stretch_totals(float *totals, const float *weights, long count, float floor) {
    double total = 0;
    for (long at = 0; at < count; at += STRETCH)
        total += totals[at / STRETCH] = total_above(weights + at, MIN(STRETCH, count - at), floor);
    return total;
}

// Return the k-th largest score, by bisection between the largest and the smallest that is finite.
static float kth_largest(const float *scores, long count, long k, float top) {
    float low = top, high = nextafterf(top, INFINITY);  // At least k scores reach `low`, and fewer reach `high`.
    ACROSS(i, count, reduction(min : low)) low = MIN(low, scores[i] > -INFINITY ? scores[i] : top);
    for (float middle; middle = low / 2 + high / 2, low < middle && middle < high;) {
        int reaching = 0;
        ACROSS(i, count, reduction(+ : reaching)) reaching += scores[i] >= middle;
        if (reaching == k) return middle;
        if (reaching > k) low = middle;
        else high = middle;
    }
    return low;
}

// Return the first token at which the weights above `floor` add up to `goal`.
static long token_at(double goal, const float *totals, const float *weights, long count, float floor) {
    long start = 0, token = -1;
    for (long at = 0; at < count && goal > 0; at += STRETCH)
        if (totals[at / STRETCH] > 0) start = at, goal -= totals[at / STRETCH];
    goal += totals[start / STRETCH];
    for (long at = start; at < MIN(count, start + STRETCH) && (goal > 0 || token < 0); at++)
        if (weights[at] > floor) token = at, goal -= weights[at];
    return MAX(token, 0);  // Only NaN leaves none.
}

// Draw from the scores, which become weights. Top-p is by rejection, as `distribution.draw` explains.
static long sample(const Draw *draw, float *scores, long count) {
    const float top = largest(scores, count), inverse = 1 / draw->temperature;
    const float kth = 0 < draw->top_k && draw->top_k < count ? kth_largest(scores, count, draw->top_k, top) : -INFINITY;
    float *weights = scores, totals[count / STRETCH + 1];
    ACROSS(i, count) weights[i] = scores[i] < kth ? 0 : exponential((scores[i] - top) * inverse);

    const double whole = stretch_totals(totals, weights, count, 0);
    const float floor = draw->min_p ? nextafterf(draw->min_p, 0) : 0;  // The largest weight is 1.
    double total = floor ? stretch_totals(totals, weights, count, floor) : whole;
    long token = token_at((1 - draw->uniform(draw->generator)) * total, totals, weights, count, floor);
    while (draw->top_p < 1) {
        total = stretch_totals(totals, weights, count, weights[token]);  // Of the tokens that are likelier.
        if (!(total > 0 && total >= draw->top_p * whole)) break;
        token = token_at((1 - draw->uniform(draw->generator)) * total, totals, weights, count, weights[token]);
    }
    return token;
}

INLINE void copy_allowed(float *scores, const float *logits, const unsigned char *allowed, long count) {
    if (allowed) { ACROSS(i, count) scores[i] = allowed[i] ? logits[i] : -INFINITY; }
    else memcpy(scores, logits, count * sizeof *scores);
}

// Find the drawn token's log-probability, and the entropy, at the temperature alone.
static void measure(Draw *draw, const float *scores, long count) {
    const float top = largest(scores, count), inverse = draw->temperature ? 1 / draw->temperature : 1;
    double total = 0, weighted = 0;
    for (long at = 0; at < count; at += STRETCH) {
        float some = 0, some_weighted = 0;
        ACROSS(i, MIN(STRETCH, count - at), reduction(+ : some, some_weighted)) {
            const float scaled = MAX(-80, (scores[at + i] - top) * inverse), weight = exponential(scaled);
            some += weight, some_weighted += weight * scaled;
        }
        total += some, weighted += some_weighted;
    }
    draw->logprob = MAX(-80, (scores[draw->token] - top) * inverse - log(total));
    draw->entropy = log(total) - weighted / total;
}

// Make every draw, shared among the threads of the caller's parallel region. `logits` is [row, vocabulary], and
// `row_of` has each draw's row.
static void draw_tokens(Draw *draws, const float *logits, const long *row_of, long count, long vocabulary) {
    float *scores = malloc(vocabulary * sizeof *scores);
#pragma omp for schedule(dynamic) nowait
    EACH(index, count) {
        Draw *draw = draws + index;
        const float *own = logits + row_of[index] * vocabulary;
        copy_allowed(scores, own, draw->allowed, vocabulary);
        EACH(i, draw->seen_count) {
            const long token = draw->seen[i];  // An image's tokens are negative.
            if (token < 0 || token >= vocabulary || (draw->allowed && !draw->allowed[token])) continue;
            scores[token] = own[token] < 0 ? own[token] * draw->penalty : own[token] / draw->penalty;
        }

        if (draw->temperature) draw->token = sample(draw, scores, vocabulary);
        else {
            const float top = largest(scores, vocabulary);
            for (draw->token = 0; draw->token < vocabulary - 1 && scores[draw->token] < top;) draw->token++;
        }
        if (draw->measure) copy_allowed(scores, own, draw->allowed, vocabulary), measure(draw, scores, vocabulary);
    }
    free(scores);
}

void draw(Draw *draws, const float *logits, const long *row_of, long count, long vocabulary) {
#pragma omp parallel if (count > 1)
    draw_tokens(draws, logits, row_of, count, vocabulary);
}
