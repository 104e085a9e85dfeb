/* The rarer special functions. Those for float32 work in float64, and are within 1 ulp. Needs wide.h. */

/* ---- Relatives of the error function ---- */

/* e^(a^2) erfc a, for a finite a >= 0. */
FZM_INLINE double fzm_erfcx(double a) {
    double p = FZM_P5(a, 0.999999998941887, 1.5527429316960353, 1.1562168368238885, 0.49890927223206893,
                      0.12491515139845126, 0.01504573407135226);
    return p / FZM_P6(a, 1.0, 2.68112197484566, 3.181541331542455, 2.1600082068148883, 0.8976287745197705,
                      0.2214063263955315, 0.026667869324160886);
}

FZM_INLINE float fz_erfc_f32(float x) {
    double a = fzm_at_most(__builtin_fabsf(x), 11.0f);
    float tail = (float)(fzm_erfcx(a) * fzm_wide_exp2(a * a * -FZM_WIDE_LOG2E));
    return fzm_pick(x < 0.0f, 2.0f - tail, tail);
}

FZM_INLINE float fz_erfcx_f32(float x) {
    double right = fzm_erfcx(fzm_abs_up_to(x, 0x1.fffffep127f)), near = fzm_abs_up_to(x, 11.0f);
    float left = (float)fz_fma_f64(2.0, fzm_wide_exp2(near * near * FZM_WIDE_LOG2E), -right);
    return fzm_pick(x < 0.0f, left, fzm_pick(x < FZM_INFINITY, (float)right, fzm_pick(x == x, 0.0f, x)));
}

/* x times a ratio of polynomials in w = -log(1 - x^2), which is under 16 for every float. */
FZM_INLINE float fz_erfinv_f32(float x) {
    double w = -fzm_wide_log(fz_fma_f64(-x, x, 1.0));
    double p = FZM_P5(w, 0.8862269371332322, 0.30654295453564623, 0.059589589427525735, 0.007765631755564404,
                      0.0006438943075562884, 2.4311318432805282e-05);
    double q = FZM_P5(w, 1.0, 0.08409766652433133, 0.03218925339899598, 0.001877082186141539, 0.000179528029163786,
                      1.2907500080796987e-06);
    float a = __builtin_fabsf(x);
    return fzm_pick(a < 1.0f, (float)(x * p / q), fzm_pick(a == 1.0f, fzm_signed_as(FZM_INFINITY, x), FZM_NAN));
}

/* ---- The gamma function ---- */

/* For z > 0. On [1, 8] it is (z - 1)(z - 2) times a ratio of polynomials, which keeps both zeros exact. Below 1 it is
 * lgamma(z + 1) - log z, and above 8 it is Stirling's series. The cases share one logarithm and one division. */
FZM_INLINE double fzm_lgamma(double z) {
    uint64_t is_low = z < 1.0, is_high = z > 8.0;
    double w = z + fzm_wide_pick(is_low, 1.0, 0.0), z2 = z * z;
    double p = FZM_P5(w, 1.9587822286079273, 11.954719169771312, 12.67790890766503, 3.081142029598804,
                      0.15037368548181163, 0.0003543819096488087);
    double q = FZM_P5(w, 1.0, 12.720939224387893, 24.523478075445343, 11.849979443365577, 1.5326654873041432,
                      0.04042053326137758);
    p = fzm_wide_pick(is_high, FZM_P2(z2, 1.0 / 1260, -1.0 / 360, 1.0 / 12), (w - 1.0) * (w - 2.0) * p);
    double rest = p / fzm_wide_pick(is_high, z2 * z2 * z, q) + fzm_wide_pick(is_high, 0.9189385332046728 - z, 0.0);
    return fz_fma_f64(fzm_wide_pick(is_high, z - 0.5, z - w), fzm_wide_log(z), rest);
}

/* A negative argument is reflected: lgamma(-a) = -log(a |sin(pi a)| / pi) - lgamma(a). Where those two cancel, the
 * error can exceed an ulp of the result, but stays under 1e-8. */
FZM_INLINE float fz_lgamma_f32(float x) {
    float a = __builtin_fabsf(x), fraction = __builtin_fabsf(a - __builtin_rintf(a));
    double f2 = (double)fraction * fraction, positive = fzm_lgamma(a);
    double sine = fraction * FZM_P5(f2, 0.9999999999788495, -1.644934061139589, 0.8117421707752523, -0.1907476226788642,
                                    0.026116205327586097, -0.0022352240575337625);
    float y = fzm_pick(x < 0.0f, (float)(-fzm_wide_log(a * sine) - positive), (float)positive);
    return fzm_pick((a == FZM_INFINITY) | ((x <= 0.0f) & (fraction == 0.0f)), FZM_INFINITY, y);
}

/* ---- Modified Bessel functions: e^|x| times a ratio of polynomials. Both overflow before 93. ---- */

FZM_INLINE float fz_cyl_bessel_i0_f32(float x) {
    double a = fzm_at_most(__builtin_fabsf(x), 93.0f);
    double p = FZM_P9(a, 0.9999999892487004, 0.19157307759141962, 0.24036661646003743, 0.04257389943473107,
                      0.012827550238199661, 0.001710615729293377, 0.00021832610648377633, 8.028434053794485e-06,
                      5.70185189865424e-08, 3.7984570423273194e-11);
    double q = FZM_P9(a, 1.0, 1.1915722239511544, 0.6819500055731159, 0.2474537980210783, 0.06317265790681073,
                      0.011586712248565258, 0.0016610171268959823, 0.00012685876511001079, 2.1221023105128497e-06,
                      5.561328037447075e-09);
    return (float)(p / q * fzm_wide_exp2(a * FZM_WIDE_LOG2E));
}

FZM_INLINE float fz_cyl_bessel_i1_f32(float x) {
    double a = fzm_at_most(__builtin_fabsf(x), 93.0f);
    double p = FZM_P9(a, 0.4999999984468173, 0.14876615092969103, 0.0650540973728196, 0.015194376189883447,
                      0.002494491493695427, 0.0003745965264670219, 2.506707406773978e-05, 3.6489796025244203e-07,
                      6.319764888140878e-10, -3.298029917319333e-13);
    double q = FZM_P9(a, 1.0, 1.297532176509178, 0.8026407560705019, 0.31374180255453105, 0.0861314815049804,
                      0.017405098371161203, 0.002558083480365748, 0.0002913069202040072, 9.375192592682835e-06,
                      5.4423230807469287e-08);
    return fzm_signed_as((float)(a * p / q * fzm_wide_exp2(a * FZM_WIDE_LOG2E)), x);
}

/* ---- The float64 functions that libm lacks. These branch and call libm, so they are not vectorised. ---- */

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
