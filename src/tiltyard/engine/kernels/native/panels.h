// Lay out a block of a matrix in panels, whose rows lie along the vector lanes. The file that includes this sets DEEP,
// the most inputs in a panel.
#include "vectors.h"

enum { AHEAD = 12 };  // Rows of a weight to ask for in advance.
typedef float Panel[DEEP][WIDE];
typedef float four __attribute__((vector_size(16), aligned(4)));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

// Interleaving four rows twice transposes them.
INLINE void transpose(float *to, long to_pitch, const float *from, long from_pitch) {
    four rows[4], mixed[4];
    EACH(i, 4) rows[i] = *(const four *)(from + i * from_pitch);
    EACH(pass, 2) {
        EACH(i, 2) {
            mixed[2 * i] = SHUFFLE(rows[i], rows[i + 2], 0, 4, 1, 5);
            mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + 2], 2, 6, 3, 7);
        }
        EACH(i, 4) rows[i] = mixed[i];
    }
    EACH(i, 4) *(four *)(to + i * to_pitch) = rows[i];
}

// A weight is copied if it is transposed already, and otherwise turned in fours or, at odd sizes, one by one.
static void lay_out(Panel *panels, Strided weight, long columns, long depth) {
    if (columns % WIDE == 0 && weight.down == 1) {
        EACH(k, depth) EACH(p, columns / WIDE) {
            const float *from = weight.at + k * weight.across + p * WIDE;
            for (long w = 0; w < WIDE; w += 16) __builtin_prefetch(from + AHEAD * weight.across + w);
            memcpy(panels[p][k], from, sizeof panels[p][k]);
        }
        return;
    }
    if (columns % WIDE) memset(panels[columns / WIDE], 0, depth * sizeof **panels);
    if (columns % 4 == 0 && depth % 4 == 0 && weight.across == 1)
        for (long n = 0; n < columns; n += 4) for (long k = 0; k < depth; k += 4) {
            __builtin_prefetch(weight.at + (n + 4 + k / 4 % 4) * weight.down + k);
            transpose(&panels[n / WIDE][k][n % WIDE], WIDE, weight.at + n * weight.down + k, weight.down);
        }
    else EACH(k, depth) EACH(n, columns) panels[n / WIDE][k][n % WIDE] = weight.at[n * weight.down + k * weight.across];
}
