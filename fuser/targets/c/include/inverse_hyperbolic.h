/* asinh, acosh and atanh by their textbook logarithms. In float64 those neither overflow nor cancel. Needs wide.h. */

FZM_INLINE float fz_asinh_f32(float x) {
    float a = __builtin_fabsf(x), y = (float)fzm_wide_log(a + __builtin_sqrt(fz_fma_f64(a, a, 1.0)));
    return fzm_pick((a < 0x1p-12f) | (a == FZM_INFINITY), x, fzm_signed_as(y, x));
}

FZM_INLINE float fz_acosh_f32(float x) {
    float y = (float)fzm_wide_log(x + __builtin_sqrt(fz_fma_f64(x, x, -1.0)));
    return fzm_pick(x < 1.0f, FZM_NAN, fzm_pick(x == FZM_INFINITY, x, y));
}

FZM_INLINE float fz_atanh_f32(float x) {
    float a = __builtin_fabsf(x), y = (float)(fzm_wide_log2_ratio(1.0 + a, 1.0 - a) * (0.5 * FZM_WIDE_LN2));
    y = fzm_pick(a < 1.0f, y, fzm_pick(a == 1.0f, FZM_INFINITY, FZM_NAN));
    return fzm_signed_as(fzm_pick(a < 0x1p-12f, a, y), x);
}
