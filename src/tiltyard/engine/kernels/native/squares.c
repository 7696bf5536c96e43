// One block of the chess model over squares (`SquareBlock`), forwards and backwards.
// A position's 64 rows fit in the processor's cache, so each goes through the whole block before the next begins.
// SIZE is the width of a message, which is a quarter of the model's.
#include "vectors.h"

enum { SQUARES = 64, RELATIONS = 8, HEAD = 16, WIDTH = 4 * SIZE, INPUTS = WIDTH + RELATIONS * SIZE };

// The relations as steps on the board: the relation, ranks up, and files to the right. Those of a line come first.
enum { LINE_STEPS = 8, STEPS = 28 };
static const int steps[STEPS][3] = {
    {0, 0, 1}, {0, 0, -1}, {1, 1, 0},  {1, -1, 0},  {2, 1, 1}, {2, -1, -1}, {3, 1, -1}, {3, -1, 1},
    {4, 1, 2}, {4, 1, -2}, {4, -1, 2}, {4, -1, -2}, {4, 2, 1}, {4, 2, -1},  {4, -2, 1}, {4, -2, -1},
    {5, 0, 1}, {5, 0, -1}, {5, 1, 0},  {5, -1, 0},  {5, 1, 1}, {5, -1, -1}, {5, 1, -1}, {5, -1, 1},
    {6, 1, 1}, {6, 1, -1}, {7, -1, 1}, {7, -1, -1},
};

// out (+)= a @ b, where `columns` is a multiple of 16. The strides of `a` are known when this is compiled.
INLINE void product_of(float *out, long pitch, Strided a, const float *b, long step, long rows, long columns, long depth,
                       int add) {
    long column = 0;
    for (; column + WIDE <= columns; column += WIDE)
        multiply(out + column, pitch, a, b + column, step, rows, 2, depth, add, 0);
    if (WIDE > 16 && column < columns) multiply(out + column, pitch, a, b + column, step, rows, 1, depth, add, 0);
}

// out (+)= a @ b, for the rows of one position. Each matrix is followed by the distance between its rows.
static void times(float *out, long pitch, const float *a, long down, const float *b, long step, long columns, long depth,
                  int add) {
    product_of(out, pitch, (Strided){a, down, 1}, b, step, SQUARES, columns, depth, add);
}

// out (+)= a.T @ b, which sums over the rows of one position.
static void transposed_times(float *out, long pitch, const float *a, long across, const float *b, long step, long rows,
                             long columns, int add) {
    product_of(out, pitch, (Strided){a, 1, across}, b, step, rows, columns, SQUARES, add);
}

// Add to each square's row of `out` the row of `in` one step away. On a line, also what passes through that square.
static void gather(float *restrict out, long pitch, const float *restrict in, long step, int up, int right,
                   const float *transparency) {
    float heard[SQUARES][SIZE];
    // A square comes after its neighbour in the step's direction.
    int flip = (up > 0 ? 56 : 0) | (right > 0 ? 7 : 0);
    int neighbour_offset = 8 * up + right;
    if (transparency) memset(heard, 0, sizeof heard);
    for (int rank = abs(up); rank < 8; rank++)
        for (int file = abs(right); file < 8; file++) {
            int square = (8 * rank + file) ^ flip, neighbour = square + neighbour_offset;
            const float *message = in + neighbour * step;
            if (transparency) {
                ACROSS(i, SIZE) heard[square][i] = message[i] + transparency[neighbour] * heard[neighbour][i];
                message = heard[square];
            }
            ACROSS(i, SIZE) out[square * pitch + i] += message[i];
        }
}

static void transpose_head(float out[HEAD][SQUARES], const float *in, long step) {
    EACH(square, SQUARES) EACH(i, HEAD) out[i][square] = in[square * step + i];
}

// What both passes compute of one position before the MLP.
typedef struct {
    long heads, projections;
    float scales[SQUARES];         // The inverse standard deviation of each square's state.
    float inputs[SQUARES][INPUTS];  // The normed state, then the messages that reach the square.
    float *projected;               // [square, projections]: its own message, then queries, keys and values.
    float *weights;                 // [head, square, square], after the softmax.
    float *attended;                // [square, heads * HEAD].
} Position;

static Position *new_position(long heads) {
    long projections = SIZE + 3 * heads * HEAD;
    Position *own = malloc(sizeof *own + sizeof(float) * SQUARES * (projections + heads * (SQUARES + HEAD)));
    own->heads = heads;
    own->projections = projections;
    own->projected = (float *)(own + 1);
    own->weights = own->projected + SQUARES * projections;
    own->attended = own->weights + heads * SQUARES * SQUARES;
    return own;
}

static void softmax(float *scores) {
    float largest = scores[0], sum = 0;
    ACROSS(i, SQUARES, reduction(max : largest)) largest = MAX(largest, scores[i]);
    ACROSS(i, SQUARES, reduction(+ : sum)) sum += scores[i] = exponential(scores[i] - largest);
    ACROSS(i, SQUARES) scores[i] *= 1 / sum;
}

static void prepare(Position *own, const float *hidden, const float *transparency, const float *project_t,
                    const float *bias) {
    EACH(square, SQUARES) {
        const float *state = hidden + square * WIDTH;
        float *normed = own->inputs[square], sum = 0;
        ACROSS(i, WIDTH, reduction(+ : sum)) sum += state[i];
        ACROSS(i, WIDTH) normed[i] = state[i] - sum / WIDTH;
        own->scales[square] = 1 / sqrtf(dot(normed, normed, WIDTH) / WIDTH + 1e-5f);
        ACROSS(i, WIDTH) normed[i] *= own->scales[square];
        memset(normed + WIDTH, 0, sizeof(float) * RELATIONS * SIZE);
    }
    long pitch = own->projections, span = own->heads * HEAD;
    times(own->projected, pitch, own->inputs[0], INPUTS, project_t, pitch, pitch, WIDTH, 0);
    EACH(s, STEPS)
        gather(own->inputs[0] + WIDTH + steps[s][0] * SIZE, INPUTS, own->projected, pitch, steps[s][1], steps[s][2],
               s < LINE_STEPS ? transparency : NULL);

    EACH(head, own->heads) {
        const float *query = own->projected + SIZE + head * HEAD, *key = query + span, *value = key + span;
        float *weights = own->weights + head * SQUARES * SQUARES, key_t[HEAD][SQUARES];
        transpose_head(key_t, key, pitch);
        memcpy(weights, bias + head * SQUARES * SQUARES, sizeof(float) * SQUARES * SQUARES);
        times(weights, SQUARES, query, pitch, key_t[0], SQUARES, SQUARES, HEAD, 1);
        EACH(square, SQUARES) softmax(weights + square * SQUARES);
        times(own->attended + head * HEAD, span, weights, SQUARES, value, pitch, HEAD, SQUARES, 0);
    }
}

// A name that ends in `_t` is a weight's transpose. `inner` keeps the MLP's activations for the backward pass.
void forward(float *out, float *inner, const float *hidden, const float *transparency, const float *project_t,
             const float *up_t, const float *down_t, const float *mix_t, const float *bias, long count, long mlp,
             long heads) {
    PRAGMA(omp parallel) {
        Position *own = new_position(heads);
        PRAGMA(omp for schedule(static)) EACH(n, count) {
            const float *state = hidden + n * SQUARES * WIDTH;
            float *result = out + n * SQUARES * WIDTH, *active = inner + n * SQUARES * mlp;
            prepare(own, state, transparency + n * SQUARES, project_t, bias);
            times(active, mlp, own->inputs[0], INPUTS, up_t, mlp, mlp, INPUTS, 0);
            ACROSS(i, SQUARES * mlp) active[i] = active[i] < 0 ? 0 : active[i];
            memcpy(result, state, sizeof(float) * SQUARES * WIDTH);
            times(result, WIDTH, active, mlp, down_t, WIDTH, WIDTH, mlp, 1);
            if (heads) times(result, WIDTH, own->attended, heads * HEAD, mix_t, WIDTH, WIDTH, heads * HEAD, 1);
        }
        free(own);
    }
}

// Write the gradients of one head's queries, keys and values, and add that of its bias.
static void attention_backward(const Position *own, long head, const float *attended_grad, float *projected_grad,
                               float *bias_grad) {
    long pitch = own->projections, span = own->heads * HEAD, query = SIZE + head * HEAD;
    long key = query + span, value = key + span;
    const float *weights = own->weights + head * SQUARES * SQUARES;
    float value_t[HEAD][SQUARES], scores_grad[SQUARES * SQUARES];
    transpose_head(value_t, own->projected + value, pitch);
    times(scores_grad, SQUARES, attended_grad, span, value_t[0], SQUARES, SQUARES, HEAD, 0);
    for (long row = 0; row < SQUARES * SQUARES; row += SQUARES) {
        float mean = dot(scores_grad + row, weights + row, SQUARES);
        ACROSS(i, SQUARES) bias_grad[row + i] += scores_grad[row + i] = weights[row + i] * (scores_grad[row + i] - mean);
    }
    times(projected_grad + query, pitch, scores_grad, SQUARES, own->projected + key, pitch, HEAD, SQUARES, 0);
    transposed_times(projected_grad + key, pitch, scores_grad, SQUARES, own->projected + query, pitch, SQUARES, HEAD, 0);
    transposed_times(projected_grad + value, pitch, weights, SQUARES, attended_grad, span, SQUARES, HEAD, 0);
}

// The positions are cut into `parts`. Each part adds to its own share of the weights' gradients, which start at zero.
void backward(float *hidden_grad, float *project_grads, float *up_grads, float *down_grads, float *mix_grads,
              float *bias_grads, const float *out_grad, const float *inner, const float *hidden,
              const float *transparency, const float *project_t, const float *project, const float *up,
              const float *down, const float *mix, const float *bias, long count, long mlp, long heads, long parts) {
    PRAGMA(omp parallel for schedule(static)) EACH(part, parts) {
        Position *own = new_position(heads), *grad = new_position(heads);
        float *active_grad = malloc(sizeof(float) * SQUARES * mlp);
        long pitch = own->projections, span = heads * HEAD;
        for (long n = count * part / parts; n < count * (part + 1) / parts; n++) {
            const float *result_grad = out_grad + n * SQUARES * WIDTH, *active = inner + n * SQUARES * mlp;
            prepare(own, hidden + n * SQUARES * WIDTH, transparency + n * SQUARES, project_t, bias);

            // The MLP.
            transposed_times(down_grads + part * WIDTH * mlp, mlp, result_grad, WIDTH, active, mlp, WIDTH, mlp, 1);
            times(active_grad, mlp, result_grad, WIDTH, down, mlp, mlp, WIDTH, 0);
            ACROSS(i, SQUARES * mlp) active_grad[i] = active[i] > 0 ? active_grad[i] : 0;
            transposed_times(up_grads + part * mlp * INPUTS, INPUTS, active_grad, mlp, own->inputs[0], INPUTS, mlp, INPUTS, 1);
            times(grad->inputs[0], INPUTS, active_grad, mlp, up, INPUTS, INPUTS, mlp, 0);

            // A message's gradient takes each step in reverse.
            memset(grad->projected, 0, sizeof(float) * SQUARES * pitch);
            EACH(s, STEPS)
                gather(grad->projected, pitch, grad->inputs[0] + WIDTH + steps[s][0] * SIZE, INPUTS, -steps[s][1],
                       -steps[s][2], s < LINE_STEPS ? transparency + n * SQUARES : NULL);

            if (heads) {
                transposed_times(mix_grads + part * WIDTH * span, span, result_grad, WIDTH, own->attended, span, WIDTH, span, 1);
                times(grad->attended, span, result_grad, WIDTH, mix, span, span, WIDTH, 0);
            }
            EACH(head, heads)
                attention_backward(own, head, grad->attended + head * HEAD, grad->projected,
                                   bias_grads + (part * heads + head) * SQUARES * SQUARES);

            // The projections, the norm, and the residual connection.
            transposed_times(project_grads + part * pitch * WIDTH, WIDTH, grad->projected, pitch, own->inputs[0], INPUTS,
                             pitch, WIDTH, 1);
            times(grad->inputs[0], INPUTS, grad->projected, pitch, project, WIDTH, WIDTH, pitch, 1);
            EACH(square, SQUARES) {
                const float *normed = own->inputs[square], *normed_grad = grad->inputs[square];
                float sum = 0, along = dot(normed_grad, normed, WIDTH) / WIDTH;
                ACROSS(i, WIDTH, reduction(+ : sum)) sum += normed_grad[i];
                float *state_grad = hidden_grad + (n * SQUARES + square) * WIDTH;
                ACROSS(i, WIDTH)
                    state_grad[i] = result_grad[square * WIDTH + i] +
                                    own->scales[square] * (normed_grad[i] - sum / WIDTH - along * normed[i]);
            }
        }
        free(own);
        free(grad);
        free(active_grad);
    }
}
