/* fz_dot_strip for lines that are largely zeros, as those after a ReLU are. It skips them, and gives the same sums.
 *
 *     for each TERMS of the depth, whose part of the strip then stays in the first-level cache:
 *         for each line, and each of its elements that is not zero:     sums += element * that row of the strip
 *
 * Nothing is shared between lines, so each multiply-add takes a load. With AVX2 the two go at the same rate, and a row of
 * the strip is eight vectors, which hide each other's latency. Four wider ones would not, and sixteen need more loads. */

#if VECTOR_BYTES == 32
#define TERMS 64 /* the bits of a mask */
#define FEWEST_LINES 12 /* Fewer wait for the strip, whatever they skip. */
#define MOST_LINES 64
#define DENSEST 0.7 /* On a Zen 3, the two ways take the same time at about this share of elements that are not zero. */

typedef struct { floats of[WIDEST / LANES]; } row_of_floats;

/* Bit k says whether from[k] is not zero. NaN is not. */
INLINE uint64_t nonzeros(const float *from, int64_t count) {
    uint64_t mask = 0;
#define NOTE(k) mask |= (uint64_t)__builtin_ia32_movmskps256((floats)(*(const floats *)(from + k) != 0)) << k
    if (count == TERMS) UNROLLED for (int k = 0; k < TERMS; k += LANES) NOTE(k);
    else for (int64_t k = 0; k < count; k += LANES) NOTE(k);
    return mask;
}

INLINE const float *run_at(const block *b, int64_t run, int64_t line) {
    const int64_t start = b->starts[run * b->run_pitch + line];
    return start < 0 ? zeros : b->data + start;
}

/* It judges by three of the lines. */
static int is_sparse(const block *b, int64_t lines) {
    int64_t found = 0;
    for (int64_t sixths = 1; sixths < 6; sixths += 2)
        for (int64_t run = 0; run < b->runs; run++)
            for (int64_t k = 0; k < b->length; k += TERMS)
                found += __builtin_popcountll(nonzeros(run_at(b, run, lines * sixths / 6) + k, MIN(b->length - k, TERMS)));
    return found < DENSEST * 3 * b->runs * b->length;
}

/* Zero times an infinite weight is NaN, and may not be skipped. So the first line skips nothing, which also brings the
   strip into the cache. If its sums are not finite, this returns 0 and has written nothing. */
static int multiply_sparse(block *b, int64_t lines) {
    row_of_floats partial[MOST_LINES] __attribute__((aligned(CACHE_LINE)));
    const row_of_floats *strip = (const row_of_floats *)b->strip;
    uintptr_t ahead = b->ahead;
    for (int64_t run = 0; run < b->runs; run++)
        for (int64_t first = 0, count; first < b->length; first += count, strip += count) {
            count = MIN(b->length - first, TERMS);
            const int is_first = run == 0 && first == 0, is_last = run == b->runs - 1 && first + count == b->length;
            uint64_t next = ~(uint64_t)0 >> (TERMS - count);
            for (int64_t line = 0; line < lines; line++) {
                const float *const from = run_at(b, run, line) + first;
                uint64_t mask = next;
                next = nonzeros(run_at(b, run, MIN(line + 1, lines - 1)) + first, count);
                const float *const later = run_at(b, run, MIN(line + 3, lines - 1)) + first;
                UNROLLED for (int k = 0; k < TERMS; k += CACHE_LINE / sizeof(float)) __builtin_prefetch(later + k);
                for (const uintptr_t end = MIN(ahead + b->burst, b->ahead_end); ahead < end; ahead += CACHE_LINE)
                    PREFETCH(ahead);

                vector sums[WIDEST / LANES];
#define EACH_VECTOR UNROLLED for (int v = 0; v < WIDEST / LANES; v++)
                if (is_first) EACH_VECTOR sums[v] = (vector){0};
                else EACH_VECTOR sums[v] = (vector)partial[line].of[v];
                for (; mask; mask &= mask - 1) {
                    const uint64_t k = __builtin_ctzll(mask);
                    const vector factor = LOAD(word, from + k) + (vector){0};
                    EACH_VECTOR sums[v] = multiply_lanes(sums[v], &strip[k].of[v], factor);
                }

                floats *const acc = (floats *)(b->acc + line * b->pitch);
                if (!is_last || line == 0) EACH_VECTOR partial[line].of[v] = (floats)sums[v];
                if (!is_last) continue;
                if (line == 0 && !are_finite((const float *)partial, 1, WIDEST)) return 0;
                if (b->accumulate) EACH_VECTOR acc[v] += (floats)sums[v];
                else EACH_VECTOR acc[v] = (floats)sums[v];
            }
        }
    return 1;
}

/* Returns whether it has done the work. */
static int skip_zeros(block b, int64_t lines, int64_t columns) {
    const int suits = b.width == WIDEST && columns == WIDEST && b.length % LANES == 0 && b.length >= TERMS / 2;
    if (!suits || lines < FEWEST_LINES || lines > MOST_LINES || !is_sparse(&b, lines)) return 0;
    const int64_t steps = lines * b.runs * ((b.length + TERMS - 1) / TERMS);
    b.burst = ((int64_t)(b.ahead_end - b.ahead) + steps - 1) / steps;
    return multiply_sparse(&b, lines);
}
#else
static int skip_zeros(block b, int64_t lines, int64_t columns) { return 0; }
#endif
