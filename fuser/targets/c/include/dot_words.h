/* All that the microkernels know of a type and an instruction set. One of FZ_F32, FZ_F64, FZ_BF16, FZ_F16 and FZ_I8
 * selects the type, and the compiler's macros the instructions.
 *
 * A word is what one lane of the multiply-add instruction takes: GROUP elements that follow each other in a line. It is
 * as wide as a sum. So it is one float32, two bfloat16 where there is an instruction for pairs, and otherwise one
 * bfloat16 widened to a float32.
 *
 * The instructions are inline assembly, because <immintrin.h> takes as long to compile as everything else here. */

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* Given a count, clang unrolls before inlining has made the bounds constant. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* ---- Registers. A block of sums is ROWS lines by up to VECTORS vectors, and takes three quarters of them. ---- */

#define ROWS 6
#if defined(__AVX512F__) && defined(__AVX512BW__)
#define VECTOR_BYTES 64
#define VECTORS 4
#elif defined(__AVX2__) && defined(__FMA__)
#define VECTOR_BYTES 32
#define VECTORS 2
#elif defined(__aarch64__) && defined(__ARM_NEON) && defined(__AARCH64EL__)
#define NEON
#define VECTOR_BYTES 16
#define VECTORS 4
#else
#define VECTOR_BYTES 16
#define VECTORS 2
#endif

/* ---- Types ---- */

#if defined(FZ_F32)
#define NAMED(function) function##_f32
typedef float element, sum;
typedef uint32_t element_bits;
#elif defined(FZ_F64)
#define NAMED(function) function##_f64
typedef double element, sum;
typedef uint64_t element_bits;
#elif defined(FZ_BF16)
#define NAMED(function) function##_bf16
typedef uint16_t element, element_bits;
typedef float sum;
#elif defined(FZ_F16)
#define NAMED(function) function##_f16
typedef uint16_t element, element_bits;
typedef float sum;
#elif defined(FZ_I8)
#define NAMED(function) function##_i8
typedef int8_t element, element_bits;
typedef int32_t sum;
#endif

#ifdef FZ_F64
#define LANES (VECTOR_BYTES / 8)
typedef uint64_t word;
#else
#define LANES (VECTOR_BYTES / 4)
typedef uint32_t word;
#endif

typedef word vector __attribute__((vector_size(VECTOR_BYTES)));
typedef sum vector_of_sums __attribute__((vector_size(VECTOR_BYTES)));

/* ---- The multiply-add ---- */

#if defined(FZ_I8)
#if VECTOR_BYTES == 64 && defined(__AVX512VNNI__)
#define GROUP 4
#define INSTRUCTION "vpdpbusd %2, %1, %0"
#elif VECTOR_BYTES == 32 && defined(__AVXVNNI__)
#define GROUP 4
#define INSTRUCTION "%{vex%} vpdpbusd %2, %1, %0"
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
#define GROUP 4
#define INSTRUCTION "sdot %0.4s, %2.16b, %1.4b[0]"
#elif defined(__x86_64__)
#define GROUP 2 /* widened to 16 bits, for pmaddwd */
#endif
#elif defined(FZ_BF16) && VECTOR_BYTES == 64 && defined(__AVX512BF16__)
#define GROUP 2
#define INSTRUCTION "vdpbf16ps %2, %1, %0"
#elif defined(FZ_BF16) && defined(NEON) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define GROUP 2
#define INSTRUCTION "bfdot %0.4s, %2.8h, %1.2h[0]"
#elif defined(FZ_F64) && VECTOR_BYTES > 16
#define INSTRUCTION "vfmadd231pd %2, %1, %0"
#elif defined(FZ_F64) && defined(NEON)
#define INSTRUCTION "fmla %0.2d, %2.2d, %1.d[0]"
#elif VECTOR_BYTES > 16
#define INSTRUCTION "vfmadd231ps %2, %1, %0"
#elif defined(NEON)
#define INSTRUCTION "fmla %0.4s, %2.4s, %1.s[0]"
#endif

#ifndef GROUP
#define GROUP 1
#endif

/* vpdpbusd takes the bytes of its first operand as unsigned. So 128 is added to them, by flipping their top bits, and
   each sum starts from -128 times the sum of the panel's line. */
#if defined(FZ_I8) && GROUP == 4 && !defined(NEON)
#define BIAS 0x80808080u
#else
#define BIAS 0
#endif

/* Whether GROUP elements that are adjacent in memory are a word as they stand. */
#define WORDS_LIE_IN_MEMORY (GROUP * sizeof(element) == sizeof(word))

/* Adds to each lane of `sums` the product of `factor` and that lane of `words`. */
INLINE vector multiply_add(vector sums, word factor, vector words) {
    const vector factors __attribute__((unused)) = factor + (vector){0};
#if defined(INSTRUCTION) && defined(NEON)
    /* Volatile, or gcc interleaves two words' instructions and runs out of registers. */
    __asm__ volatile(INSTRUCTION : "+w"(sums) : "w"(factor), "w"(words));
#elif defined(INSTRUCTION) && VECTOR_BYTES == 64
    __asm__(INSTRUCTION : "+v"(sums) : "v"(factors), "v"(words));
#elif defined(INSTRUCTION)
    __asm__(INSTRUCTION : "+x"(sums) : "x"(factors), "x"(words));
#elif GROUP == 2 && VECTOR_BYTES > 16
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(words) : "v"(factors), "v"(words));
#elif GROUP == 2
    __asm__("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sums), "+x"(words) : "x"(factors));
#else
    sums = (vector)((vector_of_sums)sums + (vector_of_sums)factors * (vector_of_sums)words);
#endif
    return sums;
}

/* ---- Making words of elements ---- */

#define LOAD(type, from) (((const struct __attribute__((packed, may_alias)) { type value; } *)(from))->value)
#define PART_BITS (8 * (int)sizeof(word) / GROUP) /* an element's share of a word */
#define PART_MASK (~(word)0 >> (8 * sizeof(word) - PART_BITS))

/* An element as the lowest part of a word. */
INLINE word part_at(const element *from) {
    const element_bits bits = LOAD(element_bits, from);
#if defined(FZ_F16)
    return fzm_bits(fz_from_f16(bits));
#elif defined(FZ_BF16) && GROUP == 1
    return (word)bits << 16;
#else
    return (word)bits & PART_MASK;
#endif
}

/* The same for LANES adjacent elements. */
INLINE vector parts_at(const element *from) {
    typedef element_bits narrow __attribute__((vector_size(LANES * sizeof(element))));
    vector parts;
#if defined(FZ_F32) || defined(FZ_F64)
    parts = LOAD(narrow, from);
#elif defined(FZ_F16) && VECTOR_BYTES > 16 /* every processor with AVX2 has F16C */
    __asm__("vcvtph2ps %1, %0" : "=v"(parts) : "v"(LOAD(narrow, from)));
#elif defined(FZ_F16) && defined(NEON)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(parts) : "w"(LOAD(narrow, from)));
#elif defined(FZ_F16)
    word lanes[LANES];
    _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++) lanes[lane] = part_at(from + lane);
    parts = LOAD(vector, lanes);
#elif defined(FZ_I8) && VECTOR_BYTES > 16 /* gcc 12 would widen each byte alone */
    __asm__("vpmovsxbd %1, %0" : "=v"(parts) : "m"(LOAD(narrow, from)));
    parts &= PART_MASK;
#elif defined(FZ_BF16) && VECTOR_BYTES > 16 /* and these in halves */
    __asm__("vpmovzxwd %1, %0" : "=v"(parts) : "m"(LOAD(narrow, from)));
    parts <<= GROUP == 1 ? 16 : 0;
#elif defined(FZ_BF16) && GROUP == 1
    parts = __builtin_convertvector(LOAD(narrow, from), vector) << 16;
#else
    parts = __builtin_convertvector(LOAD(narrow, from), vector) & PART_MASK;
#endif
    return parts;
}

/* The word that begins at `from`, in a line that has `left` elements from there on. Past its end there are zeros. */
INLINE word word_at(const element *from, int64_t step, int64_t left) {
    word whole = part_at(from);
    UNROLLED for (int part = 1; part < GROUP; part++)
        if (part < left) whole |= part_at(from + part * step) << part * PART_BITS;
    return whole;
}

/* The same for LANES lines that begin at adjacent elements. */
INLINE vector words_across_lines(const element *from, int64_t step, int64_t left) {
    vector whole = parts_at(from);
    UNROLLED for (int part = 1; part < GROUP; part++)
        if (part < left) whole |= parts_at(from + part * step) << part * PART_BITS;
    return whole;
}

/* LANES whole words of one line, whose step is 1. */
INLINE vector words_along_line(const element *from) {
#if defined(FZ_I8) && GROUP == 2
    typedef int8_t bytes __attribute__((vector_size(VECTOR_BYTES / 2)));
    typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));
    return (vector)__builtin_convertvector(LOAD(bytes, from), halves);
#else
    return WORDS_LIE_IN_MEMORY ? LOAD(vector, from) : parts_at(from);
#endif
}
