/* fz_dot_coded and fz_decode. A vector's lanes are columns, so nothing is ever added across lanes.
 *
 *     for each group of terms:
 *         for each of its terms, and each row:      sums[row] += element of the row * codes
 *         totals[row] += sums[row] * scales
 *
 * A thread's strips follow each other in memory, so it reads the weights as one stream. */

#define UNROLLED _Pragma("GCC unroll 16")
#define COLUMNS 16
#define PARTS (COLUMNS / FZ_LANES) /* the vectors of one term */
#define STEP 8 /* terms */
#define MOST_SUMS (FZ_REGISTERS / 2)
#define MOST_ROWS (MOST_SUMS / PARTS < 8 ? MOST_SUMS / PARTS : 8)
#define LONGEST_SUM 256 /* terms that are added up before they join the total, for accuracy */
#define CACHE_LINE 64
#define BYTES_AHEAD 4096
#define GROUPS_AHEAD 16

#if defined(FZ_I32)
#define NAMED(function) function##_i32
#define BITS 4
#elif defined(FZ_I8)
#define NAMED(function) function##_i8
#define BITS 8
#elif defined(FZ_F16)
#define NAMED(function) function##_f16
#define BITS 16
#else
#define NAMED(function) function##_bf16
#define BITS 16
#endif
#define STEP_BYTES (STEP * COLUMNS * BITS / 8)

#define ROUNDED (FZ_ROUNDED_TO_F16 | FZ_ROUNDED_TO_BF16)
#define AS_FLOATS(ints) __builtin_convertvector(ints, fz_floats)

/* One part of one of a step's terms. */
FZM_INLINE fz_floats codes_at(const char *step, int term, int part) {
    const int at = term * COLUMNS + part * FZ_LANES;
#if BITS == 4
    const fz_ints words = FZ_LOAD(fz_ints, step + part * sizeof(fz_ints));
    static const float values[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    (void)at;
    return FZ_LANES == 16 ? fz_look_up(values, words >> 4 * term) : AS_FLOATS(words << (28 - 4 * term) >> 28);
#elif BITS == 8
    return AS_FLOATS(fz_load_i8((const int8_t *)step + at));
#elif defined(FZ_F16)
    return fz_from_f16s(FZ_LOAD(fz_halves, (const uint16_t *)step + at));
#else
    return fz_from_bf16s(fz_load_u16((const uint16_t *)step + at));
#endif
}

FZM_INLINE void prefetch_scales(const void *scales, int form, int64_t at) {
    if (BITS < 16) __builtin_prefetch((const char *)scales + at * ((form & FZ_ANY_SCALES) == FZ_F32_SCALES ? 4 : 2));
}

FZM_INLINE fz_floats scales_at(const void *scales, int form, int64_t at) {
    const uint16_t *halves = (const uint16_t *)scales + at;
    prefetch_scales(scales, form, at + GROUPS_AHEAD * COLUMNS);
    switch (BITS == 16 ? FZ_NO_SCALES : form & FZ_ANY_SCALES) {
    case FZ_F16_SCALES: return fz_from_f16s(FZ_LOAD(fz_halves, halves));
    case FZ_BF16_SCALES: return fz_from_bf16s(fz_load_u16(halves));
    case FZ_F32_SCALES: return FZ_LOAD(fz_floats, (const float *)scales + at);
    default: return FZ_SPREAD(fz_floats, 1);
    }
}

FZM_INLINE fz_floats zeros_at(const void *zeros, int has_zeros, int64_t at) {
    return has_zeros ? AS_FLOATS(fz_load_u8((const uint8_t *)zeros + at) - 128) : (fz_floats){0};
}

/* Adding 2^16 times a number leaves room for just 8 of its bits. That is half the instructions of `fz_to_bf16s`. */
FZM_INLINE fz_floats rounded_product(fz_floats code, fz_floats scale, int how) {
    if (how & FZ_ROUNDED_TO_F16) return fz_from_f16s(fz_to_f16s(code * scale));
    const fz_floats large = code * (scale * 0x1p16f);
    return fz_fma_floats(code, scale, large) - large;
}

/* Scaling a group's sum, and not its terms, may overflow sooner, or give an infinity where eager gives NaN. So a result
   that is not finite is summed again, from the weight's very elements. */
static __attribute__((noinline)) void mend(float *acc, int64_t pitch, const float *left, int64_t left_pitch, int rows,
                                           FZ_CODED_PARAMETERS) {
    for (int r = 0; r < rows; r++, acc += pitch, left += left_pitch) {
        float sums[COLUMNS] = {0}, weights[STEP][COLUMNS];
        for (int64_t k = 0; k < length; k += STEP) {
            NAMED(fz_decode)(weights[0], COLUMNS, codes, scales, zeros, form, group, first + k, STEP);
            for (int term = 0; term < STEP; term++)
                for (int j = 0; j < COLUMNS; j++) sums[j] += left[k + term] * weights[term][j];
        }
        for (int j = 0; j < COLUMNS; j++) acc[j] = acc[j] * 0 == 0 ? acc[j] : sums[j];
    }
}

/* `how` is `form` without its scales. It and `rows` are constants in the usual cases. With few rows, terms take turns
   among several sums, to hide their latency. */
FZM_INLINE void multiply(int rows, int how, float *acc, int64_t pitch, const float *left, int64_t left_pitch,
                         FZ_CODED_PARAMETERS) {
    const int turns = rows * PARTS <= 2 ? 4 : rows * PARTS <= 4 ? 2 : 1;
    const int has_zeros = how & FZ_WITH_ZEROS, is_rounded = how & ROUNDED;
    const char *step = (const char *)codes + first / STEP * STEP_BYTES;
    int64_t at = first / group * COLUMNS;
    fz_floats totals[MOST_ROWS][PARTS] = {0};
    for (int64_t k = 0, end_of_group = group; k < length;) {
        fz_floats sums[4][MOST_ROWS][PARTS] = {0}, scale[PARTS], zero[PARTS];
        UNROLLED for (int p = 0; p < PARTS; p++)
            scale[p] = scales_at(scales, form, at + p * FZ_LANES), zero[p] = zeros_at(zeros, has_zeros, at + p * FZ_LANES);
        for (const int64_t end = k + LONGEST_SUM < end_of_group ? k + LONGEST_SUM : end_of_group; k < end;
             k += STEP, step += STEP_BYTES) {
            UNROLLED for (int i = 0; i < STEP_BYTES; i += CACHE_LINE) __builtin_prefetch(step + i + BYTES_AHEAD, 0, 2);
            UNROLLED for (int term = 0; term < STEP; term++) UNROLLED for (int p = 0; p < PARTS; p++) {
                fz_floats code = has_zeros ? codes_at(step, term, p) - zero[p] : codes_at(step, term, p);
                if (is_rounded) code = rounded_product(code, scale[p], how);
                UNROLLED for (int r = 0; r < rows; r++) {
                    fz_floats *sum = &sums[term % turns][r][p];
                    *sum = fz_fma_floats(code, FZ_SPREAD(fz_floats, left[r * left_pitch + k + term]), *sum);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int p = 0; p < PARTS; p++) {
            UNROLLED for (int turn = 1; turn < turns; turn++) sums[0][r][p] += sums[turn][r][p];
            totals[r][p] = is_rounded ? totals[r][p] + sums[0][r][p] : fz_fma_floats(sums[0][r][p], scale[p], totals[r][p]);
        }
        if (k == end_of_group) end_of_group += group, at += COLUMNS;
    }
    fz_floats faults = {0};
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int p = 0; p < PARTS; p++) {
        FZ_STORE(fz_floats, acc + r * pitch + p * FZ_LANES, totals[r][p]);
        faults += totals[r][p] * 0;
    }
    if (BITS < 16 && fz_sum_floats(faults) != 0)
        mend(acc, pitch, left, left_pitch, rows, codes, scales, zeros, form, group, first, length);
}

void NAMED(fz_dot_coded)(float *acc, int64_t pitch, const float *left, int64_t left_pitch, int64_t rows,
                         FZ_CODED_PARAMETERS) {
#define TAKE(count, how) \
    for (; count <= MOST_ROWS && rows >= count; rows -= count, acc += count * pitch, left += count * left_pitch) \
        multiply(count, how, acc, pitch, left, left_pitch, codes, scales, zeros, form, group, first, length);
    switch (BITS == 16 ? 0 : form & ~FZ_ANY_SCALES) {
    case 0: TAKE(8, 0) TAKE(4, 0) TAKE(3, 0) TAKE(2, 0) TAKE(1, 0) break;
    case FZ_WITH_ZEROS: TAKE(4, FZ_WITH_ZEROS) TAKE(2, FZ_WITH_ZEROS) TAKE(1, FZ_WITH_ZEROS) break;
    case FZ_ROUNDED_TO_BF16: TAKE(4, FZ_ROUNDED_TO_BF16) TAKE(2, FZ_ROUNDED_TO_BF16) TAKE(1, FZ_ROUNDED_TO_BF16) break;
    default: TAKE(4, form) TAKE(1, form)
    }
}

void NAMED(fz_start_coded)(FZ_CODED_PARAMETERS) {
    const char *step = (const char *)codes + first / STEP * STEP_BYTES;
    (void)zeros, (void)length;
    for (int i = 0; i < GROUPS_AHEAD; i += 2) prefetch_scales(scales, form, (first / group + i) * COLUMNS);
    for (int i = 0; i < BYTES_AHEAD; i += CACHE_LINE) __builtin_prefetch(step + i, 0, 2);
}

void NAMED(fz_decode)(float *to, int64_t pitch, FZ_CODED_PARAMETERS) {
    const char *step = (const char *)codes + first / STEP * STEP_BYTES;
    const int has_zeros = BITS < 16 && form & FZ_WITH_ZEROS;
    for (int64_t k = 0, at = first / group * COLUMNS, end = group - first % group; k < length; at += COLUMNS, end += group) {
        fz_floats scale[PARTS], zero[PARTS];
        UNROLLED for (int p = 0; p < PARTS; p++)
            scale[p] = scales_at(scales, form, at + p * FZ_LANES), zero[p] = zeros_at(zeros, has_zeros, at + p * FZ_LANES);
        for (; k < end && k < length; k += STEP, step += STEP_BYTES)
            UNROLLED for (int term = 0; term < STEP; term++, to += pitch) UNROLLED for (int p = 0; p < PARTS; p++) {
                fz_floats element = (codes_at(step, term, p) - zero[p]) * scale[p];
                if (BITS < 16 && form & ROUNDED)
                    element = form & FZ_ROUNDED_TO_F16 ? fz_from_f16s(fz_to_f16s(element)) : fz_from_bf16s(fz_to_bf16s(element));
                FZ_STORE(fz_floats, to + p * FZ_LANES, element);
            }
    }
}
