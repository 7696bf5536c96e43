// One decode step of the lean decoder: every layer, for one new token in each row. `decoder.lean_hidden` defines it.
#include "decode.c"
#include "rows.c"
#include "thin.c"

typedef void Int8Product(float *out, const float *x, const float *smoothing, const void *integers, const float *scales,
                         const float *row_sums, long rows, long outputs, long inputs);

// `c_step.py` fills these in order. A weight is [output, input]: in int8 if it has `scales`, and otherwise in fp32.
typedef struct { const float *weight, *bias, *smoothing, *scales, *row_sums; long outputs, inputs; } Linear;
typedef struct {
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;  // Only Qwen3 has the middle two.
    Linear q, k, v, o, gate, up, down;
} Layer;
typedef struct { float *keys, *values; } Cache;

static void project(float *out, const float *x, const Linear *layer, long rows, Int8Product *in_int8) {
    const long outputs = layer->outputs, inputs = layer->inputs;
    if (layer->scales) in_int8(out, x, layer->smoothing, layer->weight, layer->scales, layer->row_sums, rows, outputs, inputs);
    else thin(out, x, layer->weight, rows, outputs, inputs);
    if (layer->bias) EACH(row, rows) ACROSS(i, outputs) out[row * outputs + i] += layer->bias[i];
}

// x is [row, head, SIZE], and cosines and sines are [row, SIZE].
static void rotate(float *x, const float *cosines, const float *sines, long rows, long heads) {
    EACH(row, rows) EACH(head, heads) {
        float *first = x + (row * heads + head) * SIZE, *second = first + SIZE / 2;
        ACROSS(d, SIZE / 2) {
            const float cosine = cosines[row * SIZE + d], sine = sines[row * SIZE + d], was = first[d];
            first[d] = was * cosine - second[d] * sine;
            second[d] = second[d] * cosine + was * sine;
        }
    }
}

// to[i] = from[index[i]], for rows of `width` numbers.
static void gather(float *to, const float *from, const long *index, long count, long width) {
    EACH(i, count) memcpy(to + i * width, from + index[i] * width, width * sizeof *to);
}

static void add(float *to, const float *x, long count) { ACROSS(i, count) to[i] += x[i]; }

long scratch_floats(const Layer *layer, long slots) {
    return 7 * slots * MAX(MAX(layer->q.inputs, layer->q.outputs), layer->up.outputs);
}

// `hidden` is [row, width]. It comes as the embeddings, and leaves as the last layer's output. Slots that are equal so
// far share a row: `row_of` has each slot's row, and `slot_of` each row's first slot. `places` is as for `attend`.
void step(float *hidden, float *scratch, const Layer *layers, const Cache *caches, const float *cosines,
          const float *sines, const long *places, const long *row_of, const long *slot_of, Int8Product *in_int8,
          long layer_count, long rows, long slots, long length, float scale, float epsilon) {
    const long room = scratch_floats(layers, slots) / 7;
    float *x = scratch, *q = x + room, *k = q + room, *v = k + room;
    float *slot_q = v + room, *slot_k = slot_q + room, *slot_v = slot_k + room;
    float *gate = q, *up = k;  // Attention is done with these by then.
    EACH(index, layer_count) {
        const Layer *layer = layers + index;
        const long width = layer->q.inputs, heads = layer->q.outputs / SIZE, key_heads = layer->k.outputs / SIZE;

        // Queries, keys and values.
        normalise(x, hidden, layer->attention_norm, rows, width, epsilon);
        project(q, x, &layer->q, rows, in_int8);
        project(k, x, &layer->k, rows, in_int8);
        project(v, x, &layer->v, rows, in_int8);
        if (layer->q_norm) normalise(q, q, layer->q_norm, rows * heads, SIZE, epsilon);
        if (layer->k_norm) normalise(k, k, layer->k_norm, rows * key_heads, SIZE, epsilon);
        rotate(q, cosines, sines, rows, heads);
        rotate(k, cosines, sines, rows, key_heads);

        // Attention, in which every slot gains its key and value.
        gather(slot_q, q, row_of, slots, heads * SIZE);
        gather(slot_k, k, row_of, slots, key_heads * SIZE);
        gather(slot_v, v, row_of, slots, key_heads * SIZE);
        attend(q, slot_q, slot_k, slot_v, caches[index].keys, caches[index].values, places, slots, heads, key_heads,
               length, scale);
        gather(v, q, slot_of, rows, heads * SIZE);
        project(x, v, &layer->o, rows, in_int8);
        add(hidden, x, rows * width);

        // The MLP.
        normalise(x, hidden, layer->mlp_norm, rows, width, epsilon);
        project(gate, x, &layer->gate, rows, in_int8);
        project(up, x, &layer->up, rows, in_int8);
        gated(gate, gate, up, rows, layer->up.outputs);
        project(x, gate, &layer->down, rows, in_int8);
        add(hidden, x, rows * width);
    }
}
