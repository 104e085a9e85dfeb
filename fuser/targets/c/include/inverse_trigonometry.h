/* asin, acos, atan and atan2. Each is a multiple of pi / 2 plus a multiple of an odd polynomial in a small argument. */

/* quarters pi / 2 + factor (s + tail). The sum starts from its smallest term, the rounding error of pi / 2. */
FZM_INLINE float fzm_angle(float quarters, float factor, float s, float tail) {
    return fz_fma_f32(quarters, 1.5707964f, fz_fma_f32(factor, s, fz_fma_f32(factor, tail, quarters * -4.371139e-8f)));
}

/* As fzm_angle, for asin(s). Up to 1/2, s is a. Above, it is sqrt((1 - a) / 2), for asin a = pi / 2 - 2 asin s. */
FZM_INLINE float fzm_arcsine(float quarters, float factor, float a) {
    float s2 = fzm_pick(a > 0.5f, fz_fma_f32(a, -0.5f, 0.5f), a * a), s = fzm_pick(a > 0.5f, __builtin_sqrtf(s2), a);
    float p = FZM_P4(s2, 0.16666752f, 0.07495316f, 0.045468014f, 0.024191106f, 0.04214684f);
    return fzm_angle(quarters, factor, s, s * s2 * p);
}

FZM_INLINE float fz_asin_f32(float x) {
    float a = __builtin_fabsf(x);
    return fzm_signed_as(fzm_arcsine(fzm_pick(a > 0.5f, 1.0f, 0.0f), fzm_pick(a > 0.5f, -2.0f, 1.0f), a), x);
}

/* pi / 2 - asin x in the middle, 2 asin s near 1, and pi - 2 asin s near -1. */
FZM_INLINE float fz_acos_f32(float x) {
    float a = __builtin_fabsf(x), quarters = fzm_pick(a > 0.5f, fzm_pick(x < 0.0f, 2.0f, 0.0f), 1.0f);
    return fzm_arcsine(quarters, fzm_times_sign(fzm_pick(a > 0.5f, 2.0f, -1.0f), x), a);
}

/* As fzm_angle, for atan(s) with s in [0, 1]. */
FZM_INLINE float fzm_arctangent(float quarters, float factor, float s) {
    float s2 = s * s;
    float p = FZM_P7(s2, -0.33333156f, 0.19993848f, -0.14211719f, 0.1066878f, -0.0755839f, 0.043287054f, -0.016415229f,
                     0.0029327164f);
    return fzm_angle(quarters, factor, s, s * s2 * p);
}

FZM_INLINE float fz_atan_f32(float x) {
    float a = __builtin_fabsf(x), s = fzm_pick(a > 1.0f, 1.0f / a, a);
    return fzm_signed_as(fzm_arctangent(fzm_pick(a > 1.0f, 1.0f, 0.0f), fzm_pick(a > 1.0f, -1.0f, 1.0f), s), x);
}

FZM_INLINE float fz_atan2_f32(float y, float x) {
    float rise = __builtin_fabsf(y), run = __builtin_fabsf(x);
    int is_steep = rise > run, is_left = fzm_bits(x) >> 31;
    float s = fzm_pick(is_steep, run, rise) / fzm_pick(is_steep, rise, run);
    s = fzm_pick(rise == run, fzm_pick(run == 0.0f, 0.0f, 1.0f), s); /* Two zeros or two infinities would give NaN. */
    float quarters = fzm_pick(is_steep, 1.0f, fzm_pick(is_left, 2.0f, 0.0f));
    return fzm_signed_as(fzm_arctangent(quarters, fzm_times_sign(fzm_pick(is_steep, -1.0f, 1.0f), x), s), y);
}
