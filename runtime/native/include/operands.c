/* Checking a call's operands, and giving a tensor the strides that the kernels rely on. */
#include <stdio.h>

typedef struct { uintptr_t start, end; } byte_range;

int64_t fz_stride(const fuser_tensor *tensor, int dim) {
    if (tensor->strides) return tensor->strides[dim];
    int64_t stride = 1;
    while (++dim < tensor->ndim) stride *= fz_greatest(tensor->shape[dim], 1);
    return stride;
}

static int is_empty(const fuser_tensor *tensor) {
    for (int dim = 0; dim < tensor->ndim; dim++)
        if (tensor->shape[dim] == 0) return 1;
    return 0;
}

/* The addresses from its lowest element to the end of its highest. Raises unless there could be such memory. */
static byte_range range_of(fz_run *run, const fuser_tensor *tensor, const char *quoted) {
    const int64_t itemsize = fz_itemsize(tensor->dtype);
    int64_t bytes = itemsize, below = 0, above = itemsize, reach;
    int overflows = 0;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        if (tensor->shape[dim] < 0)
            fz_raise(run, FUSER_SIZE_ERROR, "argument %s has shape %s; expected no negative size", quoted,
                     fz_show_shape(tensor->ndim, tensor->shape).text);
        overflows |= __builtin_mul_overflow(bytes, fz_greatest(tensor->shape[dim], 1), &bytes);
    }
    if (overflows)
        fz_raise(run, FUSER_SIZE_ERROR, "argument %s has shape %s, whose bytes cannot be counted in 64 bits", quoted,
                 fz_show_shape(tensor->ndim, tensor->shape).text);
    if (is_empty(tensor)) return (byte_range){0, 0};
    if (!tensor->data) fz_raise(run, FUSER_USAGE_ERROR, "argument %s has elements, but its data is NULL", quoted);
    for (int dim = 0; dim < tensor->ndim; dim++) {
        overflows |= __builtin_mul_overflow((tensor->shape[dim] - 1) * itemsize, fz_stride(tensor, dim), &reach);
        overflows |= reach < 0 ? __builtin_sub_overflow(below, reach, &below) : __builtin_add_overflow(above, reach, &above);
    }
    uintptr_t first;
    byte_range range;
    overflows |= __builtin_add_overflow((uintptr_t)tensor->data, tensor->byte_offset, &first);
    overflows |= __builtin_sub_overflow(first, below, &range.start) | __builtin_add_overflow(first, above, &range.end);
    if (overflows)
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s has strides or an offset that lead outside memory", quoted);
    return range;
}

static fz_text show_device(fuser_device device) {
    fz_text shown = {"cpu"};
    if (device.type == FUSER_CUDA) sprintf(shown.text, "cuda:%d", device.index);
    else if (device.type != FUSER_CPU) sprintf(shown.text, "a device of type %d", device.type);
    return shown;
}

static void check_device(fz_run *run, const fuser_tensor *given, fuser_device wanted, const char *quoted) {
    const fuser_device found = {given->device.type ? given->device.type : FUSER_CPU, given->device.index};
    if (found.type != wanted.type || (found.type != FUSER_CPU && found.index != wanted.index))
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s is on %s; expected %s", quoted, show_device(found).text,
                 show_device(wanted).text);
}

static void check_number(fz_run *run, const fuser_tensor *given, const fuser_operand *wanted, const char *quoted) {
    const fuser_dtype type = given->dtype;
    const int is_wide = type.bits == 16 || type.bits == 32 || type.bits == 64, wants_float = wanted->dtype.code == FUSER_FLOAT;
    const int is_int = type.code == FUSER_BOOL ? type.bits == 8 : type.code <= FUSER_UINT && (is_wide || type.bits == 8);
    const int is_float = type.code == FUSER_FLOAT && is_wide, is_scalar = given->ndim == 0 && type.lanes == 1;
    if (!is_scalar || !(is_int || (is_float && wants_float)))
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s is this %s; expected %s", quoted,
                 is_scalar && is_float ? "float" : "Tensor", wants_float ? "a float" : "an int of 64 bits");
    check_device(run, given, (fuser_device){FUSER_CPU, 0}, quoted);
}

static void check_tensor(fz_run *run, const fuser_tensor *given, const fuser_operand *wanted, const char *quoted) {
    if (given->ndim < 0 || given->ndim > FZ_MOST_DIMENSIONS)
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s has %d dimensions; expected %d", quoted, given->ndim, wanted->ndim);
    if (given->ndim && !given->shape) fz_raise(run, FUSER_USAGE_ERROR, "the shape of argument %s is NULL", quoted);
    if (given->ndim != wanted->ndim)
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s has shape %s; expected %d dimensions", quoted,
                 fz_show_shape(given->ndim, given->shape).text, wanted->ndim);
    if (!fz_is_on_host(given)) check_device(run, given, fz_device_of(run->model), quoted);
}

void fz_check_apart(fz_run *run, int position) {
    const fuser_entry *entry = &fz_this_library.description.entries[run->call->entry];
    const char *const *quoted = fz_this_library.entries[run->call->entry].quoted;
    const fuser_tensor *operands = run->call->operands, *written = &operands[position];
    const byte_range ours = range_of(run, written, quoted[position]);
    for (int other = 0; other < entry->operand_count; other++) {
        const byte_range theirs = range_of(run, &operands[other], quoted[other]);
        if (other != position && entry->operands[other].kind == FUSER_TENSOR && ours.start < theirs.end && theirs.start < ours.end)
            fz_raise(run, FUSER_USAGE_ERROR, "argument %s is written, so it cannot share memory with %s", quoted[position],
                     quoted[other]);
    }
}

void fz_check_operands(fz_run *run, const fuser_entry *entry, const fz_entry *printed) {
    const fuser_call *call = run->call;
    if (call->operand_count != entry->operand_count)
        fz_raise(run, FUSER_USAGE_ERROR, "the program takes %d arguments (%s), but was given %d", entry->operand_count,
                 printed->labels, call->operand_count);
    if (entry->operand_count && !call->operands) fz_raise(run, FUSER_USAGE_ERROR, "the call's operands are NULL");
    for (int i = 0; i < entry->operand_count; i++) {
        const fuser_operand *wanted = &entry->operands[i];
        (wanted->kind == FUSER_NUMBER ? check_number : check_tensor)(run, &call->operands[i], wanted, printed->quoted[i]);
        const byte_range range = range_of(run, &call->operands[i], printed->quoted[i]);
        fz_check_memory(run, &call->operands[i], (const char *)range.start, range.end - range.start, printed->quoted[i]);
    }
}

char *fz_conform(fz_run *run, int cell, const fuser_tensor *given, const char *label, fuser_dtype dtype,
                 const int64_t *shape, const int64_t *strides) {
    if (given->dtype.code != dtype.code || given->dtype.bits != dtype.bits || given->dtype.lanes != dtype.lanes)
        fz_raise(run, FUSER_USAGE_ERROR, "%s has dtype %s; expected %s", label, fz_show_dtype(given->dtype).text,
                 fz_show_dtype(dtype).text);
    const int64_t itemsize = fz_itemsize(dtype);
    const int is_here = !fz_is_on_host(given) || fz_this_library.description.device_type == FUSER_CPU;
    int fits = is_here && ((uintptr_t)fz_data(given) & (itemsize - 1)) == 0;
    for (int dim = 0; dim < given->ndim; dim++) {
        if (given->shape[dim] != shape[dim])
            fz_raise(run, FUSER_SIZE_ERROR, "%s has shape %s; expected %s", label,
                     fz_show_shape(given->ndim, given->shape).text, fz_show_shape(given->ndim, shape).text);
        fits &= shape[dim] == 1 || fz_stride(given, dim) == strides[dim];
    }
    if (fits || is_empty(given)) return fz_data(given);
    char *data = fz_cell(run, cell, fz_bytes(run, itemsize, given->ndim, shape, strides));
    fz_copy(run, &(fuser_tensor){data, {FZ_HERE, 0}, given->ndim, dtype, given->shape, (int64_t *)strides, 0}, given);
    return data;
}

void fz_check_writable(fz_run *run, const fuser_tensor *given, const char *label, const int64_t *strides) {
    for (int dim = 0; dim < given->ndim; dim++)
        if (given->shape[dim] > 1 && strides[dim] && !fz_stride(given, dim) && !is_empty(given))
            fz_raise(run, FUSER_USAGE_ERROR, "%s is written, so its elements cannot share memory", label);
}

void fz_copy_back(fz_run *run, const fuser_tensor *given, const char *data, const int64_t *strides) {
    const fuser_tensor copy = {(char *)data, {FZ_HERE, 0}, given->ndim, given->dtype, given->shape, (int64_t *)strides, 0};
    if (data != fz_data(given)) fz_copy(run, given, &copy);
}
