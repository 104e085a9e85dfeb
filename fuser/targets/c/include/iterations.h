/* Functions with a loop whose length depends on their arguments. They are not vectorised. */

#define FZM_INTEGER_FUNCTIONS(name, type, bits)                                                 \
    /* Euclid's algorithm. A remainder by -1 is not asked for, since a CPU may trap on it. */   \
    FZM_INLINE type fz_gcd_##name(type x, type y) {                                             \
        while (x != 0) {                                                                        \
            const type rest = x == -1 ? 0 : y % x;                                              \
            y = x, x = rest;                                                                    \
        }                                                                                       \
        return y;                                                                               \
    }                                                                                           \
    /* By repeated squaring, for an exponent that is not negative. It wraps. */                 \
    FZM_INLINE type fz_whole_power_##name(bits base, type exponent) {                           \
        bits power = 1;                                                                         \
        for (; exponent > 0; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;    \
        return power;                                                                           \
    }

FZM_INTEGER_FUNCTIONS(i32, int32_t, uint32_t)
FZM_INTEGER_FUNCTIONS(i64, int64_t, uint64_t)

/* See `Recurrence` in fuser/aten/rules/polynomials.py. A NaN would last, so it ends the loop. */
#define FZM_POLYNOMIAL(name, type)                                                                                  \
    FZM_INLINE type fz_polynomial_##name(type n, type first, type a, type a_step, type c, type c_step, type d_step) { \
        type before = 1, last = first;                                                                              \
        for (int64_t k = 1, end = n; k < end && last == last; k++) {                                                \
            const type following = (a_step == 0 ? a : a + a_step * k) * last - (c + c_step * k) * before;           \
            before = last, last = d_step == 0 ? following : following / (1 + d_step * k);                           \
        }                                                                                                           \
        return n == 0 ? 1 : last;                                                                                   \
    }

FZM_POLYNOMIAL(f32, float)
FZM_POLYNOMIAL(f64, double)
