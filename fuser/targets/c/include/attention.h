/* What a walk over tiles of scores needs beside its products. It follows vectors.h. */

/* ---- The maximum of each row, for a tile with its rows in the lanes ----
 *
 *     highest[row] = the greatest of highest[row] and each scores[position * pitch + row], or NaN if one of those is
 *
 * `rows` is a multiple of 16. A maximum that keeps NaN takes five instructions, so NaN is noted separately. */

FZM_INLINE fz_floats fz_greater_floats(fz_floats a, fz_floats b) {
#if FZ_LANES > 4
    __asm__("vmaxps %1, %0, %0" : "+v"(a) : "v"(b));
    return a;
#else
    return fz_select_floats(a > b, a, b);
#endif
}

FZM_INLINE void fz_highest_of(int vectors, float *highest, const float *scores, int64_t pitch, int64_t positions) {
    fz_floats greatest[4];
    fz_ints is_nan[4];
    _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) if (v < vectors) {
        greatest[v] = FZ_LOAD(fz_floats, highest + v * FZ_LANES);
        is_nan[v] = greatest[v] != greatest[v];
    }
    for (int64_t position = 0; position < positions; position++, scores += pitch)
        _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) if (v < vectors) {
            const fz_floats score = FZ_LOAD(fz_floats, scores + v * FZ_LANES);
            greatest[v] = fz_greater_floats(greatest[v], score);
            is_nan[v] |= score != score;
        }
    _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) if (v < vectors)
        FZ_STORE(fz_floats, highest + v * FZ_LANES, fz_select_floats(is_nan[v], FZ_SPREAD(fz_floats, FZM_NAN), greatest[v]));
}

static inline void fz_highest_f32(float *highest, const float *scores, int64_t pitch, int64_t rows, int64_t positions) {
    int64_t row = 0;
    for (; row + 4 * FZ_LANES <= rows; row += 4 * FZ_LANES) fz_highest_of(4, highest + row, scores + row, pitch, positions);
    for (; row < rows; row += FZ_LANES) fz_highest_of(1, highest + row, scores + row, pitch, positions);
}

/* ---- Subnormal results ----
 *
 * A weight near 1e-38 times a value is subnormal, and each such instruction costs an Intel processor over a hundred
 * cycles. Between these two calls, a subnormal result becomes zero. Subnormal operands keep their values. */

static inline void fz_flush_subnormals_f32(int32_t *saved) {
#ifdef __x86_64__
    __asm__ volatile("stmxcsr %0" : "=m"(*saved));
    const int32_t flushing = *saved | 1 << 15;
    __asm__ volatile("ldmxcsr %0" : : "m"(flushing) : "memory");
#endif
}

static inline void fz_stop_flushing_f32(const int32_t *saved) {
#ifdef __x86_64__
    __asm__ volatile("ldmxcsr %0" : : "m"(*saved) : "memory");
#endif
}
