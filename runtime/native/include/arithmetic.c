/* Arithmetic on sizes and numbers. It gives what Python gives, or an error. */
#include <string.h>

static _Noreturn void overflow(fz_run *run) {
    fz_raise(run, FUSER_SIZE_ERROR, "a size or a number does not fit in 64 bits");
}

int64_t fz_add(fz_run *run, int64_t a, int64_t b) {
    if (__builtin_add_overflow(a, b, &a)) overflow(run);
    return a;
}

int64_t fz_subtract(fz_run *run, int64_t a, int64_t b) {
    if (__builtin_sub_overflow(a, b, &a)) overflow(run);
    return a;
}

int64_t fz_multiply(fz_run *run, int64_t a, int64_t b) {
    if (__builtin_mul_overflow(a, b, &a)) overflow(run);
    return a;
}

int64_t fz_floordiv(fz_run *run, int64_t a, int64_t b) {
    if (b == 0) fz_raise(run, FUSER_DIVISION_ERROR, "integer division or modulo by zero");
    return b == -1 ? fz_subtract(run, 0, a) : a / b - (a % b && (a < 0) != (b < 0));
}

int64_t fz_mod(fz_run *run, int64_t a, int64_t b) {
    if (b == 0) fz_raise(run, FUSER_DIVISION_ERROR, "integer modulo by zero");
    const int64_t rest = b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t fz_power(fz_run *run, int64_t a, int64_t b) {
    if (b < 0) fz_raise(run, FUSER_RUNTIME_ERROR, "an integer cannot be raised to a negative power");
    int64_t power = 1;
    for (; b; b >>= 1) {
        if (b & 1) power = fz_multiply(run, power, a);
        if (b > 1) a = fz_multiply(run, a, a);
    }
    return power;
}

int64_t fz_abs(fz_run *run, int64_t a) { return a < 0 ? fz_subtract(run, 0, a) : a; }
int64_t fz_least(int64_t a, int64_t b) { return b < a ? b : a; }
int64_t fz_greatest(int64_t a, int64_t b) { return b > a ? b : a; }
double fz_float_least(double a, double b) { return b < a ? b : a; }
double fz_float_greatest(double a, double b) { return b > a ? b : a; }

/* These two are "shift" and "multiplier" of runtime/program/formula.py. */
int64_t fz_shift(int64_t divisor) {
    const uint64_t less = divisor > 0 ? (uint64_t)divisor - 1 : 1 - (uint64_t)divisor;
    return less ? 64 - __builtin_clzll(less) : 0;
}

int64_t fz_multiplier(int64_t divisor, int width) {
    if (divisor <= 0) return 0;
    const unsigned __int128 excess = ((uint64_t)1 << fz_shift(divisor)) - divisor;
    const uint64_t bits = (excess << width) / divisor + 1;
    return (int64_t)(bits << (64 - width)) >> (64 - width);
}

int64_t fz_to_int(fz_run *run, double whole) {
    if (isnan(whole)) fz_raise(run, FUSER_USAGE_ERROR, "cannot convert float NaN to integer");
    if (!(-0x1p63 <= whole && whole < 0x1p63)) overflow(run);
    return (int64_t)whole;
}

double fz_float_divide(fz_run *run, double a, double b) {
    if (b == 0) fz_raise(run, FUSER_DIVISION_ERROR, "division by zero");
    return a / b;
}

double fz_float_mod(fz_run *run, double a, double b) {
    if (b == 0) fz_raise(run, FUSER_DIVISION_ERROR, "float modulo by zero");
    const double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

double fz_float_floordiv(fz_run *run, double a, double b) {
    if (b == 0) fz_raise(run, FUSER_DIVISION_ERROR, "float floor division by zero");
    const double rest = fmod(a, b), nearly_whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return nearly_whole == 0 ? copysign(0, a / b) : floor(nearly_whole) + (nearly_whole - floor(nearly_whole) > 0.5);
}

static double within_range(fz_run *run, double result, int operands_are_finite) {
    if (operands_are_finite && isnan(result)) fz_raise(run, FUSER_USAGE_ERROR, "math domain error");
    if (operands_are_finite && isinf(result)) fz_raise(run, FUSER_USAGE_ERROR, "math range error");
    return result;
}

double fz_float_power(fz_run *run, double a, double b) {
    if (a == 0 && b < 0 && isfinite(b)) fz_raise(run, FUSER_DIVISION_ERROR, "0.0 cannot be raised to a negative power");
    return within_range(run, pow(a, b), isfinite(a) && isfinite(b));
}

double fz_math(fz_run *run, double (*function)(double), double a) {
    const double result = function(a);
    if ((isnan(result) && !isnan(a)) || (isinf(result) && a == 0)) fz_raise(run, FUSER_USAGE_ERROR, "math domain error");
    return within_range(run, result, isfinite(a));
}

#define READ(type, place) ({ type value; memcpy(&value, place, sizeof value); value; })

int64_t fz_int_at(fz_run *run, const void *place, fuser_dtype dtype) {
    const int is_signed = dtype.code == FUSER_INT;
    if (dtype.code == FUSER_BOOL) return READ(uint8_t, place) != 0;
    if (dtype.bits == 8) return is_signed ? READ(int8_t, place) : READ(uint8_t, place);
    if (dtype.bits == 16) return is_signed ? READ(int16_t, place) : READ(uint16_t, place);
    if (dtype.bits == 32) return is_signed ? (int64_t)READ(int32_t, place) : READ(uint32_t, place);
    if (!is_signed && READ(int64_t, place) < 0) overflow(run);
    return READ(int64_t, place);
}

static double from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double finite = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return copysign(exponent < 31 ? finite : fraction ? NAN : INFINITY, bits >> 15 ? -1 : 1);
}

double fz_float_at(fz_run *run, const void *place, fuser_dtype dtype) {
    if (dtype.code == FUSER_BFLOAT) {
        const uint32_t bits = (uint32_t)READ(uint16_t, place) << 16;
        return READ(float, &bits);
    }
    if (dtype.code != FUSER_FLOAT) return (double)fz_int_at(run, place, dtype);
    return dtype.bits == 16 ? from_half(READ(uint16_t, place)) : dtype.bits == 32 ? READ(float, place) : READ(double, place);
}

int64_t fz_int_item(fz_run *run, const char *data, fuser_dtype dtype) {
    char number[8];
    fz_download(run, number, data, fz_itemsize(dtype));
    return fz_int_at(run, number, dtype);
}

double fz_float_item(fz_run *run, const char *data, fuser_dtype dtype) {
    char number[8];
    fz_download(run, number, data, fz_itemsize(dtype));
    return fz_float_at(run, number, dtype);
}
