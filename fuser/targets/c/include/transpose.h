/* Copy a block into a tile, transposed: tile[r][c] = from[c * stride + r]. Whole 8 x 8 squares go through registers. */

#ifdef __clang__
#define FZ_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FZ_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

/* With 64-byte vectors, a 16 x 16 square of 32-bit elements reads each cache line in one load. On a Zen 5 that made a
   transposing add 8% faster. Returns how many columns it has done. Four perfect shuffles of the rows transpose them. */
static inline int64_t fz_transpose_whole_lines(uint32_t *to, int64_t width, const uint32_t *from, int64_t stride,
                                               int64_t columns) {
    int64_t c = 0;
#ifdef __AVX512F__
    typedef uint32_t line __attribute__((vector_size(64), aligned(1)));
    for (; c + 16 <= columns; c += 16) {
        line a[16], b[16];
        _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) a[i] = *(const line *)(from + (c + i) * stride);
        _Pragma("GCC unroll 4") for (int round = 0; round < 4; round++) {
            _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++) {
                b[2 * i] = FZ_SHUFFLE(a[i], a[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                b[2 * i + 1] = FZ_SHUFFLE(a[i], a[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
            }
            _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) a[i] = b[i];
        }
        _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) *(line *)(to + i * width + c) = a[i];
    }
#endif
    return c;
}

/* Three rounds swap single elements, pairs and fours. The first two stay within halves, as x86's shuffles do. */
#define FZ_TRANSPOSE(bits) \
static inline void fz_transpose_##bits(void *tile, int64_t width, const void *from, int64_t stride, \
                                       int64_t rows, int64_t columns) { \
    typedef uint##bits##_t element; \
    typedef element eight __attribute__((vector_size(bits), aligned(1))); \
    element *to = tile; \
    const element *source = from; \
    const int64_t whole_rows = rows & -8, whole_columns = columns & -8; \
    const int64_t done = bits == 32 && rows == 16 ? fz_transpose_whole_lines(tile, width, from, stride, columns) : 0; \
    for (int64_t c = done; c < whole_columns; c += 8) \
        for (int64_t r = 0; r < whole_rows; r += 8) { \
            eight a[8], b[8]; \
            _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++) a[i] = *(const eight *)(source + (c + i) * stride + r); \
            _Pragma("GCC unroll 4") for (int i = 0; i < 8; i += 2) { \
                b[i] = FZ_SHUFFLE(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13); \
                b[i + 1] = FZ_SHUFFLE(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15); \
            } \
            _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) { \
                const int j = i / 2 * 4 + i % 2; \
                a[2 * i] = FZ_SHUFFLE(b[j], b[j + 2], 0, 1, 8, 9, 4, 5, 12, 13); \
                a[2 * i + 1] = FZ_SHUFFLE(b[j], b[j + 2], 2, 3, 10, 11, 6, 7, 14, 15); \
            } \
            _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) { \
                *(eight *)(to + (r + i) * width + c) = FZ_SHUFFLE(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11); \
                *(eight *)(to + (r + i + 4) * width + c) = FZ_SHUFFLE(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15); \
            } \
        } \
    for (int64_t c = 0; c < columns; c++) \
        for (int64_t r = c < whole_columns ? whole_rows : 0; r < rows; r++) to[r * width + c] = source[c * stride + r]; \
}

FZ_TRANSPOSE(8)
FZ_TRANSPOSE(16)
FZ_TRANSPOSE(32)
FZ_TRANSPOSE(64)
