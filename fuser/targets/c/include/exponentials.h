/* Exponentials and hyperbolic functions. Each writes x as n ln 2 + r, so that e^x is 2^n e^r with r near 0.
 *
 * Adding FZM_ROUND + bias rounds to an integer n and leaves n + bias in the low bits, ready to be shifted into an
 * exponent. An argument whose result underflows is replaced by one for which that exponent is 0: a product with zero is
 * fast, while one that underflows costs some x86 cores over a hundred cycles. */
#define FZM_ROUND 0x1.8p23f
#define FZM_LOG2E 1.442695f
#define FZM_LN2 0.6931472f

FZM_INLINE float fzm_power_of_2(float rounded) { return fzm_float(fzm_bits(rounded) << 23); }

/* x - n ln 2. The constant is split in two, and the first part has so few bits that its product with n is exact. */
FZM_INLINE float fzm_minus_n_ln2(float x, float n) {
    return fz_fma_f32(n, -1.4286068e-6f, fz_fma_f32(n, -0x1.62e4p-1f, x));
}

/* e^r = 1 + r P4(r) for |r| <= ln(2)/2. */
FZM_INLINE float fzm_exp_near_0(float r) {
    float p = fz_fma_f32(fz_fma_f32(0.008262458f, r, 0.04189851f), r, 0.16668175f);
    return fz_fma_f32(fz_fma_f32(fz_fma_f32(p, r, 0.49999145f), r, 0.99999946f), r, 1.0f);
}

/* P4(r) in e^r = 1 + r + r^2 P4(r) for |r| <= ln(2)/2. */
FZM_INLINE float fzm_exp_tail(float r) {
    float p = fz_fma_f32(fz_fma_f32(0.0013870229f, r, 0.008366256f), r, 0.04166744f);
    return fz_fma_f32(fz_fma_f32(p, r, 0.16666546f), r, 0.49999997f);
}

/* p 2^n, given n with a bias of 254. 2^n is applied as two factors, so that the result can be subnormal or infinite. */
FZM_INLINE float fzm_scale_twice(float p, float rounded) {
    uint32_t both = fzm_bits(rounded), half = both >> 1;
    return p * fzm_float(half << 23) * fzm_float((both - half) << 23);
}

/* For x <= 0, as in a softmax. A subnormal result may become 0. */
FZM_INLINE float fz_exp_nonpositive_f32(float x) {
    x = fzm_at_least(x, -88.0f);
    float t = fz_fma_f32(x, FZM_LOG2E, FZM_ROUND + 127);
    return fzm_exp_near_0(fzm_minus_n_ln2(x, t - (FZM_ROUND + 127))) * fzm_power_of_2(t);
}

FZM_INLINE float fz_exp_f32(float x) {
    x = fzm_pick(x < -104.0f, -176.0f, fzm_at_most(x, 89.0f));
    float t = fz_fma_f32(x, FZM_LOG2E, FZM_ROUND + 254);
    return fzm_scale_twice(fzm_exp_near_0(fzm_minus_n_ln2(x, t - (FZM_ROUND + 254))), t);
}

FZM_INLINE float fz_exp2_f32(float x) {
    x = fzm_pick(x < -150.0f, -254.0f, fzm_at_most(x, 128.0f));
    float t = x + (FZM_ROUND + 254), r = x - (t - (FZM_ROUND + 254));
    /* 2^r = 1 + r P4(r) for |r| <= 1/2. */
    float p = fz_fma_f32(fz_fma_f32(0.0013224575f, r, 0.009671723f), r, 0.05550896f);
    return fzm_scale_twice(fz_fma_f32(fz_fma_f32(fz_fma_f32(p, r, 0.24022238f), r, 0.6931468f), r, 1.0f), t);
}

FZM_INLINE float fz_expm1_f32(float x) {
    float z = fzm_at_least(fzm_at_most(x, 89.0f), -18.0f);
    float t = fz_fma_f32(z, FZM_LOG2E, FZM_ROUND + 126), r = fzm_minus_n_ln2(z, t - (FZM_ROUND + 126));
    /* Half the result is formed, because 2^128 is not a float. The terms that cancel are summed first. */
    float s = fzm_power_of_2(t), half = fz_fma_f32(s * r, r * fzm_exp_tail(r), fz_fma_f32(s, r, s - 0.5f));
    return fzm_pick(__builtin_fabsf(x) < 0x1p-25f, x, half + half);
}

/* Within 3 ulp. */
FZM_INLINE float fz_sigmoid_f32(float x) {
    x = fzm_pick(x < -104.0f, -110.25f, fzm_at_most(x, 20.0f));
    /* e^x / (1 + e^x), with both scaled by 2^32 so that only the division can give a subnormal. */
    float t = fz_fma_f32(x, FZM_LOG2E, FZM_ROUND + 159), r = fzm_minus_n_ln2(x, t - (FZM_ROUND + 159));
    float s = fzm_power_of_2(t), e = fz_fma_f32(fz_fma_f32(fzm_exp_tail(r), r, 1.0f), s * r, s);
    return e / (e + 0x1p32f);
}

FZM_INLINE float fz_tanh_f32(float x) {
    /* tanh a = a + a^3 P4(a^2) on [0, 0.7]. */
    float a = __builtin_fabsf(x), a2 = a * a;
    float p = fz_fma_f32(fz_fma_f32(-0.0051906058f, a2, 0.020154497f), a2, -0.05358488f);
    float low = fz_fma_f32(fz_fma_f32(fz_fma_f32(p, a2, 0.13329546f), a2, -0.33333215f) * a2, a, a);
    /* 1 - 2 / (e^2a + 1) above that. A one-part ln 2 will do: its error grows far slower than its effect fades. */
    float z = fzm_abs_up_to(a + a, 20.0f), t = fz_fma_f32(z, FZM_LOG2E, FZM_ROUND + 127);
    float e = fzm_exp_near_0(fz_fma_f32(t - (FZM_ROUND + 127), -FZM_LN2, z));
    float high = 1.0f - 2.0f / fz_fma_f32(e, fzm_power_of_2(t), 1.0f);
    return fzm_signed_as(fzm_pick(a > 0.7f, high, low), x);
}

/* sinh a or cosh a for a >= 0, by the addition formulas on n ln 2 and r. `sign` is -1 for sinh and 1 for cosh.
 * A quarter of the result is formed, because 2^n itself can be too large for a float. */
FZM_INLINE float fzm_hyperbolic(float a, float sign) {
    a = fzm_at_most(a, 90.0f);
    float t = fz_fma_f32(a, FZM_LOG2E, FZM_ROUND + 124), r = fzm_minus_n_ln2(a, t - (FZM_ROUND + 124)), r2 = r * r;
    /* 2^n / 8 and 2^-n / 8. Negating the exponent gives the second, which stops mattering long before it underflows. */
    float up = fzm_power_of_2(t), down = fzm_float((248u << 23) - fzm_bits(fzm_abs_up_to(up, 0x1p40f)));
    float same = fz_fma_f32(sign, down, up), other = fz_fma_f32(-sign, down, up);
    float sinh_tail = r2 * r * FZM_P1(r2, 0.16666542f, 0.008366722f); /* sinh r - r */
    float cosh_tail = r2 * FZM_P2(r2, 0.5f, 0.04166626f, 0.0013946492f); /* cosh r - 1 */
    return 4.0f * (same + fz_fma_f32(other, r, fz_fma_f32(same, cosh_tail, other * sinh_tail)));
}

FZM_INLINE float fz_sinh_f32(float x) {
    float a = __builtin_fabsf(x);
    return fzm_pick(a < 0x1p-12f, x, fzm_signed_as(fzm_hyperbolic(a, -1.0f), x));
}

FZM_INLINE float fz_cosh_f32(float x) { return fzm_hyperbolic(__builtin_fabsf(x), 1.0f); }
