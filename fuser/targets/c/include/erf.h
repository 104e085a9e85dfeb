/* The error function, apart from its relatives in special.h because every GELU needs it. */

FZM_INLINE float fz_erf_f32(float x) {
    /* erf a = a + a P5(a^2) on [0, 1]. */
    float a = __builtin_fabsf(x), a2 = a * a;
    float p = fz_fma_f32(fz_fma_f32(-0.00056259235f, a2, 0.004916276f), a2, -0.026710276f);
    p = fz_fma_f32(fz_fma_f32(fz_fma_f32(p, a2, 0.112801455f), a2, -0.37612322f), a2, 0.12837912f);
    /* erf a = 1 - P7(a - 1)^4 on [1, 4]: the fourth root of erfc is flat enough to need no exponential. */
    float u = fzm_abs_up_to(x, 4.0f) - 1.0f;
    float q = fz_fma_f32(fz_fma_f32(-0.0001918857f, u, 0.0020178962f), u, -0.0065763355f);
    q = fz_fma_f32(fz_fma_f32(fz_fma_f32(q, u, -0.0028432645f), u, 0.050440993f), u, 0.004395346f);
    q = fz_fma_f32(fz_fma_f32(q, u, -0.4154904f), u, 0.62976956f);
    q *= q;
    return fzm_signed_as(fzm_pick(a > 1.0f, fz_fma_f32(-q, q, 1.0f), fz_fma_f32(p, a, a)), x);
}
