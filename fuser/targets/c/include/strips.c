/* fz_dot_strip.
 *
 *     for each ROWS of the lines, and each VECTORS vectors of the strip:
 *         for each run, and each of its elements:       sums[row][vector] += element of the row * vector of the strip
 *
 * The strip comes from the second-level cache. The caller's next one is fetched from memory meanwhile, a few cache lines
 * at each step, so that a weight which is in no cache takes no time of its own. */

#define STEP 4 /* elements between two bursts of prefetches */

INLINE void multiply_element(int rows, int vectors, vector sums[ROWS][VECTORS], const float *const lines[ROWS],
                             int64_t k, const float *strip) {
    vector words[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) words[v] = (vector)((const floats *)strip)[v];
    UNROLLED for (int r = 0; r < rows; r++) {
        const word factor = LOAD(word, lines[r] + k);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(sums[r][v], factor, words[v]);
    }
}

/* `rows` and `vectors` are constants, so that the sums are registers. */
INLINE void multiply_block(int rows, int vectors, block *b) {
    const int64_t length = b->length, width = b->width;
    const float *strip = b->strip;
    uintptr_t ahead = b->ahead;
    vector sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector){0};

    for (int64_t run = 0; run < b->runs; run++) {
        const float *lines[ROWS];
        UNROLLED for (int r = 0; r < rows; r++) {
            const int64_t start = b->starts[run * b->run_pitch + r];
            lines[r] = start < 0 ? zeros : b->data + start;
        }
        int64_t k = 0;
        for (; k + STEP <= length; k += STEP) {
            for (const uintptr_t end = MIN(ahead + b->burst, b->ahead_end); ahead < end; ahead += CACHE_LINE)
                PREFETCH(ahead);
            UNROLLED for (int i = 0; i < STEP; i++, strip += width)
                multiply_element(rows, vectors, sums, lines, k + i, strip);
        }
        for (; k < length; k++, strip += width) multiply_element(rows, vectors, sums, lines, k, strip);
    }

    b->ahead = ahead;
    const int64_t pitch = b->pitch, accumulate = b->accumulate;
    float *acc = b->acc;
    UNROLLED for (int r = 0; r < rows; r++, acc += pitch) {
        if (accumulate) UNROLLED for (int v = 0; v < vectors; v++) ((floats *)acc)[v] += (floats)sums[r][v];
        else UNROLLED for (int v = 0; v < vectors; v++) ((floats *)acc)[v] = (floats)sums[r][v];
    }
}

#if VECTORS == 4
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2) f(rows, 3) f(rows, 4)
#else
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2)
#endif
#define EACH_SHAPE(f) \
    EACH_WIDTH(f, 1) EACH_WIDTH(f, 2) EACH_WIDTH(f, 3) EACH_WIDTH(f, 4) EACH_WIDTH(f, 5) EACH_WIDTH(f, 6)
#define DEFINE_MICROKERNEL(rows, vectors) \
    static void block_##rows##_by_##vectors(block *b) { multiply_block(rows, vectors, b); }
#define LIST_MICROKERNEL(rows, vectors) block_##rows##_by_##vectors,

EACH_SHAPE(DEFINE_MICROKERNEL)
static void (*const microkernels[ROWS * VECTORS])(block *) = {EACH_SHAPE(LIST_MICROKERNEL)};

void fz_dot_strip_f32(float *acc, int64_t pitch, const float *data, const int64_t *starts, int64_t run_pitch,
                      int64_t lines, int64_t runs, int64_t length, const float *strip, int64_t width, int64_t columns,
                      int accumulate, const void *ahead, int64_t bytes, const void *results, int64_t results_pitch,
                      const void *residual, int64_t residual_pitch) {
    const int64_t all_vectors = (columns + LANES - 1) / LANES;
    const int64_t blocks = (lines + ROWS - 1) / ROWS * ((all_vectors + VECTORS - 1) / VECTORS);
    const int64_t steps = blocks * runs * (length / STEP) + (length < STEP);
    block b = {.acc = acc, .pitch = pitch, .data = data, .starts = starts, .run_pitch = run_pitch, .runs = runs,
               .length = length, .strip = strip, .width = width, .accumulate = accumulate,
               .results = (uintptr_t)results, .results_pitch = results_pitch,
               .residual = (uintptr_t)residual, .residual_pitch = residual_pitch};
    b.ahead = (uintptr_t)ahead, b.ahead_end = b.ahead + bytes, b.burst = (bytes + steps - 1) / steps;
    if (skip_zeros(b, lines, columns)) return;
    for (int64_t first = 0, rows; first < lines; first += rows) {
        const int64_t left = lines - first; /* 7 are cut into 4 + 3, since one row has too few sums to hide latency. */
        rows = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
        b.starts = starts + first;
        for (int64_t line = first; line < first + rows; line++) prefetch_beside(&b, line);
        for (int64_t done = 0; done < all_vectors; done += VECTORS) {
            b.acc = acc + first * pitch + done * LANES, b.strip = strip + done * LANES;
            microkernels[(rows - 1) * VECTORS + MIN(all_vectors - done, VECTORS) - 1](&b);
        }
    }
}
