/* Logarithms. Each writes x as 2^n (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)). */

/* n << 23, for a normal x. */
FZM_INLINE int32_t fzm_log_exponent(float x) { return (fzm_bits(x) - 0x3f3504f3) & 0xff800000; }

/* A subnormal's bits, read as an integer, are x 2^149. That is normal, and is split in its place. */
FZM_INLINE int32_t fzm_is_subnormal(float x) { return x < 0x1p-126f; }
FZM_INLINE float fzm_made_normal(float x) { return fzm_pick(fzm_is_subnormal(x), (float)(int32_t)fzm_bits(x), x); }
FZM_INLINE int32_t fzm_log_n(float x) {
    return (fzm_log_exponent(fzm_made_normal(x)) >> 23) - (int32_t)fzm_pick_bits(fzm_is_subnormal(x), 149, 0);
}
FZM_INLINE float fzm_log_f(float x) {
    float normal = fzm_made_normal(x);
    return fzm_float(fzm_bits(normal) - fzm_log_exponent(normal)) - 1.0f;
}

/* n ln 2 + log(1 + f), where log(1 + f) = f + f^2 P7(f). */
FZM_INLINE float fzm_log_from_parts(int32_t n, float f) {
    float p = FZM_P7(f, -0.49999985f, 0.33333874f, -0.25002137f, 0.19965403f, -0.16565453f, 0.14880694f, -0.14321263f,
                     0.08844592f);
    return fz_fma_f32((float)n, 0.6931472f, fz_fma_f32(p * f, f, f));
}

/* y where x is positive and finite; elsewhere what every logarithm gives: an infinity or NaN. */
FZM_INLINE float fzm_log_edges(float x, float y) {
    y = fzm_pick(x < FZM_INFINITY, y, x);
    return fzm_pick(x == 0.0f, -FZM_INFINITY, fzm_float(fzm_bits(y) | -(uint32_t)(x < 0.0f)));
}

FZM_INLINE float fz_log_f32(float x) { return fzm_log_edges(x, fzm_log_from_parts(fzm_log_n(x), fzm_log_f(x))); }

FZM_INLINE float fz_log1p_f32(float x) {
    /* f = x 2^-n + (2^-n - 1) never sees the rounding of 1 + x. The 4 keeps 2^-128 within range. */
    int32_t e = fzm_log_exponent(1.0f + x);
    float f = fzm_float(fzm_bits(x) - e) + fz_fma_f32(fzm_float(fzm_bits(4.0f) - e), 0.25f, -1.0f);
    return fzm_signed_as(fzm_log_edges(1.0f + x, fzm_log_from_parts(e >> 23, f)), x);
}

/* Exact for powers of two. */
FZM_INLINE float fz_log2_f32(float x) {
    float f = fzm_log_f(x);
    float p = FZM_P9(f, 1.824023e-08f, -0.72134733f, 0.4808986f, -0.36069903f, 0.2885477f, -0.23953891f, 0.2049471f,
                     -0.19210552f, 0.1842968f, -0.10495696f);
    return fzm_log_edges(x, (float)fzm_log_n(x) + fz_fma_f32(f, 1.442695f, f * p));
}

/* Exact for powers of ten. log10(2) is split in two, and the first part's product with n is exact. */
FZM_INLINE float fz_log10_f32(float x) {
    float n = (float)fzm_log_n(x), f = fzm_log_f(x);
    float p = FZM_P9(f, -1.0189969e-08f, -0.2171472f, 0.14476484f, -0.10857973f, 0.086864f, -0.072145045f, 0.06166375f,
                     -0.057495467f, 0.055587005f, -0.032573972f);
    float small = fz_fma_f32(f, 0.4342945f, fz_fma_f32(f, p, n * 4.605039e-6f));
    return fzm_log_edges(x, fz_fma_f32(n, 0x1.344p-2f, small));
}
