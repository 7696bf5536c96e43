// One decode step of the lean decoder in one parallel region: every layer, the head and the draw, for one new token in
// each row. `decoder.lean_hidden` defines it. Every thread runs `step`'s whole sequence, and each stage shares out its
// work and ends with a barrier.
#include "decode.c"
#include "draw.c"
#include "packed.c"
#include "rows.c"
#include "thin.c"

// `c_structs.py` has the same fields as each of these.

// Linear layers that read one input, as one matrix. In fp32 it has up to three parts, and packed it has one.
typedef struct { long arithmetic, inputs, outputs; const float *bias; Part parts[3]; } Linear;

typedef struct {
    // The weights of the norms. One that the family lacks is null.
    const float *attention_norm, *q_norm, *k_norm, *attention_out_norm, *mlp_norm, *mlp_out_norm;
    Linear qkv, attention_out, gate_up, down;
    const float *cosines, *sines;  // [position, SIZE] and [position, rotated], or null in a layer with no rotation.
    long rotated;                  // How many pairs of a head's channels rotate.
    long window;                   // 0 for none.
    float *keys, *values;          // The cache, [slot, key head, length, SIZE].
} Layer;

typedef struct {
    const Layer *layers;
    long layer_count, length, gelu;
    const float *final_norm;
    Linear head;
    float scale, epsilon;
} Model;

// A step's rows and its work space. Slots that are equal so far share a row.
typedef struct {
    long rows, slots;
    const long *places;             // As for `attend_cached`.
    const long *row_of, *slot_of;   // Each slot's row, and each row's first slot.
    float *hidden, *x, *update;     // [row, width]: the residual stream, its norm, and what is next added to it.
    float *joined, *inner;          // [row, any layer's outputs]: several layers' outputs, and the next one's input.
    float *q, *k, *v, *attended;    // [slot, head, SIZE]
    float *softmaxes;
} Batch;

static void project(float *out, const float *x, const Linear *linear, long rows) {
    const long outputs = linear->outputs, inputs = linear->inputs;
    if (linear->arithmetic == FP32) multiply_thin(out, x, linear->parts, linear->bias, rows, outputs, inputs);
    else multiply_packed(out, (Strided){x, inputs, 1}, (const char *)linear->parts->weight, linear->bias, 0, rows,
                         outputs, inputs, linear->arithmetic);
}

// hidden += update, after `update_norm` if that is not null. Then x = norm(hidden).
static void add_and_normalise(const Batch *batch, const float *update_norm, const float *norm, long width,
                              float epsilon) {
#pragma omp for
    EACH(row, batch->rows) {
        float *hidden = batch->hidden + row * width, *update = batch->update + row * width;
        if (update_norm) normalise_row(update, update, update_norm, width, epsilon);
        ACROSS(i, width) hidden[i] += update[i];
        normalise_row(batch->x + row * width, hidden, norm, width, epsilon);
    }
}

// Copy `heads` heads of queries or keys, each after its norm and the rotation of its position.
static void prepare_heads(float *to, const float *from, long heads, const float *norm, const Layer *layer,
                          long position, float epsilon) {
    memcpy(to, from, heads * SIZE * sizeof *to);
    EACH(head, heads) {
        float *first = to + head * SIZE, *second = first + layer->rotated;
        if (norm) normalise_row(first, first, norm, SIZE, epsilon);
        if (layer->cosines) ACROSS(d, layer->rotated) {
            const float cosine = layer->cosines[position * SIZE + d];
            const float sine = layer->sines[position * layer->rotated + d];
            const float was = first[d];
            first[d] = was * cosine - second[d] * sine;
            second[d] = second[d] * cosine + was * sine;
        }
    }
}

// update = attention(x). Every slot gains its key and value.
static void attention(const Batch *batch, const Model *model, const Layer *layer) {
    const long q_width = layer->attention_out.inputs, k_width = (layer->qkv.outputs - q_width) / 2;
    project(batch->joined, batch->x, &layer->qkv, batch->rows);
#pragma omp for
    EACH(slot, batch->slots) {
        const float *q = batch->joined + batch->row_of[slot] * layer->qkv.outputs, *k = q + q_width, *v = k + k_width;
        const long position = batch->places[slot];
        prepare_heads(batch->q + slot * q_width, q, q_width / SIZE, layer->q_norm, layer, position, model->epsilon);
        prepare_heads(batch->k + slot * k_width, k, k_width / SIZE, layer->k_norm, layer, position, model->epsilon);
        memcpy(batch->v + slot * k_width, v, k_width * sizeof *v);
    }
    attend_cached(batch->attended, batch->softmaxes, batch->q, batch->k, batch->v, layer->keys, layer->values,
                  batch->places, batch->slots, q_width / SIZE, k_width / SIZE, model->length, layer->window,
                  model->scale);
    float *by_row = batch->attended;
    if (batch->rows < batch->slots) {
        by_row = batch->inner;
#pragma omp for
        EACH(row, batch->rows)
            memcpy(by_row + row * q_width, batch->attended + batch->slot_of[row] * q_width, q_width * sizeof(float));
    }
    project(batch->update, by_row, &layer->attention_out, batch->rows);
}

// update = mlp(x)
static void mlp(const Batch *batch, const Model *model, const Layer *layer) {
    const long width = layer->down.inputs;
    project(batch->joined, batch->x, &layer->gate_up, batch->rows);
#pragma omp for
    EACH(row, batch->rows) {
        const float *gate = batch->joined + row * 2 * width;
        gate_row(batch->inner + row * width, gate, gate + width, width, model->gelu);
    }
    project(batch->update, batch->inner, &layer->down, batch->rows);
}

// Return how many floats each of the buffers in a `Batch` has room for.
static long buffer_floats(const Model *model, long slots) {
    long widest = 0;
    EACH(index, model->layer_count) {
        const Layer *layer = model->layers + index;
        widest = MAX(widest, MAX(layer->qkv.inputs, MAX(layer->qkv.outputs, layer->gate_up.outputs)));
    }
    return slots * widest;
}

long scratch_floats(const Model *model, long slots) { return 9 * buffer_floats(model, slots); }

// `hidden` is [row, width]. It comes as the embeddings, and leaves as what the head reads. `logits` is null to leave
// out the head, or else [row, vocabulary]. `draws` has one for each slot, or is null. The rest are as in a `Batch`.
void step(const Model *model, float *hidden, float *logits, Draw *draws, float *scratch, const long *places,
          const long *row_of, const long *slot_of, long rows, long slots) {
    const long room = buffer_floats(model, slots), width = model->layers->qkv.inputs;
    const Batch batch = {
        rows, slots, places, row_of, slot_of, .hidden = hidden,
        .x = scratch, .update = scratch + room, .joined = scratch + 2 * room, .inner = scratch + 3 * room,
        .q = scratch + 4 * room, .k = scratch + 5 * room, .v = scratch + 6 * room, .attended = scratch + 7 * room,
        .softmaxes = scratch + 8 * room};
    memset(batch.update, 0, rows * width * sizeof(float));
#pragma omp parallel
    {
        const float *update_norm = NULL;
        EACH(index, model->layer_count) {
            const Layer *layer = model->layers + index;
            add_and_normalise(&batch, update_norm, layer->attention_norm, width, model->epsilon);
            attention(&batch, model, layer);
            add_and_normalise(&batch, layer->attention_out_norm, layer->mlp_norm, width, model->epsilon);
            mlp(&batch, model, layer);
            update_norm = layer->mlp_out_norm;
        }
        add_and_normalise(&batch, update_norm, model->final_norm, width, model->epsilon);
        if (logits) project(logits, batch.x, &model->head, rows);
        if (draws) draw_tokens(draws, logits, batch.row_of, slots, model->head.outputs);
    }
    memcpy(hidden, batch.x, rows * width * sizeof(float));
}
