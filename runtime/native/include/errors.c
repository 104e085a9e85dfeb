/* Reporting a failure, in the words that the executor in Python has for it. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void describe(fuser_error *error, const char *format, va_list values) {
    if (!error) return;
    vsnprintf(error->message, sizeof error->message, format, values);
    error->origin[0] = 0;
}

fuser_status fz_report(fuser_error *error, fuser_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    describe(error, format, values);
    va_end(values);
    return status;
}

void fz_raise(fz_run *run, fuser_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    describe(run->error, format, values);
    va_end(values);
    run->status = status;
    _longjmp(run->escape, 1);
}

fuser_status fz_report_failure(fuser_error *error, const fz_failure *failure, const char *origin) {
    fz_report(error, failure->status, "%s", failure->message);
    if (error) snprintf(error->origin, sizeof error->origin, "%s", origin);
    return failure->status;
}

void fz_raise_for_kernel(fz_run *run, int status, const fz_failure *failures, const char *origin) {
    static const fz_failure no_memory = {FUSER_MEMORY_ERROR, "a kernel could not allocate its scratch memory"};
    run->status = fz_report_failure(run->error, status < 0 ? &no_memory : &failures[__builtin_ctz(status)], origin);
    _longjmp(run->escape, 1);
}

void fz_raise_for_memory(fz_run *run, int64_t bytes) {
    fz_raise(run, FUSER_MEMORY_ERROR, "there is no memory for %lld more bytes", (long long)bytes);
}

fz_text fz_show_float(double number) {
    fz_text shown;
    int digits = 0; /* after the first: the fewest that give the same number back */
    do snprintf(shown.text, sizeof shown.text, "%.*e", digits, isnan(number) ? fabs(number) : number);
    while (isfinite(number) && strtod(shown.text, NULL) != number && ++digits < 17);
    const int exponent = isfinite(number) ? atoi(strchr(shown.text, 'e') + 1) : 16;
    if (-4 <= exponent && exponent < 16)
        snprintf(shown.text, sizeof shown.text, "%.*f", digits > exponent ? digits - exponent : 1, number);
    return shown;
}

fz_text fz_show_shape(int ndim, const int64_t *shape) {
    fz_text shown = {"["};
    int dim = 0, used = 1;
    for (; dim < ndim && used < (int)sizeof shown.text - 32; dim++)
        used += sprintf(shown.text + used, "%s%lld", dim ? ", " : "", (long long)shape[dim]);
    strcpy(shown.text + used, dim < ndim ? ", ...]" : "]");
    return shown;
}

fz_text fz_show_dtype(fuser_dtype dtype) {
    static const char *const with_bits[] = {"int", "uint", "float", NULL, "bfloat", "complex"};
    static const char *const of_a_byte[] = {
        [FUSER_BOOL] = "bool", [10] = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    };
    fz_text shown;
    if (dtype.lanes == 1 && dtype.code < sizeof with_bits / sizeof *with_bits && with_bits[dtype.code])
        sprintf(shown.text, "torch.%s%d", with_bits[dtype.code], dtype.bits);
    else if (dtype.lanes == 1 && dtype.bits == 8 && dtype.code < sizeof of_a_byte / sizeof *of_a_byte && of_a_byte[dtype.code])
        sprintf(shown.text, "torch.%s", of_a_byte[dtype.code]);
    else
        sprintf(shown.text, "{code %d, %d bits, %d lanes}", dtype.code, dtype.bits, dtype.lanes);
    return shown;
}
