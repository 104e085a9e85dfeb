/* The microkernels of matrix products. They are compiled once for each type of element, and linked into each kernel
 * that calls them.
 *
 * An operand is some lines: element k of line i is data[starts[i] + k * step]. Any starts and any step will do.
 * Nothing but those elements is read. Every count is at least 1.
 *
 * fz_pack copies an operand into a panel, whose layout only these functions know. A panel is aligned to 64 bytes, and
 * has room for round_up(lines, 16) * round_up(depth, 4) + 1024 sums.
 *
 * fz_dot multiplies an operand, from where it lies, by a panel that was packed with `panel_lines` and the same `depth`:
 *
 *     acc[i * pitch + j] = (accumulate ? acc[i * pitch + j] : 0) + sum over k of (line i)[k] * (panel's line j)[k]
 *
 * `acc` is best aligned to 64 bytes, with a `pitch` that is a multiple of 16. The columns from `panel_lines` up to the
 * next multiple of 16 may be overwritten. The sum starts from zero, and is added to `acc` last, so that a long product
 * that is cut into blocks stays accurate. A depth of more than 384 (192 for float64) may be cut into such blocks here.
 * An element's bits depend on its two lines alone, not on its place or on how many lines there are.
 *
 * fz_dot_plain is fz_pack and then fz_dot, for an operand whose element k of line j is plain[k * plain_pitch + j]. It
 * is aligned to 64 bytes, and has room for whole vectors. Where that is a panel's layout already, nothing is copied.
 * It has at most 64 lines.
 *
 * fz_dot_few gives the same sums for two operands of floats, both read from where they lie. It suits a first operand of
 * a few lines. `acc` may have any alignment and pitch. Its bits may differ from fz_dot's.
 *
 * Sums of int8 are exact. The processors' dot instructions for bfloat16 take subnormal numbers as zero. */
#include <stdint.h>

#define FZ_DECLARE_DOT(name, element, sum) \
    __attribute__((visibility("hidden"))) void fz_pack_##name( \
        sum *panel, const element *data, const int64_t *starts, int64_t step, int64_t lines, int64_t depth) \
        FZ_LINKED(fz_pack_##name); \
    __attribute__((visibility("hidden"))) void fz_dot_##name( \
        sum *acc, int64_t pitch, const element *data, const int64_t *starts, int64_t step, int64_t lines, \
        const sum *panel, int64_t panel_lines, int64_t depth, int accumulate) \
        FZ_LINKED(fz_dot_##name); \
    __attribute__((visibility("hidden"))) void fz_dot_plain_##name( \
        sum *acc, int64_t pitch, const element *data, const int64_t *starts, int64_t step, int64_t lines, \
        const element *plain, int64_t plain_pitch, sum *panel, int64_t panel_lines, int64_t depth, int accumulate) \
        FZ_LINKED(fz_dot_plain_##name); \
    __attribute__((visibility("hidden"))) void fz_dot_few_##name( \
        sum *acc, int64_t pitch, const element *left, const int64_t *left_starts, int64_t left_step, int64_t rows, \
        const element *data, const int64_t *starts, int64_t step, int64_t lines, int64_t depth, int accumulate) \
        FZ_LINKED(fz_dot_few_##name);

FZ_DECLARE_DOT(f32, float, float)
FZ_DECLARE_DOT(f64, double, double)
FZ_DECLARE_DOT(bf16, uint16_t, float)
FZ_DECLARE_DOT(f16, uint16_t, float)
FZ_DECLARE_DOT(i8, int8_t, int32_t)
