/* Scalar math that a C compiler can vectorise: no branches, tables or calls, the rare functions aside.
 * float32 results are within 2 ulp (sigmoid: 3), or a quarter of an ulp more on a target with no fma.
 * Polynomials are minimax fits, weighted by the result's ulp; Pn has degree n. Names in fzm_ are private.
 * Needs -ffp-contract=off and no fast-math: the order of roundings is part of each algorithm. */
#include <stdint.h>

#define FZM_INLINE static inline __attribute__((always_inline))

#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
FZM_INLINE float fz_fma_f32(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FZM_INLINE double fz_fma_f64(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
FZM_INLINE float fz_fma_f32(float a, float b, float c) { return a * b + c; }
FZM_INLINE double fz_fma_f64(double a, double b, double c) { return a * b + c; }
#endif

FZM_INLINE uint32_t fzm_bits(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
FZM_INLINE float fzm_float(uint32_t u) { return (union { uint32_t u; float f; }){.u = u}.f; }
FZM_INLINE float fzm_signed_as(float magnitude, float x) {
    return fzm_float(fzm_bits(magnitude) | (fzm_bits(x) & 0x80000000u));
}

/* Given `c ? constant : x`, gcc specialises the code that follows for the constant, then runs the other copy on
 * the unclamped x and blends the two. A mask leaves it no branch to do that with. */
FZM_INLINE uint32_t fzm_pick_bits(int c, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)c); }
FZM_INLINE float fzm_pick(int c, float a, float b) { return fzm_float(fzm_pick_bits(c, fzm_bits(a), fzm_bits(b))); }
/* These two keep a NaN. */
FZM_INLINE float fzm_at_least(float x, float low) { return fzm_pick(x < low, low, x); }
FZM_INLINE float fzm_at_most(float x, float high) { return fzm_pick(x > high, high, x); }
/* So do these. With branches, gcc does not vectorise the maximum of maxima, such as a pooling of a ReLU. */
FZM_INLINE float fz_maximum_f32(float a, float b) { return fzm_pick((a >= b) | (a != a), a, b); }
FZM_INLINE float fz_minimum_f32(float a, float b) { return fzm_pick((a <= b) | (a != a), a, b); }
/* min(|x|, high) in one integer instruction. A NaN gives `high`. */
FZM_INLINE float fzm_abs_up_to(float x, float high) {
    int32_t a = fzm_bits(x) & 0x7fffffff, limit = fzm_bits(high);
    return fzm_float(a < limit ? a : limit);
}

/* ---- Half precision ---- */

FZM_INLINE float fz_from_bf16(uint16_t h) { return fzm_float((uint32_t)h << 16); }

FZM_INLINE uint16_t fz_to_bf16(float x) {
    uint32_t u = fzm_bits(x);
    return fzm_pick_bits(x != x, 0x7fc0, (u + 0x7fff + (u >> 16 & 1)) >> 16);
}

FZM_INLINE float fz_from_f16(uint16_t h) {
    uint32_t top = (uint32_t)h << 16;
    int32_t a = (top & 0x7fffffff) >> 3;
    uint32_t normal = (a + (112 << 23)) | fzm_pick_bits(a >= 31 << 23, 0x7f800000, 0);
    return fzm_signed_as(fzm_pick(a < 1 << 23, (float)a * 0x1p-37f, fzm_float(normal)), fzm_float(top));
}

FZM_INLINE uint16_t fz_to_f16(float x) {
    float a = fzm_abs_up_to(x, 65536.0f);
    uint32_t u = fzm_bits(a), normal = (u - (112 << 23) + 0xfff + (u >> 13 & 1)) >> 13;
    uint32_t subnormal = fzm_bits(a + 0.5f) - fzm_bits(0.5f); /* An ulp of 0.5 is float16's least step. */
    return fzm_pick_bits(a < 0x1p-14f, subnormal, normal) | fzm_pick_bits(x != x, 0x200, 0) | (fzm_bits(x) >> 31 << 15);
}

/* ---- Exponentials: x = n ln 2 + r ----
 * Adding FZM_ROUND + bias rounds to an integer n and leaves n + bias in the low bits, ready to be shifted into an
 * exponent. Arguments too low to matter are moved to where that exponent is 0: a product with zero is fast,
 * while one that underflows costs some x86 cores over a hundred cycles. */
#define FZM_ROUND 0x1.8p23f
#define FZM_LOG2E 1.442695f
#define FZM_LN2 0.6931472f

FZM_INLINE float fzm_power_of_2(float rounded) { return fzm_float(fzm_bits(rounded) << 23); }

/* The first part of ln 2 is short enough for its product with n to be exact, with no fma too. */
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

/* p 2^n for a bias of 254. Two factors reach the subnormals and infinity, which one cannot. */
FZM_INLINE float fzm_scale_twice(float p, float rounded) {
    uint32_t both = fzm_bits(rounded), half = both >> 1;
    return p * fzm_float(half << 23) * fzm_float((both - half) << 23);
}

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

/* ---- Logarithms: x = 2^n (1 + f) ---- */

/* n << 23, for the n that puts 1 + f in [sqrt(1/2), sqrt(2)). */
FZM_INLINE int32_t fzm_log_exponent(float x) { return (fzm_bits(x) - 0x3f3504f3) & 0xff800000; }

/* n ln 2 + log(1 + f), where log(1 + f) = f + f^2 P7(f) on [sqrt(1/2) - 1, sqrt(2) - 1]. */
FZM_INLINE float fzm_log_from_parts(int32_t n, float f) {
    float p = fz_fma_f32(fz_fma_f32(0.08844592f, f, -0.14321263f), f, 0.14880694f);
    p = fz_fma_f32(fz_fma_f32(fz_fma_f32(p, f, -0.16565453f), f, 0.19965403f), f, -0.25002137f);
    p = fz_fma_f32(fz_fma_f32(p, f, 0.33333874f), f, -0.49999985f);
    return fz_fma_f32((float)n, FZM_LN2, fz_fma_f32(p * f, f, f));
}

/* y where x is positive and finite; elsewhere log x. */
FZM_INLINE float fzm_log_edges(float x, float y) {
    y = fzm_pick(x < __builtin_inff(), y, x);
    return fzm_pick(x == 0.0f, -__builtin_inff(), fzm_float(fzm_bits(y) | -(uint32_t)(x < 0.0f)));
}

FZM_INLINE float fz_log_f32(float x) {
    int subnormal = x < 0x1p-126f; /* Its bits, read as an integer, are x 2^149. */
    float z = fzm_pick(subnormal, (float)(int32_t)fzm_bits(x), x);
    int32_t e = fzm_log_exponent(z), n = (e >> 23) - (int32_t)fzm_pick_bits(subnormal, 149, 0);
    return fzm_log_edges(x, fzm_log_from_parts(n, fzm_float(fzm_bits(z) - e) - 1.0f));
}

FZM_INLINE float fz_log1p_f32(float x) {
    /* f = x 2^-n + (2^-n - 1) never sees the rounding of 1 + x. The 4 keeps 2^-128 within range. */
    int32_t e = fzm_log_exponent(1.0f + x);
    float f = fzm_float(fzm_bits(x) - e) + fz_fma_f32(fzm_float(fzm_bits(4.0f) - e), 0.25f, -1.0f);
    return fzm_signed_as(fzm_log_edges(1.0f + x, fzm_log_from_parts(e >> 23, f)), x);
}

/* ---- Sine and cosine ---- */

FZM_INLINE double fzm_fraction(double turns) { return turns - __builtin_rint(turns); }

/* sin(a + pi phase), for any float a >= 0 and a phase of 0 or 1/2. 1/(2 pi) is cut into 28-bit pieces, whose
 * products with a are exact in double, so whole turns can be dropped from each with no loss. The sums
 * are a tree because latency, not the count of instructions, limits this function. */
FZM_INLINE float fzm_sine(double a, double phase) {
    double high = fzm_fraction(a * 0x1.45f306ep-3) + fzm_fraction(a * -0x1.b1bbeaep-34);
    double low = fzm_fraction(a * 0x1.3f84ebp-63) + fzm_fraction(a * -0x1.7056592p-93);
    double turns = high + fz_fma_f64(a, 0x1.c0db62ap-122, low);
    double t = fz_fma_f64(turns, 2.0, phase) + 0x1.8p52, halves = t - 0x1.8p52 - phase;
    double f = fz_fma_f64(a, -0x1.4cd8778df7c03p-151, fz_fma_f64(halves, -0.5, turns)), f2 = f * f;
    /* sin(2 pi f) = f P4(f^2) for |f| <= 1/4. */
    double p = fz_fma_f64(fz_fma_f64(39.708976648659075, f2, -76.57477302211342), f2, 81.60222359211423);
    p = fz_fma_f64(fz_fma_f64(p, f2, -41.341677393928066), f2, 6.2831852736465965);
    union { double f; uint64_t u; } y = {p * f}, parity = {t};
    y.u ^= parity.u << 63; /* Each half turn flips the sign. */
    return (float)y.f;
}

FZM_INLINE float fz_sin_f32(float x) {
    return fzm_float(fzm_bits(fzm_sine(__builtin_fabsf(x), 0.0)) ^ (fzm_bits(x) & 0x80000000u));
}

FZM_INLINE float fz_cos_f32(float x) { return fzm_sine(__builtin_fabsf(x), 0.5); }

/* ---- Rare functions, which branch and call libm ---- */

FZM_INLINE double fz_erfinv_f64(double y) {
    double a = __builtin_fabs(y);
    if (!(a < 1.0)) return a == 1.0 ? y * __builtin_inf() : __builtin_nan("");
    if (a < 0x1p-30) return y * 0.886226925452758; /* sqrt(pi) / 2 */
    /* Winitzki's closed form is within 0.3%, and each step of Halley's method triples the digits. */
    double w = __builtin_log1p(-a * a), b = 4.33 + 0.5 * w;
    double x = __builtin_sqrt(__builtin_fabs(__builtin_sqrt(b * b - w / 0.147) - b));
    for (int step = 0; step < 3; step++) {
        double excess = a < 0.5 ? __builtin_erf(x) - a : (1.0 - a) - __builtin_erfc(x);
        double newton = excess * 0.886226925452758 * __builtin_exp(x * x);
        x -= newton / (1.0 + x * newton);
    }
    return __builtin_copysign(x, y);
}

/* e^(x^2) erfc x. */
FZM_INLINE double fz_erfcx_f64(double x) {
    if (x < -27.0) return __builtin_inf();
    if (x < 25.0) {
        /* The exponential magnifies the rounding of x^2 by x^2, so x is cut where its square is exact. */
        double high = (float)x;
        return __builtin_exp(high * high) * (__builtin_exp((x - high) * (x + high)) * __builtin_erfc(x));
    }
    double z = 0.5 / x / x, sum = 1.0; /* The asymptotic series: 1 - z + 3 z^2 - 15 z^3 ... */
    for (int k = 15; k > 0; k -= 2) sum = 1.0 - k * z * sum;
    return sum * 0.5641895835477563 / x; /* 1 / sqrt(pi) */
}

/* The modified Bessel function of order 0 or 1, by its power series, whose terms all have one sign. */
FZM_INLINE double fzm_bessel_i(double x, int order) {
    double term = order ? 0.5 * x : 1.0, sum = term;
    for (double k = 1.0; __builtin_fabs(term) > 0x1p-55 * __builtin_fabs(sum); k += 1.0) {
        term *= 0.25 * x * x / (k * (k + order));
        sum += term;
    }
    return x == x ? sum : x;
}

FZM_INLINE double fz_cyl_bessel_i0_f64(double x) { return fzm_bessel_i(x, 0); }
FZM_INLINE double fz_cyl_bessel_i1_f64(double x) { return fzm_bessel_i(x, 1); }

FZM_INLINE float fz_erfinv_f32(float y) { return (float)fz_erfinv_f64(y); }
FZM_INLINE float fz_erfcx_f32(float x) { return (float)fz_erfcx_f64(x); }
FZM_INLINE float fz_cyl_bessel_i0_f32(float x) { return (float)fzm_bessel_i(x, 0); }
FZM_INLINE float fz_cyl_bessel_i1_f32(float x) { return (float)fzm_bessel_i(x, 1); }
