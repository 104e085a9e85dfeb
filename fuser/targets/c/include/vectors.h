/* Explicit vectors, each as wide as one of the processor's registers of floats. fuser/targets/c/vectors.py prints them.
 *
 * Every type has FZ_LANES lanes. Integers of up to 32 bits, and the bits of a bfloat16 or a float8, each lie in a lane
 * of fz_ints, and a truth value there is -1 or 0. Nothing here needs aligned memory.
 *
 * The instructions are inline assembly, because <immintrin.h> takes longer to compile than a kernel, and because gcc
 * widens a vector of bytes one lane at a time. */

#if defined(__AVX512F__)
#define FZ_LANES 16
#define FZ_REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__)
#define FZ_LANES 8
#define FZ_REGISTERS 16
#elif defined(__aarch64__) && defined(__ARM_NEON) && defined(__AARCH64EL__)
#define FZV_NEON
#define FZ_LANES 4
#define FZ_REGISTERS 32
#else
#define FZ_LANES 4
#define FZ_REGISTERS 16
#endif

#define FZ_HALF_LANES (FZ_LANES / 2)

#define FZV_OF(element) element __attribute__((vector_size(FZ_LANES * sizeof(element))))
typedef FZV_OF(float) fz_floats;
typedef FZV_OF(double) fz_doubles;
typedef FZV_OF(int32_t) fz_ints;
typedef FZV_OF(uint32_t) fz_words;
typedef FZV_OF(int64_t) fz_longs;
typedef FZV_OF(uint16_t) fz_halves; /* the bits of float16 */

#define FZ_SPREAD(type, x) ((__typeof__(((type){0})[0]))(x) - (type){0})
/* A vector from a scalar expression, in which `lane` is each lane's number. */
#define FZ_EACH_LANE(type, ...) ({ \
    type each; \
    for (int64_t lane = 0; lane < FZ_LANES; lane++) each[lane] = __VA_ARGS__; \
    each; \
})
#define FZ_LOAD(type, place) ({ type loaded; __builtin_memcpy(&loaded, place, sizeof loaded); loaded; })
#define FZ_STORE(type, place, ...) ({ type stored = __VA_ARGS__; __builtin_memcpy(place, &stored, sizeof stored); })

#if FZ_LANES == 16
#define FZ_LANE_NUMBERS ((fz_ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif FZ_LANES == 8
#define FZ_LANE_NUMBERS ((fz_ints){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define FZ_LANE_NUMBERS ((fz_ints){0, 1, 2, 3})
#endif

/* ---- Loads ---- */

/* Half a vector, in both halves. */
FZM_INLINE fz_floats fz_load_twice(const float *place) {
    typedef struct { float lanes[FZ_HALF_LANES]; } half;
    fz_floats twice;
#if FZ_LANES == 16
    __asm__("vbroadcastf64x4 %1, %0" : "=v"(twice) : "m"(*(const half *)place));
#elif FZ_LANES == 8
    __asm__("vbroadcastf128 %1, %0" : "=x"(twice) : "m"(*(const half *)place));
#else
    typedef uint64_t two __attribute__((vector_size(16)));
    twice = (fz_floats)FZ_SPREAD(two, FZ_LOAD(uint64_t, place));
#endif
    return twice;
}

#if FZ_LANES > 4
#define FZV_WIDENING_LOAD(name, element, x86, first_neon, second_neon) \
    FZM_INLINE fz_ints fz_load_##name(const element *place) { \
        fz_ints wide; \
        __asm__(x86 " %1, %0" : "=v"(wide) : "m"(*(const struct { element lanes[FZ_LANES]; } *)place)); \
        return wide; \
    }
#elif defined(FZV_NEON)
#define FZV_WIDENING_LOAD(name, element, x86, first_neon, second_neon) \
    FZM_INLINE fz_ints fz_load_##name(const element *place) { \
        fz_ints wide; \
        __asm__(first_neon "\n" second_neon : "=w"(wide) : "w"(FZ_LOAD(FZV_CARRIER(element), place))); \
        return wide; \
    }
#define FZV_CARRIER(element) __typeof__(__builtin_choose_expr(sizeof(element) == 1, 0.0f, 0.0))
#else
#define FZV_WIDENING_LOAD(name, element, x86, first_neon, second_neon) \
    FZM_INLINE fz_ints fz_load_##name(const element *place) { return (fz_ints){place[0], place[1], place[2], place[3]}; }
#endif
FZV_WIDENING_LOAD(u8, uint8_t, "vpmovzxbd", "uxtl %0.8h, %1.8b", "uxtl %0.4s, %0.4h")
FZV_WIDENING_LOAD(i8, int8_t, "vpmovsxbd", "sxtl %0.8h, %1.8b", "sxtl %0.4s, %0.4h")
FZV_WIDENING_LOAD(u16, uint16_t, "vpmovzxwd", "uxtl %0.4s, %1.4h", "")
FZV_WIDENING_LOAD(i16, int16_t, "vpmovsxwd", "sxtl %0.4s, %1.4h", "")

/* ---- Arithmetic ---- */

FZM_INLINE fz_ints fz_select_ints(fz_ints truth, fz_ints a, fz_ints b) { return (truth & a) | (~truth & b); }

FZM_INLINE fz_floats fz_select_floats(fz_ints truth, fz_floats a, fz_floats b) {
    return (fz_floats)fz_select_ints(truth, (fz_ints)a, (fz_ints)b);
}

FZM_INLINE fz_halves fz_select_halves(fz_ints truth, fz_halves a, fz_halves b) {
    const fz_halves mask = __builtin_convertvector(truth, fz_halves);
    return (mask & a) | (~mask & b);
}

FZM_INLINE fz_floats fz_fma_floats(fz_floats a, fz_floats b, fz_floats c) {
#if defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif FZ_LANES == 16 /* Given assembly, gcc copies and spills the accumulators. */
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif FZ_LANES == 8
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(FZV_NEON)
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#elif defined(FZM_HAS_FMA)
    return FZ_EACH_LANE(fz_floats, fz_fma_f32(a[lane], b[lane], c[lane]));
#else
    return a * b + c;
#endif
}

/* As a tree: each round adds the upper half of the lanes to the lower. */
FZM_INLINE float fz_sum_floats(fz_floats x) {
    typedef float four __attribute__((vector_size(16)));
    typedef float eight __attribute__((vector_size(32)));
#if FZ_LANES == 16
    const union { fz_floats whole; eight half[2]; } x16 = {x};
    const union { eight whole; four half[2]; } x8 = {x16.half[0] + x16.half[1]};
#elif FZ_LANES == 8
    const union { eight whole; four half[2]; } x8 = {x};
#endif
#if FZ_LANES > 4
    const four x4 = x8.half[0] + x8.half[1];
#else
    const four x4 = x;
#endif
    const four x2 = x4 + (four){x4[2], x4[3], x4[2], x4[3]};
    return x2[0] + x2[1];
}

FZM_INLINE int fz_all(fz_ints truth) { return fz_sum_floats(__builtin_convertvector(truth, fz_floats)) == -FZ_LANES; }

/* table[code % 16] for each lane. */
FZM_INLINE fz_floats fz_look_up(const float *table, fz_ints code) {
#if FZ_LANES == 16
    fz_floats found;
    __asm__("vpermps %2, %1, %0" : "=v"(found) : "v"(code), "v"(FZ_LOAD(fz_floats, table)));
    return found;
#elif FZ_LANES == 8
    fz_floats low, high, found;
    __asm__("vpermps %2, %1, %0" : "=x"(low) : "x"(code), "x"(FZ_LOAD(fz_floats, table)));
    __asm__("vpermps %2, %1, %0" : "=x"(high) : "x"(code), "x"(FZ_LOAD(fz_floats, table + 8)));
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(found) : "x"(low), "x"(high), "x"(code << 28));
    return found;
#elif defined(FZV_NEON)
    /* tbl gives 0 for a byte past its table, and tbx leaves such a byte alone. */
    const fz_ints bytes = (code & 15) * 0x04040404 + 0x03020100;
    fz_floats found;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(found) : "w"(FZ_LOAD(fz_floats, table)), "w"(bytes));
    _Pragma("GCC unroll 3") for (int part = 1; part < 4; part++)
        __asm__("tbx %0.16b, {%1.16b}, %2.16b"
                : "+w"(found) : "w"(FZ_LOAD(fz_floats, table + 4 * part)), "w"(bytes ^ 0x10101010 * part));
    return found;
#else
    return (fz_floats){table[code[0] & 15], table[code[1] & 15], table[code[2] & 15], table[code[3] & 15]};
#endif
}

/* ---- Half precision, as in math.h. Every processor that has AVX2 converts float16. ---- */

FZM_INLINE fz_floats fz_from_bf16s(fz_ints h) { return (fz_floats)(h << 16); }

FZM_INLINE fz_ints fz_to_bf16s(fz_floats x) {
    const fz_words u = (fz_words)x;
    const fz_ints rounded = (fz_ints)(u + 0x7fff + (u >> 16 & 1));
    return (fz_ints)((fz_words)fz_select_ints(x != x, FZ_SPREAD(fz_ints, 0x7fc00000), rounded) >> 16);
}

FZM_INLINE fz_floats fz_from_f16s(fz_halves h) {
    fz_floats x;
#if FZ_LANES > 4
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(h));
#elif defined(FZV_NEON)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(h));
#else
    const fz_ints top = __builtin_convertvector(h, fz_ints) << 16, a = (top & 0x7fffffff) >> 3;
    const fz_ints normal = (a + (112 << 23)) | ((a >= 31 << 23) & 0x7f800000);
    const fz_floats subnormal = __builtin_convertvector(a, fz_floats) * 0x1p-37f;
    x = (fz_floats)(fz_select_ints(a < 1 << 23, (fz_ints)subnormal, normal) | (top & INT32_MIN));
#endif
    return x;
}

FZM_INLINE fz_halves fz_to_f16s(fz_floats x) {
    fz_halves h;
#if FZ_LANES > 4
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(x));
#elif defined(FZV_NEON)
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(x));
#else
    h = FZ_EACH_LANE(fz_halves, fz_to_f16(x[lane]));
#endif
    return h;
}
