/* The microkernels for a float32 weight that has been laid out in strips. A strip is some of its columns, side by side:
 * element k of column j is strip[k * width + j]. `width` is 16, 32, 48 or 64, on every processor.
 *
 * fz_dot_strip multiplies some lines, from where they lie, by the first `columns` of a strip:
 *
 *     acc[i * pitch + j] = (accumulate ? acc[i * pitch + j] : 0) + sum over k of (line i)[k] * strip[k * width + j]
 *
 * A line is `runs` runs of `length` adjacent elements, as a window of an image is. Run r of line i begins at
 * data[starts[r * run_pitch + i]], or is zeros if that start is negative. `length` is at most 384. The columns up to the next
 * multiple of 16 may be overwritten. Meanwhile `bytes` from `ahead` on are prefetched, which need not exist.
 * So are 256 bytes for each line from `results` and `residual`, whose pitches are in bytes, unless a pitch is 0.
 * An element's bits depend on its line and its column alone.
 *
 * fz_dot_depthwise takes each channel by itself. Its runs are the taps. It works in whole vectors, so with fewer than 16
 * channels it also reads, and writes in `acc`, those before the first:
 *
 *     acc[i * pitch + j] = sum over r of (run r of line i)[j] * weights[r * step + j]
 *
 * The others compute a 3 x 3 convolution in tiles of 2 x 2 results, by Winograd's F(2, 3): see winograd.c. The 4 x 4
 * pixels of tile t begin at data[starts[16 * t + 4 * row + column]], likewise, and their channels are adjacent.
 * `channels` is a multiple of 16. The results go to sums[(4 * t + 2 * row + column) * 64 + j]. */
#include <stdint.h>

#pragma GCC visibility push(hidden)

void fz_dot_strip_f32(float *acc, int64_t pitch, const float *data, const int64_t *starts, int64_t run_pitch,
                      int64_t lines, int64_t runs, int64_t length, const float *strip, int64_t width, int64_t columns,
                      int accumulate, const void *ahead, int64_t bytes, const void *results, int64_t results_pitch,
                      const void *residual, int64_t residual_pitch) FZ_LINKED(fz_dot_strip_f32);

void fz_dot_depthwise_f32(float *acc, int64_t pitch, const float *data, const int64_t *starts, int64_t run_pitch,
                          int64_t lines, int64_t taps, const float *weights, int64_t step, int64_t channels)
    FZ_LINKED(fz_dot_depthwise_f32);

/* `pixels` is aligned to 64 bytes, and has room for tiles * (16 * channels + 16) elements. */
void fz_winograd_pixels_f32(float *pixels, const float *data, const int64_t *starts, int64_t tiles, int64_t channels)
    FZ_LINKED(fz_winograd_pixels_f32);

/* `strip` has 16 * channels rows. `products` is aligned to 64 bytes, and has room for tiles * (16 * 64 + 16) elements. */
void fz_winograd_sums_f32(float *sums, float *products, const float *pixels, int64_t tiles, int64_t channels,
                          const float *strip, int64_t width, int64_t columns)
    FZ_LINKED(fz_winograd_sums_f32);

/* Sums again, term by term, each result that is not finite. `weight` is [column][3][3][channel], with these steps. */
void fz_winograd_mend_f32(float *sums, const float *data, const int64_t *starts, int64_t tiles, int64_t channels,
                          const float *weight, int64_t columns, int64_t column_step, int64_t row_step,
                          int64_t tap_step, int64_t channel_step)
    FZ_LINKED(fz_winograd_mend_f32);

#pragma GCC visibility pop
