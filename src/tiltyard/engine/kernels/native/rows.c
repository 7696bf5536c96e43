// Work on one row at a time, each in a single pass over memory where torch would make several.
#include "vectors.h"

#define EACH_ROW PRAGMA(omp parallel for if (rows * width > 16384)) for (long at = 0; at < rows * width; at += width)

INLINE void normalise_row(float *out, const float *x, const float *weight, long width, float epsilon) {
    float scale = 1 / sqrtf(dot(x, x, width) / width + epsilon);
    ACROSS(i, width) out[i] = x[i] * scale * weight[i];
}

void normalise(float *out, const float *x, const float *weight, long rows, long width, float epsilon) {
    EACH_ROW normalise_row(out + at, x + at, weight, width, epsilon);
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

// SiLU and GELU in its tanh form are both x * sigmoid(linear * x + cubic * x^3).
#define COEFFICIENTS(gelu) const float linear = gelu ? 1.59576912f : 1, cubic = gelu ? 0.0713548163f : 0

INLINE void gate_row(float *out, const float *gate, const float *up, long width, long gelu) {
    COEFFICIENTS(gelu);
    ACROSS(i, width) out[i] = gate[i] / (1 + exponential(-gate[i] * (linear + cubic * gate[i] * gate[i]))) * up[i];
}

void gated(float *out, const float *gate, const float *up, long rows, long width, long gelu) {
    EACH_ROW gate_row(out + at, gate + at, up + at, width, gelu);
}

void gated_back(float *gate_grad, float *up_grad, const float *grad, const float *gate, const float *up, long rows,
                long width, long gelu) {
    COEFFICIENTS(gelu);
    EACH_ROW ACROSS(i, width) {
        const float x = gate[at + i], open = 1 / (1 + exponential(-x * (linear + cubic * x * x))), activated = x * open;
        gate_grad[at + i] = grad[at + i] * up[at + i] * (open + activated * (1 - open) * (linear + 3 * cubic * x * x));
        up_grad[at + i] = grad[at + i] * activated;
    }
}

// Round x * balance to bytes around 128, and return what one step is worth.
INLINE float to_bytes(unsigned char *out, const float *x, const float *balance, long count) {
    float top = 0;
    ACROSS(i, count, reduction(max : top)) top = MAX(top, fabsf(x[i] * balance[i]));
    float scale = MAX(top / 127, 1e-30f), inverse = 1 / scale;
    ACROSS(i, count) out[i] = (int)(x[i] * balance[i] * inverse + 128.5f);
    return scale + 0 * dot(x, x, count);  // A NaN must not become an ordinary byte.
}

void quantise(unsigned char *out, float *scales, const float *x, const float *balance, long rows, long width) {
    EACH_ROW scales[at / width] = to_bytes(out + at, x + at, balance, width);
}
