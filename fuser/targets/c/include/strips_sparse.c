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
#define LINES_AHEAD 3
#define DENSEST 0.72 /* On a Zen 3, both ways take as long when this share of the elements is not zero. */
#define EACH_VECTOR UNROLLED for (int v = 0; v < WIDEST / LANES; v++)

typedef struct { floats of[WIDEST / LANES]; } row_of_floats;

/* Bit k says whether from[k] is +0, for 32 elements. Narrowing with saturation keeps all others from being 0. */
INLINE uint32_t zeros_among(const float *from) {
    const floats *const given = (const floats *)from;
    vector low, high;
    uint32_t mask;
    __asm__("vpackssdw %4, %3, %1\n\tvpackssdw %6, %5, %2\n\tvpacksswb %2, %1, %1\n\t"
            "vpermd %1, %7, %1\n\tvpcmpeqb %8, %1, %1\n\tvpmovmskb %1, %0"
            : "=r"(mask), "=&x"(low), "=&x"(high)
            : "x"(given[0]), "m"(given[1]), "x"(given[2]), "m"(given[3]), "x"((vector){0, 4, 1, 5, 2, 6, 3, 7}),
              "x"((vector){0}));
    return mask;
}

/* Bit k says whether from[k] must be multiplied. Those after the last whole 32 always are. */
INLINE uint64_t nonzeros(const float *from, int64_t count) {
    if (count == TERMS) return ~(zeros_among(from) | (uint64_t)zeros_among(from + 32) << 32);
    return (((uint64_t)1 << count) - 1) ^ (count < 32 ? 0 : zeros_among(from));
}

INLINE const float *run_at(const block *b, int64_t run, int64_t line) {
    const int64_t start = b->starts[run * b->run_pitch + line];
    return start < 0 ? zeros : b->data + start;
}

/* It judges by three of the lines. */
static int is_sparse(const block *b, int64_t lines) {
    int64_t found = 0;
    for (int64_t sixths = 1; sixths < 6; sixths += 2)
        for (int64_t run = 0; run < b->runs; run++) {
            const float *const from = run_at(b, run, lines * sixths / 6);
            for (int64_t k = 0; k < b->length; k += TERMS)
                found += __builtin_popcountll(nonzeros(from + k, MIN(b->length - k, TERMS)));
        }
    return found < DENSEST * 3 * b->runs * b->length;
}

/* Adds `count` terms of each line, from `first` on, to its partial sums. The last two arguments are constants.
 *
 * Zero times an infinite weight is NaN, and may not be skipped. So the first line skips nothing, which also brings the
 * strip into the cache. If its sums are not finite, this returns 0 and has written nothing to `acc`. */
INLINE int multiply_terms(block *b, row_of_floats *partial, const float *const *runs, int64_t lines, int64_t first,
                          int64_t count, int is_first, int is_last) {
    const row_of_floats *const strip = (const row_of_floats *)b->strip;
    const uintptr_t burst = b->burst, ahead_end = b->ahead_end;
    uintptr_t ahead = b->ahead;
    uint64_t next = ~(uint64_t)0 >> (TERMS - count);
    for (int64_t line = 0; line < lines; line++, runs++, partial++) {
        const float *from = runs[0] + first;
        uint64_t mask = next;
        next = nonzeros(runs[1] + first, count);
        UNROLLED for (int k = 0; k < TERMS; k += 16) __builtin_prefetch(runs[LINES_AHEAD] + first + k);
        for (const uintptr_t end = MIN(ahead + burst, ahead_end); ahead < end; ahead += CACHE_LINE) PREFETCH(ahead);
        if (is_last) prefetch_beside(b, line);

        vector sums[WIDEST / LANES];
        EACH_VECTOR sums[v] = is_first ? (vector){0} : (vector)partial->of[v];
        __asm__("" : "+r"(from)); /* or gcc adds `first` again for each term */
        for (; mask; mask &= mask - 1) {
            const uint64_t k = (unsigned)__builtin_ctzll(mask);
            const vector factor = LOAD(word, from + k) + (vector){0};
            EACH_VECTOR sums[v] = multiply_lanes(sums[v], &strip[k].of[v], factor);
        }

        if (!is_last || line == 0) EACH_VECTOR partial->of[v] = (floats)sums[v];
        if (!is_last) continue;
        if (line == 0 && !are_finite((const float *)partial, WIDEST)) return 0;
        floats *const acc = (floats *)(b->acc + line * b->pitch);
        if (b->accumulate) EACH_VECTOR acc[v] += (floats)sums[v];
        else EACH_VECTOR acc[v] = (floats)sums[v];
    }
    b->ahead = ahead, b->strip += count * WIDEST;
    return 1;
}

static int multiply_sparse(block *b, int64_t lines) {
    row_of_floats partial[MOST_LINES] __attribute__((aligned(CACHE_LINE)));
    const float *runs[MOST_LINES + LINES_AHEAD];
    for (int64_t run = 0;; run++) {
        for (int64_t line = 0; line < lines + LINES_AHEAD; line++) runs[line] = run_at(b, run, MIN(line, lines - 1));
        for (int64_t first = 0, count; first < b->length; first += count) {
            count = MIN(b->length - first, TERMS);
            const int is_first = run == 0 && first == 0, is_last = run == b->runs - 1 && first + count == b->length;
#define MULTIPLY(is_first, is_last) multiply_terms(b, partial, runs, lines, first, count, is_first, is_last)
            if (is_last) return is_first ? MULTIPLY(1, 1) : MULTIPLY(0, 1);
            is_first ? MULTIPLY(1, 0) : MULTIPLY(0, 0);
        }
    }
}

/* Returns whether it has done the work. */
static int skip_zeros(block b, int64_t lines, int64_t columns) {
    const int suits = b.width == WIDEST && columns == WIDEST && b.length >= 32;
    if (!suits || lines < FEWEST_LINES || lines > MOST_LINES || !is_sparse(&b, lines)) return 0;
    const int64_t steps = lines * b.runs * ((b.length + TERMS - 1) / TERMS);
    b.burst = ((int64_t)(b.ahead_end - b.ahead) + steps - 1) / steps;
    return multiply_sparse(&b, lines);
}
#else
static int skip_zeros(block b, int64_t lines, int64_t columns) { return 0; }
#endif
