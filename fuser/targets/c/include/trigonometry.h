/* Sine, cosine and tangent of any float, however large. Angles are reduced in turns, in float64. Needs wide.h. */

FZM_INLINE double fzm_fraction(double turns) { return turns - __builtin_rint(turns); }

/* a / (2 pi), less some whole number. 1 / (2 pi) is cut into 28-bit pieces, whose products with a float are exact in
 * float64, so whole turns can be dropped from each with no loss. The sums are a tree to keep the latency short. */
FZM_INLINE double fzm_turns(double a) {
    double high = fzm_fraction(a * 0x1.45f306ep-3) + fzm_fraction(a * -0x1.b1bbeaep-34);
    double low = fzm_fraction(a * 0x1.3f84ebp-63) + fzm_fraction(a * -0x1.7056592p-93);
    return high + fz_fma_f64(a, 0x1.c0db62ap-122, low);
}

/* The last piece, which matters only when little else is left, so it is added after the reduction. */
FZM_INLINE double fzm_with_last_piece(double a, double rest) { return fz_fma_f64(a, -0x1.4cd8778df7c03p-151, rest); }

/* sin(a + pi phase), for a >= 0 and a phase of 0 or 1/2. */
FZM_INLINE float fzm_sine(double a, double phase) {
    double turns = fzm_turns(a), t = fz_fma_f64(turns, 2.0, phase) + FZM_WIDE_ROUND;
    double halves = t - FZM_WIDE_ROUND - phase, f = fzm_with_last_piece(a, fz_fma_f64(halves, -0.5, turns)), f2 = f * f;
    /* sin(2 pi f) = f P4(f^2) for |f| <= 1/4. Each half turn flips the sign. */
    double p = FZM_P4(f2, 6.2831852736465965, -41.341677393928066, 81.60222359211423, -76.57477302211342,
                      39.708976648659075);
    return (float)fzm_double(fzm_wide_bits(p * f) ^ fzm_wide_bits(t) << 63);
}

FZM_INLINE float fz_sin_f32(float x) { return fzm_times_sign(fzm_sine(__builtin_fabsf(x), 0.0), x); }

FZM_INLINE float fz_cos_f32(float x) { return fzm_sine(__builtin_fabsf(x), 0.5); }

FZM_INLINE float fz_tan_f32(float x) {
    double a = __builtin_fabsf(x), turns = fzm_turns(a), t = fz_fma_f64(turns, 4.0, FZM_WIDE_ROUND);
    double f = fzm_with_last_piece(a, fz_fma_f64(t - FZM_WIDE_ROUND, -0.25, turns)), f2 = f * f;
    /* tan(2 pi f) = p / q for |f| <= 1/8. After an odd number of quarter turns, the tangent is -q / p. */
    double p = f * FZM_P2(f2, 6.283185307318364, -27.6232287505381, 10.528591640625255);
    double q = FZM_P2(f2, 1.0, -17.555845868985017, 24.89525697902043);
    uint64_t is_odd = fzm_wide_bits(t) & 1;
    return fzm_times_sign((float)(fzm_wide_pick(is_odd, -q, p) / fzm_wide_pick(is_odd, p, q)), x);
}
