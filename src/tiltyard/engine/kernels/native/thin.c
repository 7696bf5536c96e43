// x @ weight.T in fp32 for an x of few rows. Those lie along the vector lanes, so the weight is read once, where it is.
#include "vectors.h"

enum { BLOCK = 48 };

// A weight may come in several parts, such as those of queries, keys and values. Each is [output, input].
typedef struct { const float *weight; long outputs; } Part;

// out = x @ weight.T + bias, shared among the threads of the caller's parallel region. `bias` may be null.
static void multiply_thin(float *out, const float *x, const Part *part, const float *bias, long rows, long outputs,
                          long inputs) {
    // Each thread lays x out for itself, as [panel, input, width].
    const long width = rows <= LANES ? LANES : WIDE, panels = (rows + width - 1) / width;
    float *lanes = calloc(panels * inputs * width + 16, sizeof(float)), *laid_out = lanes + (-(size_t)lanes % 64) / 4;
    EACH(row, rows) EACH(k, inputs) laid_out[(row / width * inputs + k) * width + row % width] = x[row * inputs + k];

    for (long left = 0; left < outputs; left += part++->outputs) {
#pragma omp for schedule(guided) nowait
        for (long first = 0; first < part->outputs; first += BLOCK) EACH(panel, panels) {
            _Alignas(64) float sums[BLOCK][WIDE];
            const Strided some = {part->weight + first * inputs, inputs, 1};
            const long count = MIN(BLOCK, part->outputs - first), at = left + first;
            if (width == LANES) multiply(*sums, WIDE, some, laid_out, LANES, count, 1, inputs, 0, 1);
            else multiply(*sums, WIDE, some, laid_out + panel * inputs * WIDE, WIDE, count, 2, inputs, 0, 1);
            EACH(w, MIN(width, rows - panel * width)) EACH(n, count)
                out[(panel * width + w) * outputs + at + n] = sums[n][w] + (bias ? bias[at + n] : 0);
        }
    }
    free(lanes);
#pragma omp barrier
}

void thin(float *out, const float *x, const float *weight, long rows, long outputs, long inputs) {
#pragma omp parallel
    multiply_thin(out, x, &(Part){weight, outputs}, NULL, rows, outputs, inputs);
}
