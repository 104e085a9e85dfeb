/* fz_dot, and the microkernels.
 *
 *     for each slab of the depth:
 *         for each batch of lines:           copied to the stack, unless their words can be read where they lie
 *             for each ROWS of them:
 *                 for each strip of the panel:      streams from the second-level cache
 *                     for each word:                sums[row][vector] += word of the row * vector of the strip
 *
 * The unpacked operand is often a weight that is in no cache. So while a microkernel multiplies, it prefetches the
 * lines that come next. */

#define FEWER_ROWS 4 /* blocks of 6 and of 4 add up to any even number of lines, from 4 */
#define BATCH 12     /* lines, which take the room of 16 when they are copied side by side */

/* The addresses to prefetch, one for every two words: eight that are `near` bytes apart, and then `far` bytes on. */
typedef struct {
    uintptr_t first;
    int64_t near, far;
} prefetches;

/* A microkernel's arguments. Word w of a row is at rows[row] + w * step. */
typedef struct {
    const char *const *rows;
    int64_t row_count, step, words;
    const vector *strip;
    sum *acc;
    int64_t pitch;
    int accumulate;
    prefetches ahead;
} block;

INLINE void multiply_word(int rows, int vectors, vector sums[ROWS][VECTORS], const char *const lines[ROWS],
                          int64_t offset, const vector *strip) {
    vector words[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) words[v] = strip[v];
    UNROLLED for (int r = 0; r < rows; r++) {
        const word factor = LOAD(word, lines[r] + offset);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(sums[r][v], factor, words[v]);
    }
}

/* `rows` and `vectors` are constants, so that the sums are registers. */
INLINE void multiply_block(int rows, int vectors, const block *b) {
    const int64_t step = b->step, near = b->ahead.near;
    const vector *strip = b->strip, *const pairs_end = strip + (b->words & -2) * vectors;
    const char *lines[ROWS];
    vector sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        lines[r] = b->rows[r];
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = BIAS ? strip[b->words * vectors + v] : (vector){0};
    }

    int64_t offset = 0;
    for (uintptr_t eight = b->ahead.first; strip < pairs_end; eight += b->ahead.far) {
        const vector *const end = strip + MIN(16 * vectors, pairs_end - strip);
        uintptr_t ahead = eight;
        do {
            PREFETCH(ahead);
            ahead += near;
            multiply_word(rows, vectors, sums, lines, offset, strip);
            offset += step;
            multiply_word(rows, vectors, sums, lines, offset, strip + vectors);
            offset += step;
        } while ((strip += 2 * vectors) < end);
    }
    if (b->words % 2) multiply_word(rows, vectors, sums, lines, offset, strip);

    const int64_t row_count = b->row_count, pitch = b->pitch, accumulate = b->accumulate;
    sum *acc = b->acc;
    UNROLLED for (int r = 0; r < rows; r++, acc += pitch) {
        if (r == row_count) break;
        typedef vector_of_sums anywhere __attribute__((aligned(sizeof(sum))));
        anywhere *to = (anywhere *)acc;
        if (accumulate) UNROLLED for (int v = 0; v < vectors; v++) to[v] += (vector_of_sums)sums[r][v];
        else UNROLLED for (int v = 0; v < vectors; v++) to[v] = (vector_of_sums)sums[r][v];
    }
}

#if VECTORS == 4
#define EACH_WIDTH(f) f(1) f(2) f(3) f(4)
#else
#define EACH_WIDTH(f) f(1) f(2)
#endif
#define DEFINE_MICROKERNELS(vectors) \
    static void full_block_##vectors(const block *b) { multiply_block(ROWS, vectors, b); } \
    static void short_block_##vectors(const block *b) { multiply_block(FEWER_ROWS, vectors, b); }
#define LIST_MICROKERNELS(vectors) {short_block_##vectors, full_block_##vectors},

EACH_WIDTH(DEFINE_MICROKERNELS)
static void (*const microkernels[VECTORS][2])(const block *) = {EACH_WIDTH(LIST_MICROKERNELS)};

/* ---- Finding the words of a batch of lines. Each function sets `rows`, and returns the step in bytes. ---- */

/* Reading in place overlaps with multiplying, and copying does not. But with a step of whole pages, all words of a line
   compete for one set of the first-level cache. Then a copy is faster if more than four strips read it. */
INLINE int can_read_in_place(const operand *from, int64_t panel_lines) {
    if (!WORDS_LIE_IN_MEMORY || BIAS) return 0;
    if (GROUP > 1) return from->step == 1 && from->depth % GROUP == 0;
    return from->step * sizeof(word) % 4096 != 0 || panel_lines <= 4 * VECTORS * LANES;
}

INLINE int64_t rows_in_place(const char **rows, const operand *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) rows[i] = (const char *)(from->data + from->starts[i]);
    return from->step * (int64_t)sizeof(word);
}

/* Lines of step 1 are copied one after another. */
static int64_t rows_copied_along(const char **rows, const operand *from, int64_t count, vector *copy) {
    const int64_t depth = from->depth, words = words_in(depth), whole = depth / (GROUP * LANES);
    for (int64_t i = 0; i < count; i++, copy += vectors_in(words)) {
        const element *line = from->data + from->starts[i];
        for (int64_t v = 0; v < whole; v++) copy[v] = words_along_line(line + v * GROUP * LANES) ^ BIAS;
        for (int64_t w = whole * LANES; w < words; w++)
            ((word *)copy)[w] = word_at(line + w * GROUP, 1, depth - w * GROUP) ^ BIAS;
        rows[i] = (const char *)copy;
    }
    return sizeof(word);
}

/* Other lines are copied side by side, as in a strip. */
static int64_t rows_copied_across(const char **rows, const operand *from, int64_t count, vector *copy) {
    const int64_t vectors = vectors_in(count);
    operand rest = *from;
    for (int64_t v = 0; v < vectors; v++, rest.starts += LANES, rest.lines -= LANES)
        copy_lines(copy + v, vectors, &rest);
    if (BIAS)
        for (int64_t v = 0; v < vectors * words_in(from->depth); v++) copy[v] ^= BIAS;
    for (int64_t i = 0; i < count; i++) rows[i] = (const char *)((word *)copy + i);
    return vectors * VECTOR_BYTES;
}

/* ---- What a microkernel prefetches. Each function guesses the layout, since a wrong guess does no harm. ---- */

/* After the last line come the first ones again, further along: the caller is likely to go on with the depth. */
INLINE uintptr_t address_of_line(const operand *from, int64_t line) {
    if (line < from->lines) return (uintptr_t)(from->data + from->starts[line]);
    return (uintptr_t)(from->data + from->starts[MIN(line - from->lines, from->lines - 1)] + from->depth * from->step);
}

/* Lines of step 1, evenly spaced: those of the next batch. */
INLINE prefetches along_lines(const operand *from, int64_t line) {
    const int64_t spacing = from->starts[from->lines > 1] - from->starts[0], size = sizeof(element);
    return (prefetches){address_of_line(from, line + BATCH), spacing * size, 16 * GROUP * size};
}

/* Adjacent lines: the next batch needs a cache line for each element of the depth. That is more than one microkernel
   can fetch, so the first few calls of a batch each take a share. */
INLINE prefetches down_the_depth(const operand *from, int64_t next_batch, int64_t call) {
    const int64_t step = from->step * (int64_t)sizeof(element), share = words_in(from->depth) / 2;
    const uintptr_t first = address_of_line(from, next_batch);
    if (call >= 2 * GROUP) return (prefetches){first, 0, 0};
    return (prefetches){first + call * share * step + CACHE_LINE, step, 8 * step};
}

/* Adjacent lines and a narrow panel, where memory is the limit. It is faster when neighbouring cache lines are asked
   for together, so the next BAND lines are fetched side by side. Each block of this band takes a share of the depth. */
#define BAND (16 * ROWS * GROUP)
INLINE prefetches across_a_band(const operand *from, int64_t line) {
    const int64_t size = sizeof(element), step = from->step * size, share = (words_in(from->depth) + 15) / 16;
    const uintptr_t first = address_of_line(from, line - line % BAND + BAND) + CACHE_LINE / 2;
    return (prefetches){first + line % BAND / ROWS * share * step, BAND * size / 8, step};
}

/* ---- The loops around the microkernels ---- */

/* How many of `left` lines to take, when at most `most` can be. 8 are cut into 4 + 4, rather than 6 + 2. */
INLINE int64_t lines_to_take(int64_t left, int64_t most) {
    return left <= most ? left : left <= most + 2 ? most - 2 : most;
}

static void dot_slab(sum *acc, int64_t pitch, const operand *from, const vector *slab, int64_t panel_lines,
                     int accumulate) {
    vector copy[16 * SLAB_WORDS / LANES];
    const char *rows[BATCH + FEWER_ROWS];
    const int in_place = can_read_in_place(from, panel_lines);
    block b = {.words = words_in(from->depth), .pitch = pitch, .accumulate = accumulate};
    for (int64_t first = 0, count; first < from->lines; first += count) {
        const operand rest = {from->data, from->starts + first, from->step, from->lines - first, from->depth};
        count = lines_to_take(rest.lines, BATCH);
        b.step = in_place         ? rows_in_place(rows, &rest, count)
                 : rest.step == 1 ? rows_copied_along(rows, &rest, count, copy)
                                  : rows_copied_across(rows, &rest, count, copy);
        for (int i = 0; i < FEWER_ROWS; i++) rows[count + i] = rows[0]; /* these fill a block, but are not stored */
        for (int64_t row = 0, call = 0; row < count; row += b.row_count) {
            b.rows = rows + row, b.row_count = lines_to_take(count - row, ROWS);
            b.strip = slab, b.acc = acc + (first + row) * pitch;
            for (int64_t left = vectors_in(panel_lines), vectors; left > 0; left -= vectors, call++) {
                b.ahead = from->step == 1            ? along_lines(from, first + row)
                          : panel_lines <= 4 * LANES ? across_a_band(from, first + row)
                                                     : down_the_depth(from, first + count, call);
                vectors = strip_vectors(left);
                microkernels[vectors - 1][b.row_count > FEWER_ROWS](&b);
                b.strip += vectors * strip_rows(from->depth), b.acc += vectors * LANES;
            }
        }
    }
}

void NAMED(fz_dot)(sum *acc, int64_t pitch, const element *data, const int64_t *starts, int64_t step, int64_t lines,
                   const sum *panel, int64_t panel_lines, int64_t depth, int accumulate) {
    const vector *slab = (const vector *)panel;
    for (int64_t k = 0; k < depth; k += SLAB_DEPTH, slab += vectors_in(panel_lines) * strip_rows(SLAB_DEPTH)) {
        const operand part = {data + k * step, starts, step, lines, MIN(SLAB_DEPTH, depth - k)};
        dot_slab(acc, pitch, &part, slab, panel_lines, accumulate || k > 0);
    }
}

void NAMED(fz_dot_plain)(sum *acc, int64_t pitch, const element *data, const int64_t *starts, int64_t step,
                         int64_t lines, const element *plain, int64_t plain_pitch, sum *panel, int64_t panel_lines,
                         int64_t depth, int accumulate) {
    const int64_t vectors = vectors_in(panel_lines);
    if (sizeof(element) == sizeof(word) && vectors <= VECTORS && plain_pitch == vectors * LANES) {
        panel = (sum *)plain;
    } else if (sizeof(element) == sizeof(word) && depth <= SLAB_DEPTH) {
        vector *to = (vector *)panel;
        for (int64_t done = 0, width; done < vectors; done += width) {
            width = strip_vectors(vectors - done);
            for (int64_t k = 0; k < depth; k++, to += width)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    if (v < width) to[v] = ((const vector *)(plain + k * plain_pitch))[done + v];
        }
    } else {
        int64_t adjacent[64];
        for (int i = 0; i < 64; i++) adjacent[i] = i;
        NAMED(fz_pack)(panel, plain, adjacent, plain_pitch, vectors * LANES, depth);
    }
    NAMED(fz_dot)(acc, pitch, data, starts, step, lines, panel, panel_lines, depth, accumulate);
}
