/* Winograd's F(2, 3), along both dimensions of an image. Along one, it gives two results with four products, not six:
 *
 *     pixels  d0 - d2,  d1 + d2,              d2 - d1,              d1 - d3
 *     weights g0,       (g0 + g1 + g2) / 2,   (g0 - g1 + g2) / 2,   g2
 *     results m0 + m1 + m2,  m1 - m2 - m3     where each m is a pixel times a weight, summed over the channels
 *
 * So a tile of 2 x 2 results takes 16 products for each channel, not 36. The weights come transformed. Since terms are
 * added and taken away again, an infinity would give NaN, which is what fz_winograd_mend puts right. */

#define POINTS 16
#define SKEW 16 /* Tiles that are a power of two apart would fall into few of the cache's sets. */
#define DEEPEST 128 /* Sums that start again this often are about as accurate as those of PyTorch's own kernels. */
#define MOST_TILES 96

void fz_winograd_pixels_f32(float *pixels, const float *data, const int64_t *starts, int64_t tiles, int64_t channels) {
    for (int64_t t = 0; t < tiles; t++, starts += POINTS, pixels += POINTS * channels + SKEW)
        for (int64_t first = 0; first < channels; first += DEEPEST) {
            const float *from[POINTS];
            for (int p = 0; p < POINTS; p++) from[p] = starts[p] < 0 ? zeros : data + starts[p] + first;
            for (int64_t c = 0; c < MIN(DEEPEST, channels - first); c += LANES) {
                floats d[4][4];
                UNROLLED for (int i = 0; i < 4; i++) {
                    floats row[4];
                    UNROLLED for (int j = 0; j < 4; j++) row[j] = *(const floats *)(from[4 * i + j] + c);
                    d[i][0] = row[0] - row[2], d[i][1] = row[1] + row[2];
                    d[i][2] = row[2] - row[1], d[i][3] = row[1] - row[3];
                }
                UNROLLED for (int j = 0; j < 4; j++) {
                    const floats column[4] = {d[0][j] - d[2][j], d[1][j] + d[2][j], d[2][j] - d[1][j], d[1][j] - d[3][j]};
                    UNROLLED for (int i = 0; i < 4; i++)
                        *(floats *)(pixels + (4 * i + j) * channels + first + c) = column[i];
                }
            }
        }
}

void fz_winograd_sums_f32(float *sums, float *products, const float *pixels, int64_t tiles, int64_t channels,
                          const float *strip, int64_t width, int64_t columns) {
    const int64_t pitch = POINTS * WIDEST + SKEW;
    int64_t starts[MOST_TILES];
    for (int64_t t = 0; t < tiles; t++) starts[t] = t * (POINTS * channels + SKEW);
    for (int p = 0; p < POINTS; p++)
        for (int64_t first = 0, depth; first < channels; first += depth, strip += depth * width) {
            depth = MIN(DEEPEST, channels - first);
            fz_dot_strip_f32(products + p * WIDEST, pitch, pixels + p * channels + first, starts, 0, tiles, 1, depth,
                             strip, width, columns, first > 0, strip + MIN(DEEPEST, channels) * width, depth * width,
                             0, 0, 0, 0);
        }
    for (int64_t t = 0; t < tiles; t++, products += pitch, sums += 4 * WIDEST)
        for (int64_t c = 0; c < columns; c += LANES) {
            floats y[4][2];
            UNROLLED for (int i = 0; i < 4; i++) {
                floats m[4];
                UNROLLED for (int j = 0; j < 4; j++) m[j] = *(const floats *)(products + (4 * i + j) * WIDEST + c);
                y[i][0] = m[0] + (m[1] + m[2]), y[i][1] = m[1] - m[2] - m[3];
            }
            UNROLLED for (int j = 0; j < 2; j++) {
                *(floats *)(sums + j * WIDEST + c) = y[0][j] + (y[1][j] + y[2][j]);
                *(floats *)(sums + (2 + j) * WIDEST + c) = y[1][j] - y[2][j] - y[3][j];
            }
        }
}

void fz_winograd_mend_f32(float *sums, const float *data, const int64_t *starts, int64_t tiles, int64_t channels,
                          const float *weight, int64_t columns, int64_t column_step, int64_t row_step,
                          int64_t tap_step, int64_t channel_step) {
    if (are_finite(sums, 4 * tiles, columns)) return;
    for (int64_t result = 0; result < 4 * tiles; result++, sums += WIDEST)
        for (int64_t j = 0; j < columns; j++) {
            if (__builtin_isfinite(sums[j])) continue;
            const int64_t *corner = starts + result / 4 * POINTS + result / 2 % 2 * 4 + result % 2;
            float total = 0;
            for (int tap = 0; tap < 9 && !__builtin_isnan(total); tap++) {
                const int64_t start = corner[tap / 3 * 4 + tap % 3];
                const float *own = weight + j * column_step + tap / 3 * row_step + tap % 3 * tap_step;
                for (int64_t c = 0; c < channels && !__builtin_isnan(total); c++)
                    total += (start < 0 ? 0 : data[start + c]) * own[c * channel_step];
            }
            sums[j] = total;
        }
}
