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
    const fz_floats nans = FZ_SPREAD(fz_floats, FZM_NAN);
    _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) if (v < vectors)
        FZ_STORE(fz_floats, highest + v * FZ_LANES, fz_select_floats(is_nan[v], nans, greatest[v]));
}

static inline void fz_highest_f32(float *highest, const float *scores, int64_t pitch, int64_t rows, int64_t positions) {
    int64_t row = 0;
    for (; row + 4 * FZ_LANES <= rows; row += 4 * FZ_LANES)
        fz_highest_of(4, highest + row, scores + row, pitch, positions);
    for (; row < rows; row += FZ_LANES) fz_highest_of(1, highest + row, scores + row, pitch, positions);
}

/* ---- Dropout ----
 *
 * Replaces each counter by fz_philox of it. `count` is rounded up to a multiple of 32. The C compiler's own vectors for
 * that function are several times slower, since it does not leave each 32-bit word in a 64-bit lane. */

static inline void fz_philox_i64(int64_t *counters, uint64_t seed, int64_t count) {
#if FZ_LANES > 4
    typedef uint64_t words __attribute__((vector_size(4 * FZ_LANES)));
    for (int64_t done = 0; done < count; done += 2 * FZ_LANES) {
        words low[4], high[4], key = FZ_SPREAD(words, seed);
        _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) {
            low[v] = FZ_LOAD(words, counters + done + v * FZ_HALF_LANES);
            high[v] = (low[v] >> 32) + (seed >> 32);
        }
        _Pragma("GCC unroll 10") for (int round = 0; round < 10; round++, key += 0x9e3779b9)
            _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) {
                words product;
                __asm__("vpmuludq %2, %1, %0" : "=v"(product) : "v"(low[v]), "v"(FZ_SPREAD(words, 0xd256d193)));
                low[v] = product >> 32 ^ key ^ high[v], high[v] = product;
            }
        _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++)
            FZ_STORE(words, counters + done + v * FZ_HALF_LANES, high[v] << 32 | (low[v] & 0xffffffff));
    }
#else
    for (int64_t i = 0; i < count; i++) counters[i] = fz_philox(seed, counters[i]);
#endif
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
