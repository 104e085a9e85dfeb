/* fz_pack, and the layout of a panel.
 *
 * The depth is cut into slabs of SLAB_WORDS words, which are stored one after another. A slab is cut into strips of up
 * to VECTORS vectors of lines. A strip holds word 0 of each of its lines, then word 1 of each, and so on, which is the
 * order in which a microkernel reads it. With a BIAS, it ends with one more row, which the sums start from. */

#define SLAB_WORDS (1536 / (int64_t)sizeof(word)) /* so that fz_dot can copy 16 lines of a slab to the stack */
#define SLAB_DEPTH (SLAB_WORDS * GROUP)
#define WORDS_ACROSS 16 /* packed from every line before going deeper, when the lines' step is not 1 */
#define CACHE_LINE 64
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2) /* into the second-level cache */

typedef struct {
    const element *data;
    const int64_t *starts;
    int64_t step, lines, depth;
} operand;

INLINE int64_t words_in(int64_t depth) { return (depth + GROUP - 1) / GROUP; }
INLINE int64_t vectors_in(int64_t lines) { return (lines + LANES - 1) / LANES; }
INLINE int64_t strip_rows(int64_t depth) { return words_in(depth) + (BIAS != 0); }

/* The vectors in the next strip, when `left` are left. Five are cut into 3 + 2, since a strip of one vector has too few
   sums to hide the latency of a multiply-add. */
INLINE int64_t strip_vectors(int64_t left) {
    return VECTORS > 2 && left == VECTORS + 1 ? VECTORS - 1 : MIN(left, VECTORS);
}

/* ---- Transposing a square of words in registers ---- */

#if LANES == 2
#define EACH_LANE(f, d) f(0, d), f(1, d)
#elif LANES == 4
#define EACH_LANE(f, d) f(0, d), f(1, d), f(2, d), f(3, d)
#elif LANES == 8
#define EACH_LANE(f, d) f(0, d), f(1, d), f(2, d), f(3, d), f(4, d), f(5, d), f(6, d), f(7, d)
#else
#define EACH_LANE(f, d) f(0, d), f(1, d), f(2, d), f(3, d), f(4, d), f(5, d), f(6, d), f(7, d), \
                        f(8, d), f(9, d), f(10, d), f(11, d), f(12, d), f(13, d), f(14, d), f(15, d)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, lane, d) __builtin_shufflevector(a, b, EACH_LANE(lane, d))
#else
#define SHUFFLE(a, b, lane, d) __builtin_shuffle(a, b, (vector){EACH_LANE(lane, d)})
#endif

/* In each square of side 2d, swap the two squares of side d that are off the diagonal. */
#define UPPER_LANE(lane, d) ((lane) & (d) ? LANES + (lane) - (d) : (lane))
#define LOWER_LANE(lane, d) ((lane) & (d) ? LANES + (lane) : (lane) + (d))
#define SWAP_CORNERS(rows, d) \
    UNROLLED for (int i = 0; i < LANES; i++) \
        if (!(i & d)) { \
            const vector upper = rows[i], lower = rows[i + d]; \
            rows[i] = SHUFFLE(upper, lower, UPPER_LANE, d); \
            rows[i + d] = SHUFFLE(upper, lower, LOWER_LANE, d); \
        }

INLINE void transpose(vector rows[LANES]) {
    SWAP_CORNERS(rows, 1)
#if LANES > 2
    SWAP_CORNERS(rows, 2)
#endif
#if LANES > 4
    SWAP_CORNERS(rows, 4)
#endif
#if LANES > 8
    SWAP_CORNERS(rows, 8)
#endif
}

/* ---- Copying the first LANES lines of an operand, or as many as it has: to[w * pitch] is word w of each ---- */

/* Lines of step 1, with at least LANES whole words. The last square may overlap the one before it. */
static void copy_transposed(vector *to, int64_t pitch, const operand *from, int64_t words) {
    const element *lines[LANES];
    for (int i = 0; i < LANES; i++) lines[i] = from->data + from->starts[MIN(i, from->lines - 1)];
    const int64_t next_lines = from->starts[MIN(LANES, from->lines - 1)] - from->starts[0];
    for (int64_t next = 0; next < words; next += LANES) {
        const int64_t w = MIN(next, words - LANES);
        vector rows[LANES], *row = to + w * pitch;
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = words_along_line(lines[i] + w * GROUP);
        UNROLLED for (int i = 0; i < LANES; i++) PREFETCH(lines[i] + w * GROUP + next_lines);
        transpose(rows);
        UNROLLED for (int i = 0; i < LANES; i++, row += pitch) *row = rows[i];
    }
}

INLINE int are_adjacent(const int64_t *starts, int64_t lines) {
    int64_t differences = 0;
    for (int64_t i = 0; i < lines; i++) differences |= starts[i] - starts[0] - i;
    return !differences;
}

static void copy_lines(vector *to, int64_t pitch, const operand *from) {
    const int64_t step = from->step, depth = from->depth, words = words_in(depth), lines = MIN(from->lines, LANES);
    int64_t w = 0;
    if (step == 1 && depth / GROUP >= LANES) {
        copy_transposed(to, pitch, from, w = depth / GROUP);
    } else if (lines == LANES && are_adjacent(from->starts, LANES)) {
        const element *first = from->data + from->starts[0];
        for (; w < words; w++, first += GROUP * step) {
            UNROLLED for (int part = 0; part < GROUP; part++) PREFETCH(first + (WORDS_ACROSS * GROUP + part) * step);
            to[w * pitch] = words_across_lines(first, step, depth - w * GROUP);
        }
    }
    for (; w < words; w++) {
        word *row = (word *)(to + w * pitch);
        to[w * pitch] = (vector){0};
        for (int64_t i = 0; i < lines; i++)
            row[i] = word_at(from->data + from->starts[i] + w * GROUP * step, step, depth - w * GROUP);
    }
}

/* ---- Packing ---- */

/* Words `first` to `first + count` of each line of a slab. */
static void pack_words(vector *strip, const operand *slab, int64_t first, int64_t count) {
    operand part = *slab;
    part.data += first * GROUP * slab->step;
    part.depth = MIN(count * GROUP, slab->depth - first * GROUP);
    while (part.lines > 0) {
        const int64_t vectors = strip_vectors(vectors_in(part.lines));
        for (int64_t v = 0; v < vectors; v++, part.starts += LANES, part.lines -= LANES)
            copy_lines(strip + first * vectors + v, vectors, &part);
        strip += vectors * strip_rows(slab->depth);
    }
}

/* Fills in the last row of each strip. */
static void cancel_bias(vector *strip, int64_t lines, int64_t words) {
    for (int64_t left = vectors_in(lines), vectors; left > 0; left -= vectors, strip += vectors * (words + 1)) {
        vectors = strip_vectors(left);
        for (int64_t v = 0; v < vectors; v++) {
            vector total = {0};
            for (int64_t w = 0; w < words; w++) total += multiply_add((vector){0}, BIAS, strip[w * vectors + v]);
            strip[words * vectors + v] = -total;
        }
    }
}

#ifndef FZ_FEW_ROWS /* dot_few.c needs only the helpers above */
void NAMED(fz_pack)(sum *panel, const element *data, const int64_t *starts, int64_t step, int64_t lines,
                    int64_t depth) {
    vector *to = (vector *)panel;
    for (int64_t k = 0; k < depth; k += SLAB_DEPTH, to += vectors_in(lines) * strip_rows(SLAB_DEPTH)) {
        const operand slab = {data + k * step, starts, step, lines, MIN(SLAB_DEPTH, depth - k)};
        /* Memory is read in its own order: along the lines if their step is 1, and otherwise across them. */
        const int64_t words = words_in(slab.depth), at_once = step == 1 ? words : WORDS_ACROSS;
        for (int64_t w = 0; w < words; w += at_once) pack_words(to, &slab, w, at_once);
        if (BIAS) cancel_bias(to, lines, words);
    }
}
#endif
