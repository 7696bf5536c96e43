// A sum of matrix products, each x @ weight.T. A block of a weight is laid out along the vector lanes, where it stays
// in the second cache while the rows of x pass over it. An adapter is one more term, and costs no pass of its own.
#include "vectors.h"

int omp_get_max_threads(void);  // Apple's compiler comes without omp.h.

// A block is BLOCK outputs by DEEP inputs, in panels two registers wide. A tile is TALL rows of one panel.
enum { PANELS = 3, BLOCK = PANELS * WIDE, DEEP = 768, TALL = SUMS / 2 };
enum { AHEAD = 12 };  // Rows of a weight to ask for in advance.
typedef struct { const float *x; long pitch, depth; Strided weight; } Term;  // `calls.product` fills these in order.
typedef float Panel[DEEP][WIDE];
typedef float four __attribute__((vector_size(16), aligned(4)));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

// Interleaving four rows twice transposes them.
INLINE void transpose(float to[][WIDE], long column, const float *from, long pitch) {
    four rows[4], mixed[4];
    EACH(i, 4) rows[i] = *(const four *)(from + i * pitch);
    EACH(pass, 2) {
        EACH(i, 2) {
            mixed[2 * i] = SHUFFLE(rows[i], rows[i + 2], 0, 4, 1, 5);
            mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + 2], 2, 6, 3, 7);
        }
        EACH(i, 4) rows[i] = mixed[i];
    }
    EACH(i, 4) *(four *)&to[i][column] = rows[i];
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
            transpose(panels[n / WIDE] + k, n % WIDE, weight.at + n * weight.down + k, weight.down);
        }
    else EACH(k, depth) EACH(n, columns) panels[n / WIDE][k][n % WIDE] = weight.at[n * weight.down + k * weight.across];
}

// A tile that would cross an edge of `out` is computed aside. Below, it moves up, so x needs TALL rows in all.
static void add_block(float *out, long outputs, const float *x, long pitch, Panel *panels, long top, long bottom,
                      long columns, long depth, int add) {
    for (long row = top; row < bottom; row += TALL) for (long left = 0; left < columns; left += WIDE) {
        long first = MIN(row, MAX(0, bottom - TALL));
        Strided some = {x + first * pitch, pitch, 1};
        float *into = out + row * outputs + left, aside[TALL][WIDE];
        if (row + TALL <= bottom && left + WIDE <= columns) {
            EACH(r, TALL) __builtin_prefetch(into + (TALL + r) * outputs, 1, 2);
            tile(into, outputs, some, *panels[left / WIDE], WIDE, TALL, 2, depth, add, NULL);
            continue;
        }
        tile(*aside, WIDE, some, *panels[left / WIDE], WIDE, TALL, 2, depth, 0, NULL);
        EACH(r, MIN(TALL, bottom - row)) EACH(w, MIN(WIDE, columns - left))
            into[r * outputs + w] = aside[row - first + r][w] + (add ? into[r * outputs + w] : 0);
    }
}

void product(float *out, const Term *terms, long count, long rows, long outputs) {
    // A narrow result is cut across its rows as well, so that each thread gets a few pieces.
    const long blocks = (outputs + BLOCK - 1) / BLOCK, bands = (2 * omp_get_max_threads() + blocks - 1) / blocks;
    const long band = MAX(16, (rows + bands * TALL - 1) / (bands * TALL)) * TALL;
#pragma omp parallel if (blocks > 1 || rows > band)
    {
        Panel *panels = aligned_alloc(64, PANELS * sizeof(Panel));
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long top = 0; top < rows; top += band) for (long left = 0; left < outputs; left += BLOCK)
            EACH(t, count) for (long k = 0; k < terms[t].depth; k += DEEP) {
                Strided weight = terms[t].weight;
                weight.at += left * weight.down + k * weight.across;
                long columns = MIN(BLOCK, outputs - left), depth = MIN(DEEP, terms[t].depth - k);
                lay_out(panels, weight, columns, depth);
                add_block(out + left, outputs, terms[t].x + k, terms[t].pitch, panels, top, MIN(rows, top + band),
                          columns, depth, t || k);
            }
        free(panels);
    }
}
