/* What the microkernels that strips.h declares have in common. */

#define WIDEST 64 /* of a strip */
#define CACHE_LINE 64
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)

typedef float floats __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

static const float zeros[384];

typedef struct {
    float *acc;
    const float *data, *strip;
    const int64_t *starts;
    int64_t pitch, run_pitch, runs, length, width;
    int accumulate;
    uintptr_t ahead, ahead_end;
    int64_t burst; /* in bytes */
    uintptr_t results, residual;
    int64_t results_pitch, residual_pitch;
} block;

/* What the caller will write and read beside a line's sums. */
INLINE void prefetch_beside(const block *b, int64_t line) {
    const uintptr_t results = b->results + line * b->results_pitch, residual = b->residual + line * b->residual_pitch;
    if (b->results_pitch) UNROLLED for (int i = 0; i < WIDEST / 16; i++) PREFETCH(results + i * CACHE_LINE);
    if (b->residual_pitch) UNROLLED for (int i = 0; i < WIDEST / 16; i++) PREFETCH(residual + i * CACHE_LINE);
}

/* Adds to each lane of `sums` the product of that lane of `left` and of `right`. */
INLINE vector multiply_lanes(vector sums, const floats *left, vector right) {
#if VECTOR_BYTES > 16
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(right), "m"(*left));
#elif defined(NEON)
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sums) : "w"(*left), "w"(right));
#else
    sums = (vector)((floats)sums + *left * (floats)right);
#endif
    return sums;
}

INLINE word any_lane(vector lanes) {
    word any = 0;
    for (int lane = 0; lane < LANES; lane++) any |= lanes[lane];
    return any;
}

static int are_finite(const float *sums, int64_t columns) {
    vector faults = {0};
    for (int64_t c = 0; c < columns; c += LANES) faults |= (vector)(*(const floats *)(sums + c) * 0);
    return !(any_lane(faults) << 1);
}
