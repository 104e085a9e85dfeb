/* A logarithm and an exponential in float64, good to about 29 bits, for float32 functions that need spare bits. */

#define FZM_WIDE_LN2 0.6931471805599453
#define FZM_WIDE_LOG2E 1.4426950408889634
#define FZM_WIDE_ROUND 0x1.8p52 /* Adding it rounds to an integer, and leaves that integer in the low bits. */

FZM_INLINE uint64_t fzm_wide_bits(double x) { return (union { double f; uint64_t u; }){.f = x}.u; }
FZM_INLINE double fzm_double(uint64_t u) { return (union { uint64_t u; double f; }){.u = u}.f; }
FZM_INLINE double fzm_wide_pick(uint64_t c, double a, double b) {
    return fzm_double(fzm_wide_bits(b) ^ ((fzm_wide_bits(a) ^ fzm_wide_bits(b)) & -c));
}

/* 2^x for |x| < 1000. */
FZM_INLINE double fzm_wide_exp2(double x) {
    double t = x + (FZM_WIDE_ROUND + 1023), r = x - (t - (FZM_WIDE_ROUND + 1023));
    double p = FZM_P6(r, 1.0, 0.6931472028551197, 0.24022647913595546, 0.055503324710515285, 0.009618437361777718,
                      0.0013398874436254095, 0.000153533607579784);
    return p * fzm_double(fzm_wide_bits(t) << 52);
}

/* log2(u / v) for positive, finite u and v. The difference of their bits gives the nearest whole logarithm, n.
 * With w = v 2^n, what is left is 2 atanh(s) / ln 2, where s = (u - w) / (u + w) and |s| < 0.21. */
FZM_INLINE double fzm_wide_log2_ratio(double u, double v) {
    uint64_t biased = (fzm_wide_bits(u) - fzm_wide_bits(v) + fzm_wide_bits(1.5)) >> 52; /* n + 1023 */
    double n = fzm_double(biased | fzm_wide_bits(0x1p52)) - (0x1p52 + 1023), w = v * fzm_double(biased << 52);
    double s = (u - w) / (u + w), s2 = s * s;
    double p = FZM_P4(s2, 2.8853900818729765, 0.9617965866865607, 0.5770973400913391, 0.4109847296788136,
                      0.3514042104557528);
    return fz_fma_f64(s, p, n);
}

FZM_INLINE double fzm_wide_log(double x) { return fzm_wide_log2_ratio(x, 1.0) * FZM_WIDE_LN2; }
