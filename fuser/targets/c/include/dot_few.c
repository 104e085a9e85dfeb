/* fz_dot_few. Its right operand streams from memory and is used only a few times, so nothing is packed.
 *
 *     for each slab of the depth, and each few lines of the left operand:
 *         widen those lines, to the stack
 *         if the right operand's step is 1:        vectors run along the depth, and their lanes are added up last
 *         else if its lines are adjacent:          vectors run across the lines
 *         else:                                    one element at a time */

#define MOST_ROWS MIN(4, LANES)
#define SLAB 512
#define BYTES_AHEAD 4096 /* A processor's own prefetching stops at the end of each page. */

typedef struct {
    sum *acc;
    int64_t pitch, rows;
    const sum (*left)[SLAB]; /* the last is repeated, up to MOST_ROWS */
    const element *data;
    const int64_t *starts;
    int64_t step, lines, depth;
} few_rows;

/* The bits of a sum, given the lowest part of a word. */
#define WIDENED(part) ((part) << (8 * sizeof(word) - PART_BITS))

INLINE sum sum_at(const element *from) { return (union { word bits; sum value; }){WIDENED(part_at(from))}.value; }
INLINE vector_of_sums sums_at(const element *from) { return (vector_of_sums)WIDENED(parts_at(from)); }

INLINE vector_of_sums add_product(vector_of_sums sums, vector_of_sums a, vector_of_sums b) {
#if VECTOR_BYTES > 16 && defined(FZ_F64)
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif VECTOR_BYTES > 16
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    sums += a * b;
#endif
    return sums;
}

/* How far ahead to prefetch, in elements, where lines or terms are `spacing` elements apart. */
INLINE int64_t distance_ahead(int64_t spacing, int64_t used) {
    return spacing * (BYTES_AHEAD / (used * (int64_t)sizeof(element)) + 1);
}

/* ---- Vectors along the depth ---- */

#define ADD_PAIRS(sums, d) \
    UNROLLED for (int i = 0; i < LANES; i += 2 * d) { \
        const vector upper = (vector)sums[i], lower = (vector)sums[i + d]; \
        sums[i] = (vector_of_sums)SHUFFLE(upper, lower, UPPER_LANE, d) + \
                  (vector_of_sums)SHUFFLE(upper, lower, LOWER_LANE, d); \
    }

/* Lane i of the result is the total of sums[i]. */
INLINE vector_of_sums totals_of(vector_of_sums sums[LANES]) {
    ADD_PAIRS(sums, 1)
#if LANES > 2
    ADD_PAIRS(sums, 2)
#endif
#if LANES > 4
    ADD_PAIRS(sums, 4)
#endif
#if LANES > 8
    ADD_PAIRS(sums, 8)
#endif
    return sums[0];
}

/* The depth is at least LANES. Its last vector may overlap the one before, and the lanes that do so are cleared. */
INLINE void multiply_along(int rows, const few_rows *p) {
    const int width = LANES / rows;
    const int64_t depth = p->depth, whole = depth & -LANES, lines = p->lines;
    const int64_t ahead = distance_ahead(p->starts[lines > 1] - p->starts[0], depth);
#define LANE_NUMBER(lane, d) lane
    const vector is_new = (vector)((vector){EACH_LANE(LANE_NUMBER, 0)} >= (word)(LANES - (depth - whole)));
    for (int64_t first = 0; first < lines; first += width) {
        const element *line[LANES];
        vector_of_sums sums[LANES];
        UNROLLED for (int j = 0; j < width; j++) line[j] = p->data + p->starts[MIN(first + j, lines - 1)];
        UNROLLED for (int i = 0; i < LANES; i++) sums[i] = (vector_of_sums){0};
#define MULTIPLY_AT(k, keep) \
        UNROLLED for (int j = 0; j < width; j++) { \
            const vector_of_sums right = (vector_of_sums)((vector)sums_at(line[j] + (k)) & (keep)); \
            __builtin_prefetch(line[j] + (k) + ahead); \
            UNROLLED for (int r = 0; r < rows; r++) { \
                const vector_of_sums left = (vector_of_sums)(LOAD(vector, p->left[r] + (k)) & (keep)); \
                sums[r * width + j] = add_product(sums[r * width + j], left, right); \
            } \
        }
        for (int64_t k = 0; k < whole; k += LANES) MULTIPLY_AT(k, ~(word)0)
        if (whole < depth) MULTIPLY_AT(depth - LANES, is_new)
        const vector_of_sums totals = totals_of(sums);
        const sum *total = (const sum *)&totals;
        UNROLLED for (int r = 0; r < rows; r++) {
            if (r == p->rows) break;
            sum *to = p->acc + r * p->pitch + first;
            if (first + width <= lines) {
                _Pragma("omp simd") for (int j = 0; j < width; j++) to[j] += total[r * width + j];
            } else {
                for (int j = 0; j < lines - first; j++) to[j] += total[r * width + j];
            }
        }
    }
}

/* ---- Vectors across the lines ---- */

#define WIDEST (VECTOR_BYTES == 32 ? 2 : VECTORS)

/* Takes `vectors` vectors of lines from `first` on, of which the first `skipped` lines are already done. */
INLINE void multiply_strip(int rows, int vectors, const few_rows *p, int64_t first, int64_t skipped) {
    const int64_t step = p->step, depth = p->depth, ahead = distance_ahead(step, vectors * LANES);
    const element *from = p->data + p->starts[first];
    vector_of_sums sums[MOST_ROWS][WIDEST];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector_of_sums){0};
    for (int64_t k = 0; k < depth; k++, from += step)
        UNROLLED for (int v = 0; v < vectors; v++) {
            const vector_of_sums right = sums_at(from + v * LANES);
            if (v * LANES * sizeof(element) % CACHE_LINE == 0) __builtin_prefetch(from + v * LANES + ahead);
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r][v] = add_product(sums[r][v], right, p->left[r][k] - (vector_of_sums){0});
        }
    UNROLLED for (int r = 0; r < rows; r++) {
        if (r == p->rows) break;
        vector_of_sums row[WIDEST];
        UNROLLED for (int v = 0; v < vectors; v++) row[v] = sums[r][v];
        sum *to = p->acc + r * p->pitch + first;
        _Pragma("omp simd") for (int64_t j = skipped; j < vectors * LANES; j++) to[j] += ((const sum *)row)[j];
    }
}

/* There are at least LANES lines. */
INLINE void multiply_across(int rows, const few_rows *p) {
    int64_t done = 0;
    for (; done + WIDEST * LANES <= p->lines; done += WIDEST * LANES) multiply_strip(rows, WIDEST, p, done, 0);
    for (; done < p->lines; done += LANES) {
        const int64_t first = MIN(done, p->lines - LANES);
        multiply_strip(rows, 1, p, first, done - first);
    }
}

static void multiply_elements(const few_rows *p) {
    for (int64_t r = 0; r < p->rows; r++)
        for (int64_t j = 0; j < p->lines; j++) {
            sum total = 0;
            for (int64_t k = 0; k < p->depth; k++)
                total += p->left[r][k] * sum_at(p->data + p->starts[j] + k * p->step);
            p->acc[r * p->pitch + j] += total;
        }
}

void NAMED(fz_dot_few)(sum *acc, int64_t pitch, const element *left, const int64_t *left_starts, int64_t left_step,
                       int64_t rows, const element *data, const int64_t *starts, int64_t step, int64_t lines,
                       int64_t depth, int accumulate) {
    sum widened[MOST_ROWS][SLAB] __attribute__((aligned(64)));
    for (int64_t r = 0; r < rows && !accumulate; r++) __builtin_memset(acc + r * pitch, 0, lines * sizeof(sum));
    for (int64_t k = 0; k < depth; k += SLAB)
        for (int64_t first = 0; first < rows; first += MOST_ROWS) {
            const few_rows p = {acc + first * pitch, pitch, MIN(MOST_ROWS, rows - first), widened,
                                data + k * step, starts, step, lines, MIN(SLAB, depth - k)};
            for (int64_t r = 0; r < (p.rows > 1 ? MOST_ROWS : 1); r++) {
                const element *line = left + left_starts[first + MIN(r, p.rows - 1)] + k * left_step;
                int64_t i = 0;
                for (; left_step == 1 && i + LANES <= p.depth; i += LANES)
                    *(vector_of_sums *)&widened[r][i] = sums_at(line + i);
                for (; i < p.depth; i++) widened[r][i] = sum_at(line + i * left_step);
            }
            if (step == 1 && p.depth >= LANES)
                p.rows > 1 ? multiply_along(MOST_ROWS, &p) : multiply_along(1, &p);
            else if (lines >= LANES && are_adjacent(starts, lines))
                p.rows > 1 ? multiply_across(MOST_ROWS, &p) : multiply_across(1, &p);
            else
                multiply_elements(&p);
        }
}
