/* pow, hypot and fmod, in float64 for its range and its spare bits. Needs wide.h. */

/* Within 1 ulp, and exact where the result is a float, as 10^3 is. */
FZM_INLINE float fz_pow_f32(float x, float y) {
    float a = __builtin_fabsf(x), half = 0.5f * y;
    /* `edge` is the logarithm of 0, infinity or NaN, and 0 for any other base. */
    float edge = fzm_pick(a == 0.0f, -FZM_INFINITY, fzm_pick(a < FZM_INFINITY, 0.0f, a));
    double t = y * (fzm_wide_log2_ratio(fzm_pick(edge == 0.0f, a, 1.0f), 1.0) + edge);
    t = fzm_wide_pick(__builtin_fabs(t) > 200.0, __builtin_copysign(200.0, t), t);
    float size = (float)fzm_wide_exp2(t);
    int is_whole = __builtin_rintf(y) == y, is_odd = is_whole & (__builtin_rintf(half) != half);
    size = fzm_pick((y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & is_whole), 1.0f, size);
    int is_complex = (x < 0.0f) & (a < FZM_INFINITY) & !is_whole;
    return fzm_pick(is_complex, FZM_NAN, fzm_pick(is_odd, fzm_signed_as(size, x), size));
}

/* An infinity wins over a NaN. */
FZM_INLINE float fz_hypot_f32(float x, float y) {
    float length = (float)__builtin_sqrt(fz_fma_f64(x, x, (double)y * y));
    return fzm_pick((__builtin_fabsf(x) == FZM_INFINITY) | (__builtin_fabsf(y) == FZM_INFINITY), FZM_INFINITY, length);
}

#ifdef FZM_HAS_FMA
/* Take away nearly the nearest multiple of the divisor. The fused multiply-add is exact, since most bits cancel. */
FZM_INLINE double fzm_reduce(double rest, double divisor, double inverse) {
    return fz_fma_f64(__builtin_rint(rest * inverse), -divisor, rest);
}

/* Exact. A quotient of two floats can have 277 bits, and each step removes at least 51. */
FZM_INLINE float fz_fmod_f32(float x, float y) {
    float a = __builtin_fabsf(x), b = __builtin_fabsf(y);
    double inverse = 1.0 / b, rest = fzm_reduce(fzm_reduce(fzm_reduce(a, b, inverse), b, inverse), b, inverse);
    float nearest = (float)fzm_reduce(fzm_reduce(fzm_reduce(rest, b, inverse), b, inverse), b, inverse);
    return fzm_signed_as(fzm_pick(a < b, a, nearest + fzm_pick(nearest < 0.0f, b, 0.0f)), x);
}
#else
FZM_INLINE float fz_fmod_f32(float x, float y) { return __builtin_fmodf(x, y); }
#endif
