/* Written by `fuserc library`, which will replace it. Copy it to start a program of your own.
 *
 * It calls each entry point on made-up inputs of the example's sizes, and prints a summary of each result.
 *
 *     example [WEIGHTS]    The default is model.weights, in the program's own folder. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fuser.h"

#define TYPE(code, bits) ((code) * 256 + (bits))

static void check(fuser_status status, const fuser_error *error) {
    if (status == FUSER_OK) return;
    fprintf(stderr, "example: %s%s%s\n", error->message, error->origin[0] ? ", " : "", error->origin);
    exit(1);
}

static void *zeros(int64_t count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory) {
        fputs("example: out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

static int64_t elements_in(const fuser_tensor *tensor) {
    int64_t count = 1;
    for (int dim = 0; dim < tensor->ndim; dim++) count *= tensor->shape[dim];
    return count;
}

/* ---- Inputs ---- */

/* `value` must be a normal number that the type holds exactly. Another type, such as a complex one, stays zero. */
static void store(const fuser_tensor *tensor, int64_t place, double value) {
    void *data = tensor->data;
    union { float number; uint32_t bits; } single = {(float)value};
    switch (TYPE(tensor->dtype.code, tensor->dtype.bits)) {
    case TYPE(FUSER_FLOAT, 64): ((double *)data)[place] = value; break;
    case TYPE(FUSER_FLOAT, 32): ((float *)data)[place] = single.number; break;
    case TYPE(FUSER_FLOAT, 16): ((uint16_t *)data)[place] = (uint16_t)((single.bits >> 13) - (112 << 10)); break;
    case TYPE(FUSER_BFLOAT, 16): ((uint16_t *)data)[place] = (uint16_t)(single.bits >> 16); break;
    case TYPE(FUSER_INT, 64): case TYPE(FUSER_UINT, 64): ((int64_t *)data)[place] = (int64_t)value; break;
    case TYPE(FUSER_INT, 32): case TYPE(FUSER_UINT, 32): ((int32_t *)data)[place] = (int32_t)value; break;
    case TYPE(FUSER_INT, 16): case TYPE(FUSER_UINT, 16): ((int16_t *)data)[place] = (int16_t)value; break;
    case TYPE(FUSER_INT, 8): case TYPE(FUSER_UINT, 8): case TYPE(FUSER_BOOL, 8): ((int8_t *)data)[place] = (int8_t)value;
    }
}

/* Floats run from 1/16 to 1. Integers are 1, which is the likeliest to be valid as an index, a mask or a divisor. */
static fuser_tensor made_up(const fuser_operand *operand) {
    fuser_tensor tensor = {0};
    tensor.device.type = FUSER_CPU;
    tensor.dtype = operand->dtype;
    tensor.ndim = operand->ndim;
    tensor.shape = (int64_t *)operand->example_shape;
    int64_t count = elements_in(&tensor);
    int is_float = tensor.dtype.code == FUSER_FLOAT || tensor.dtype.code == FUSER_BFLOAT;
    tensor.data = zeros(count, (tensor.dtype.bits + 7u) / 8);
    for (int64_t i = 0; i < count; i++)
        store(&tensor, i, operand->kind == FUSER_NUMBER ? operand->example_number : is_float ? (i % 16 + 1) / 16.0 : 1);
    return tensor;
}

/* ---- Results ---- */

static double from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                : exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

/* The element that would be `index`th if the tensor were contiguous. Returns 0 for a type that it cannot read. */
static int load(const fuser_tensor *tensor, int64_t index, double *value) {
    const void *data = (const char *)tensor->data + tensor->byte_offset;
    union { uint32_t bits; float number; } single;
    int64_t place = 0;
    for (int dim = tensor->ndim - 1; dim >= 0; index /= tensor->shape[dim--])
        place += index % tensor->shape[dim] * tensor->strides[dim];
    switch (TYPE(tensor->dtype.code, tensor->dtype.bits)) {
    case TYPE(FUSER_FLOAT, 64): *value = ((const double *)data)[place]; return 1;
    case TYPE(FUSER_FLOAT, 32): *value = ((const float *)data)[place]; return 1;
    case TYPE(FUSER_FLOAT, 16): *value = from_half(((const uint16_t *)data)[place]); return 1;
    case TYPE(FUSER_BFLOAT, 16):
        single.bits = (uint32_t)((const uint16_t *)data)[place] << 16;
        *value = single.number;
        return 1;
    case TYPE(FUSER_INT, 64): *value = (double)((const int64_t *)data)[place]; return 1;
    case TYPE(FUSER_INT, 32): *value = ((const int32_t *)data)[place]; return 1;
    case TYPE(FUSER_INT, 16): *value = ((const int16_t *)data)[place]; return 1;
    case TYPE(FUSER_INT, 8): *value = ((const int8_t *)data)[place]; return 1;
    case TYPE(FUSER_UINT, 8): case TYPE(FUSER_BOOL, 8): *value = ((const uint8_t *)data)[place]; return 1;
    default: return 0;
    }
}

static void print_type(const char *label, const fuser_tensor *tensor) {
    static const char *const families[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
    int code = tensor->dtype.code;
    if (code == FUSER_BOOL) printf("  %s: bool[", label);
    else printf("  %s: %s%d[", label, code <= FUSER_COMPLEX ? families[code] : "float", tensor->dtype.bits);
    for (int dim = 0; dim < tensor->ndim; dim++) printf("%s%" PRId64, dim ? ", " : "", tensor->shape[dim]);
    printf("]");
}

static void summarise(const char *label, const fuser_tensor *tensor) {
    double value, sum = 0, least = INFINITY, most = -INFINITY;
    int64_t count = elements_in(tensor), read = 0;
    for (; read < count && load(tensor, read, &value); read++) {
        sum += value;
        least = fmin(least, value);
        most = fmax(most, value);
    }
    print_type(label, tensor);
    if (read) printf(", least %.6g, mean %.6g, most %.6g", least, sum / (double)count, most);
    printf("\n");
}

/* ---- Calling the library ---- */

static void call_entry(fuser_model *model, int number) {
    const fuser_entry *entry = &fuser_describe()->entries[number];
    fuser_tensor *operands = zeros(entry->operand_count, sizeof *operands);
    for (int i = 0; i < entry->operand_count; i++) operands[i] = made_up(&entry->operands[i]);

    fuser_error error;
    fuser_instance *instance;
    check(fuser_new_instance(model, NULL, &instance, &error), &error);

    fuser_call call = {0};
    call.entry = number;
    call.operands = operands;
    call.operand_count = entry->operand_count;
    call.results = zeros(entry->result_count, sizeof *call.results);
    call.result_count = entry->result_count;
    check(fuser_run(instance, &call, &error), &error);

    printf("%s\n", entry->name);
    for (int i = 0; i < entry->result_count; i++) {
        if (!call.results[i]) continue; /* The model gave None. */
        summarise(entry->result_labels[i], &call.results[i]->tensor);
        call.results[i]->release(call.results[i]);
    }
    fuser_free_instance(instance);
    for (int i = 0; i < entry->operand_count; i++) free(operands[i].data);
    free(operands);
    free(call.results);
}

static const char *weights_beside(const char *program) {
    static char path[4096 + sizeof "model.weights"];
    if (readlink("/proc/self/exe", path, 4095) < 0) strncpy(path, program, 4095);
    char *slash = strrchr(path, '/');
    strcpy(slash ? slash + 1 : path, "model.weights");
    return path;
}

int main(int count, char **words) {
    fuser_options options = {0};
    options.version = FUSER_VERSION;
    options.weights_path = count > 1 ? words[1] : weights_beside(words[0]);

    fuser_error error;
    fuser_model *model;
    check(fuser_open(&options, &model, &error), &error);
    for (int entry = 0; entry < fuser_describe()->entry_count; entry++) call_entry(model, entry);
    fuser_close(model);
    return 0;
}
