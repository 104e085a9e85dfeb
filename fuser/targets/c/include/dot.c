/* The functions of dot.h for one type, which one of FZ_F32, FZ_F64, FZ_BF16, FZ_F16 and FZ_I8 selects. */

#if defined(FZ_F32)
#define NAMED(function) function##_f32
#define WIDEN(x) (x)
typedef float element, sum;
#elif defined(FZ_F64)
#define NAMED(function) function##_f64
#define WIDEN(x) (x)
typedef double element, sum;
#elif defined(FZ_BF16)
#define NAMED(function) function##_bf16
#define WIDEN(x) fz_from_bf16(x)
typedef uint16_t element;
typedef float sum;
#elif defined(FZ_F16)
#define NAMED(function) function##_f16
#define WIDEN(x) fz_from_f16(x)
typedef uint16_t element;
typedef float sum;
#else
#define NAMED(function) function##_i8
#define WIDEN(x) (int32_t)(x)
typedef int8_t element;
typedef int32_t sum;
#endif

void NAMED(fz_pack)(sum *panel, const element *data, const int64_t *starts, int64_t step, int64_t lines, int64_t depth) {
    for (int64_t j = 0; j < (lines + 15 & -16); j++)
        for (int64_t k = 0; k < depth; k++)
            panel[(j & -16) * depth + k * 16 + j % 16] = j < lines ? WIDEN(data[starts[j] + k * step]) : 0;
}

void NAMED(fz_dot)(sum *acc, int64_t pitch, const element *data, const int64_t *starts, int64_t step, int64_t lines,
                   const sum *panel, int64_t panel_lines, int64_t depth, int accumulate) {
    for (int64_t i = 0; i < lines; i++)
        for (int64_t j = 0; j < panel_lines; j += 16) {
            sum sums[16] = {0}, *to = acc + i * pitch + j;
            for (int64_t k = 0; k < depth; k++) {
                const sum factor = WIDEN(data[starts[i] + k * step]);
                for (int lane = 0; lane < 16; lane++) sums[lane] += factor * panel[j * depth + k * 16 + lane];
            }
            for (int lane = 0; lane < 16; lane++) to[lane] = accumulate ? to[lane] + sums[lane] : sums[lane];
        }
}
