// Work on one row at a time, each in a single pass over memory where torch would make several.
#include "vectors.h"

#define EACH_ROW PRAGMA(omp parallel for if (rows * width > 16384)) for (long at = 0; at < rows * width; at += width)

void normalise(float *out, const float *x, const float *weight, long rows, long width, float epsilon) {
    EACH_ROW {
        float scale = 1 / sqrtf(dot(x + at, x + at, width) / width + epsilon);
        ACROSS(i, width) out[at + i] = x[at + i] * scale * weight[i];
    }
}

void normalise_back(float *out, const float *grad, const float *x, const float *weight, long rows, long width,
                    float epsilon) {
    EACH_ROW {
        float scale = 1 / sqrtf(dot(x + at, x + at, width) / width + epsilon);
        ACROSS(i, width) out[at + i] = grad[at + i] * weight[i];
        float along = dot(out + at, x + at, width) * scale * scale / width;
        ACROSS(i, width) out[at + i] = (out[at + i] - x[at + i] * along) * scale;
    }
}

void gated(float *out, const float *gate, const float *up, long rows, long width) {
    EACH_ROW ACROSS(i, width) out[at + i] = gate[at + i] / (1 + exponential(-gate[at + i])) * up[at + i];
}

void gated_back(float *gate_grad, float *up_grad, const float *grad, const float *gate, const float *up, long rows,
                long width) {
    EACH_ROW ACROSS(i, width) {
        float open = 1 / (1 + exponential(-gate[at + i])), silu = gate[at + i] * open;
        gate_grad[at + i] = grad[at + i] * up[at + i] * (open + silu * (1 - open));
        up_grad[at + i] = grad[at + i] * silu;
    }
}

void quantise(unsigned char *out, float *scales, const float *x, const float *balance, long rows, long width) {
    EACH_ROW scales[at / width] = to_bytes(out + at, x + at, balance, width);
}
