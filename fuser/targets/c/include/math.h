/* What every kernel needs of floating point: bit casts, selects, fused multiply-adds and half precision.
 * The other maths headers build on this one. A kernel includes those that its ops name in `Elementwise.c_headers`.
 *
 * Every float32 function is scalar code with no branch, table or call, so the C compiler vectorises it along with the
 * loop that uses it, for any instruction set. Results are within 2 ulp unless a function says otherwise, or half an
 * ulp more on a processor with no fused multiply-add. NaN, infinities, signed zeros and subnormals are as in libm.
 * float64 goes to libm. Names that start with fzm_ are for these headers alone.
 *
 * Why not a vector library such as SLEEF or glibc's libmvec? A saved program must run where there is only a C library.
 * libmvec is not on macOS or musl, and has most functions only from glibc 2.35. SLEEF would have to be installed
 * wherever kernels are built, or be copied into this project, once for each instruction set. Its functions also take
 * vector types, while a kernel is a scalar loop whose vector width the compiler picks. The price of our way is that
 * rare arguments cannot branch to a slow path: sin and fmod do the work for a huge argument on every element.
 *
 * Coefficients are minimax fits; see tests/fuser/targets/c/fit_coefficients.py. Pn is a polynomial of degree n.
 * Build with -ffp-contract=off and no fast-math: the order of roundings is part of each algorithm. */
#include <stdint.h>

#define FZM_INLINE static inline __attribute__((always_inline))

/* It ends the declaration of each function that is linked to kernels. An exported model's library holds a build of
   that function for each instruction set, so each needs a symbol of its own. */
#ifdef FZ_BUILD
#define FZ_LINKED(function) __asm__(#function FZ_BUILD)
#else
#define FZ_LINKED(function)
#endif

#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
#define FZM_HAS_FMA
FZM_INLINE float fz_fma_f32(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FZM_INLINE double fz_fma_f64(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
FZM_INLINE float fz_fma_f32(float a, float b, float c) { return a * b + c; }
FZM_INLINE double fz_fma_f64(double a, double b, double c) { return a * b + c; }
#endif

/* FZM_Pn(x, c0, ..., cn) is c0 + c1 x + ... + cn x^n by Horner's rule, in the type of the variable x. */
#define FZM_STEP(x, c, rest) _Generic(x, float: fz_fma_f32, double: fz_fma_f64)(rest, x, c)
#define FZM_P1(x, c0, c1) FZM_STEP(x, c0, c1)
#define FZM_P2(x, c0, ...) FZM_STEP(x, c0, FZM_P1(x, __VA_ARGS__))
#define FZM_P3(x, c0, ...) FZM_STEP(x, c0, FZM_P2(x, __VA_ARGS__))
#define FZM_P4(x, c0, ...) FZM_STEP(x, c0, FZM_P3(x, __VA_ARGS__))
#define FZM_P5(x, c0, ...) FZM_STEP(x, c0, FZM_P4(x, __VA_ARGS__))
#define FZM_P6(x, c0, ...) FZM_STEP(x, c0, FZM_P5(x, __VA_ARGS__))
#define FZM_P7(x, c0, ...) FZM_STEP(x, c0, FZM_P6(x, __VA_ARGS__))
#define FZM_P8(x, c0, ...) FZM_STEP(x, c0, FZM_P7(x, __VA_ARGS__))
#define FZM_P9(x, c0, ...) FZM_STEP(x, c0, FZM_P8(x, __VA_ARGS__))

#define FZM_INFINITY __builtin_inff()
#define FZM_NAN __builtin_nanf("")

FZM_INLINE uint32_t fzm_bits(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
FZM_INLINE float fzm_float(uint32_t u) { return (union { uint32_t u; float f; }){.u = u}.f; }
/* `magnitude` with its sign bit set if that of x is. */
FZM_INLINE float fzm_signed_as(float magnitude, float x) {
    return fzm_float(fzm_bits(magnitude) | (fzm_bits(x) & 0x80000000u));
}
/* y, negated if the sign bit of x is set. */
FZM_INLINE float fzm_times_sign(float y, float x) { return fzm_float(fzm_bits(y) ^ (fzm_bits(x) & 0x80000000u)); }

/* `c ? a : b` for a c of 0 or 1, written with a mask. Given `c ? constant : x`, gcc compiles the code that follows
 * twice, once for the constant, and the vector loop then runs both copies. */
FZM_INLINE uint32_t fzm_pick_bits(int c, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)c); }
FZM_INLINE float fzm_pick(int c, float a, float b) { return fzm_float(fzm_pick_bits(c, fzm_bits(a), fzm_bits(b))); }
/* Clamps, which let a NaN through. */
FZM_INLINE float fzm_at_least(float x, float low) { return fzm_pick(x < low, low, x); }
FZM_INLINE float fzm_at_most(float x, float high) { return fzm_pick(x > high, high, x); }
/* NaN if either operand is. Written with `?:`, a maximum of maxima, such as a pooled ReLU, is not vectorised by gcc.
 * It is `b` that is tested for NaN, since that is often a constant, or the same throughout a loop. */
FZM_INLINE float fz_maximum_f32(float a, float b) { return fzm_pick((a < b) | (b != b), b, a); }
FZM_INLINE float fz_minimum_f32(float a, float b) { return fzm_pick((a > b) | (b != b), b, a); }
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
