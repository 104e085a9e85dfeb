/* fz_dot_depthwise. Each lane is a channel, so nothing is broadcast, and each multiply-add takes a load of its own. */

#define PIXELS 3

/* `strip` is the weights, and `width` their step. */
INLINE void convolve_block(int rows, int vectors, const block *b) {
    const float *weights = b->strip, *const data = b->data;
    const int64_t *starts = b->starts;
    vector sums[PIXELS][VECTORS] = {0};
    for (int64_t tap = 0; tap < b->runs; tap++, weights += b->width, starts += b->run_pitch) {
        vector factors[VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) factors[v] = (vector)((const floats *)weights)[v];
        UNROLLED for (int r = 0; r < rows; r++) {
            const floats *pixel = (const floats *)(starts[r] < 0 ? zeros : data + starts[r]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = multiply_lanes(sums[r][v], pixel + v, factors[v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) ((floats *)(b->acc + r * b->pitch))[v] = (floats)sums[r][v];
}

INLINE void convolve_lines(int vectors, block b, int64_t lines) {
    for (; lines >= PIXELS; lines -= PIXELS, b.starts += PIXELS, b.acc += PIXELS * b.pitch)
        convolve_block(PIXELS, vectors, &b);
    for (; lines > 0; lines--, b.starts++, b.acc += b.pitch) convolve_block(1, vectors, &b);
}

void fz_dot_depthwise_f32(float *acc, int64_t pitch, const float *data, const int64_t *starts, int64_t run_pitch,
                          int64_t lines, int64_t taps, const float *weights, int64_t step, int64_t channels) {
    for (int64_t next = 0, vectors; next < channels; next += vectors * LANES) {
        const int64_t first = MIN(next, channels - LANES); /* The last vector may overlap those before it. */
        const block b = {.acc = acc + first, .pitch = pitch, .data = data + first, .starts = starts,
                         .run_pitch = run_pitch, .runs = taps, .strip = weights + first, .width = step};
        switch (vectors = MIN((channels - first) / LANES, VECTORS)) {
#define CONVOLVE_LINES(unused, count) case count: convolve_lines(count, b, lines); break;
            EACH_WIDTH(CONVOLVE_LINES, )
        }
    }
}
