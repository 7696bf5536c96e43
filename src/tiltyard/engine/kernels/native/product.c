// A sum of matrix products, each x @ weight.T. A block of a weight is laid out along the vector lanes, where it stays
// in the second cache while the rows of x pass over it. An adapter is one more term, and costs no pass of its own.
enum { DEEP = 768 };
#include "panels.h"

int omp_get_max_threads(void);  // Apple's compiler comes without omp.h.

// A block is BLOCK outputs by DEEP inputs, in panels two registers wide. A tile is TALL rows of one panel.
enum { PANELS = 3, BLOCK = PANELS * WIDE, TALL = SUMS / 2 };
typedef struct { const float *x; long pitch, depth; Strided weight; } Term;  // `calls.product` fills these in order.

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
