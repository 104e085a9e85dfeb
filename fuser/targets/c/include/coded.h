/* The microkernels for a narrow weight that has been laid out in coded strips: see fuser/passes/coded_strips.py.
 *
 * All of a weight's strips, one below the other, make a matrix of 16 columns. Its element (t, j) is
 *
 *     (code(t, j) - zero(t / group, j)) * scale(t / group, j)
 *
 * Codes of 4 bits lie eight to an i32, which holds terms t to t + 7 of one column, the first lowest. `form` says what
 * else there is, and whether the element is then rounded.
 * `group`, `first` and `length` are multiples of 8.
 *
 * fz_dot_coded multiplies some rows by one strip, and decodes it in registers. `first` is a multiple of `group`.
 *
 *     acc[i * pitch + j] = sum over k < length of left[i * left_pitch + k] * element(first + k, j)
 *
 * It prefetches what follows the strip, so a stream of such calls starts with fz_start_coded, which fetches its head.
 *
 * fz_decode writes the elements out:
 *
 *     to[k * pitch + j] = element(first + k, j) */
#include <stdint.h>

/* `form` is one of the first line, with any of the second. Only a product with a scale of 16 bits is rounded. */
enum { FZ_NO_SCALES, FZ_F32_SCALES, FZ_F16_SCALES, FZ_BF16_SCALES, FZ_ANY_SCALES = 3 };
enum { FZ_WITH_ZEROS = 4, FZ_ROUNDED_TO_F16 = 8, FZ_ROUNDED_TO_BF16 = 16 };

#define FZ_CODED_PARAMETERS \
    const void *codes, const void *scales, const void *zeros, int form, int64_t group, int64_t first, int64_t length
#define FZ_DECLARE_CODED(name) \
    __attribute__((visibility("hidden"))) void fz_dot_coded_##name( \
        float *acc, int64_t pitch, const float *left, int64_t left_pitch, int64_t rows, FZ_CODED_PARAMETERS) \
        FZ_LINKED(fz_dot_coded_##name); \
    __attribute__((visibility("hidden"))) void fz_start_coded_##name(FZ_CODED_PARAMETERS) \
        FZ_LINKED(fz_start_coded_##name); \
    __attribute__((visibility("hidden"))) void fz_decode_##name(float *to, int64_t pitch, FZ_CODED_PARAMETERS) \
        FZ_LINKED(fz_decode_##name);

FZ_DECLARE_CODED(i32)
FZ_DECLARE_CODED(i8)
FZ_DECLARE_CODED(f16)
FZ_DECLARE_CODED(bf16)
