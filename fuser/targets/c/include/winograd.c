/* Winograd's F(2, 3), along both dimensions of an image. Along one, it gives two results with four products, not six:
 *
 *     pixels  d0 - d2,  d1 + d2,              d2 - d1,              d1 - d3
 *     weights g0,       (g0 + g1 + g2) / 2,   (g0 - g1 + g2) / 2,   g2
 *     results m0 + m1 + m2,  m1 - m2 - m3     where each m is a pixel times a weight, summed over the channels
 *
 * So a tile of 2 x 2 results takes 16 products for each channel, not 36. The weights come transformed. Since terms are
 * added and taken away again, an infinity would give NaN, and a huge pixel under a weight of zero would leave its
 * rounding error. The second is made NaN too, and fz_winograd_mend puts both right. */

#define POINTS 16
#define SKEW 16 /* Tiles that are a power of two apart would fall into few of the cache's sets. */
#define DEEPEST 128 /* Sums that start again this often are about as accurate as those of PyTorch's own kernels. */
#define MOST_TILES 96
#define PITCH (POINTS * WIDEST + SKEW) /* of a tile's products */
/* Even one in 400 results of random numbers cancels this far. So that counts only among tiles that are this uneven. */
#define MOST_CANCELLED 1024.0f
#define MOST_UNEVEN 256.0f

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

INLINE floats absolute(floats x) { return (floats)((vector)x & 0x7fffffff); }

INLINE floats either(vector condition, floats a, floats b) {
    return (floats)((condition & (vector)a) | (~condition & (vector)b));
}

/* Makes NaN each result in which nearly all of its nine products has cancelled. */
static void distrust(float *sums, const float *products, int64_t tiles, int64_t columns) {
    for (int64_t result = 0; result < 4 * tiles; result++, sums += WIDEST) {
        const float *corner = products + result / 4 * PITCH + (result / 2 % 2 * 4 + result % 2) * WIDEST;
        for (int64_t c = 0; c < columns; c += LANES) {
            floats size = {0}, sum = *(const floats *)(sums + c);
            UNROLLED for (int i = 0; i < 9; i++)
                size += absolute(*(const floats *)(corner + (i / 3 * 4 + i % 3) * WIDEST + c));
            *(floats *)(sums + c) = (floats)((vector)sum | (vector)(absolute(sum) * MOST_CANCELLED < size));
        }
    }
}

/* Returns whether, in some column, one tile's products dwarf another's. */
static int transform_products(float *sums, const float *products, int64_t tiles, int64_t columns) {
    floats least[WIDEST / LANES], most[WIDEST / LANES];
    for (int v = 0; v < WIDEST / LANES; v++) least[v] = __builtin_inff() + (floats){0}, most[v] = (floats){0};
    for (int64_t t = 0; t < tiles; t++, products += PITCH, sums += 4 * WIDEST)
        for (int64_t c = 0, v = 0; c < columns; c += LANES, v++) {
            floats y[4][2], size = {0};
            UNROLLED for (int i = 0; i < 4; i++) {
                floats m[4];
                UNROLLED for (int j = 0; j < 4; j++) m[j] = *(const floats *)(products + (4 * i + j) * WIDEST + c);
                y[i][0] = m[0] + (m[1] + m[2]), y[i][1] = m[1] - m[2] - m[3];
                size += absolute(m[1]) + absolute(m[2]);
                if (i == 1 || i == 2) size += absolute(m[0]) + absolute(m[3]); /* A corner alone cannot cancel. */
            }
            UNROLLED for (int j = 0; j < 2; j++) {
                *(floats *)(sums + j * WIDEST + c) = y[0][j] + (y[1][j] + y[2][j]);
                *(floats *)(sums + (2 + j) * WIDEST + c) = y[1][j] - y[2][j] - y[3][j];
            }
            least[v] = either((vector)(size < least[v]), size, least[v]);
            most[v] = either((vector)(size > most[v]), size, most[v]);
        }
    vector found = {0};
    for (int v = 0; v < WIDEST / LANES; v++) found |= (vector)(most[v] > least[v] * MOST_UNEVEN);
    return any_lane(found) != 0;
}

void fz_winograd_sums_f32(float *sums, float *products, const float *pixels, int64_t tiles, int64_t channels,
                          const float *strip, int64_t width, int64_t columns) {
    int64_t starts[MOST_TILES];
    for (int64_t t = 0; t < tiles; t++) starts[t] = t * (POINTS * channels + SKEW);
    for (int p = 0; p < POINTS; p++)
        for (int64_t first = 0, depth; first < channels; first += depth, strip += depth * width) {
            depth = MIN(DEEPEST, channels - first);
            fz_dot_strip_f32(products + p * WIDEST, PITCH, pixels + p * channels + first, starts, 0, tiles, 1, depth,
                             strip, width, columns, first > 0, strip + MIN(DEEPEST, channels) * width,
                             depth * width * sizeof *strip, 0, 0, 0, 0);
        }
    if (transform_products(sums, products, tiles, columns)) distrust(sums, products, tiles, columns);
}

/* `pixel` is null for padding. */
static float sum_of_tap(const float *pixel, const float *weight, int64_t channels, int64_t step) {
    floats sums = {0};
    for (int64_t c = 0; c < channels; c += LANES) {
        floats factors = {0};
        if (step == 1) factors = *(const floats *)(weight + c);
        else UNROLLED for (int lane = 0; lane < LANES; lane++) factors[lane] = weight[(c + lane) * step];
        sums += *(const floats *)(pixel ? pixel + c : zeros) * factors;
    }
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

void fz_winograd_mend_f32(float *sums, const float *data, const int64_t *starts, int64_t tiles, int64_t channels,
                          const float *weight, int64_t columns, int64_t column_step, int64_t row_step,
                          int64_t tap_step, int64_t channel_step) {
    for (int64_t result = 0; result < 4 * tiles; result++, sums += WIDEST) {
        if (are_finite(sums, columns)) continue;
        const int64_t *corner = starts + result / 4 * POINTS + result / 2 % 2 * 4 + result % 2;
        for (int64_t j = 0; j < columns; j++) {
            if (__builtin_isfinite(sums[j])) continue;
            float total = 0;
            for (int tap = 0; tap < 9 && !__builtin_isnan(total); tap++) {
                const int64_t start = corner[tap / 3 * 4 + tap % 3];
                const float *own = weight + j * column_step + tap / 3 * row_step + tap % 3 * tap_step;
                total += sum_of_tap(start < 0 ? 0 : data + start, own, channels, channel_step);
            }
            sums[j] = total;
        }
    }
}
