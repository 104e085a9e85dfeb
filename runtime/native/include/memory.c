/* A call's arenas, cells and results. An arena or a cell keeps its memory for the next call, and only ever grows. */
#include <stdlib.h>
#include <string.h>

typedef struct {
    fuser_result result;
    int64_t number;
    int64_t sizes[]; /* the shape, and then the strides */
} whole_result;

void fz_drop(fz_storage *storage) {
    if (storage && __atomic_sub_fetch(&storage->holders, 1, __ATOMIC_ACQ_REL) == 0) fz_free_storage(storage);
}

/* The contents are lost if it grows. It then takes a quarter more, since a size that has grown is apt to grow again. */
static char *reserve(fz_run *run, fz_storage **place, int64_t bytes) {
    if (*place && (*place)->bytes >= bytes) return (*place)->data;
    const int64_t before = *place ? (*place)->bytes : 0;
    if (*place) fz_wait(run);
    fz_drop(*place);
    *place = NULL;
    *place = fz_new_storage(run, fz_greatest(bytes, before + before / 4));
    return (*place)->data;
}

char *fz_lay_out(fz_run *run, int arena, int count, const int32_t *table, const int64_t *sizes, int64_t *starts) {
    int64_t *ends = starts + count, total = 0;
    for (int i = 0; i < count; i++) {
        const int64_t bytes = fz_add(run, sizes[*table++], FZ_ALIGNMENT - 1) & -FZ_ALIGNMENT;
        starts[i] = 0;
        for (int below = *table++; below; below--, table++)
            if (ends[*table] > starts[i]) starts[i] = ends[*table];
        ends[i] = fz_add(run, starts[i], bytes);
        if (ends[i] > total) total = ends[i];
    }
    return reserve(run, &run->arenas[arena], total);
}

int64_t fz_bytes(fz_run *run, int64_t itemsize, int ndim, const int64_t *shape, const int64_t *strides) {
    int64_t elements = 1, is_empty = 0;
    for (int dim = 0; dim < ndim; dim++) {
        if (shape[dim] < 0 || strides[dim] < 0)
            fz_raise(run, FUSER_SIZE_ERROR, "a tensor would have the shape %s", fz_show_shape(ndim, shape).text);
        is_empty |= shape[dim] == 0;
    }
    for (int dim = 0; dim < ndim && !is_empty; dim++)
        elements = fz_add(run, elements, fz_multiply(run, shape[dim] - 1, strides[dim]));
    return is_empty ? 0 : fz_multiply(run, elements, itemsize);
}

static int64_t bytes_of(fz_run *run, const fuser_tensor *tensor) {
    return fz_bytes(run, fz_itemsize(tensor->dtype), tensor->ndim, tensor->shape, tensor->strides);
}

char *fz_cell(fz_run *run, int cell, int64_t bytes) { return reserve(run, &run->cells[cell], bytes); }

char *fz_clone(fz_run *run, int cell, const fuser_tensor *tensor) {
    const int64_t bytes = bytes_of(run, tensor);
    char *data = fz_cell(run, cell, bytes);
    fz_copy_bytes(run, data, tensor->data, bytes);
    return data;
}

static fz_storage **cell_holding(fz_run *run, const char *data, int first, int last) {
    for (fz_storage **cell = run->cells + first; cell < run->cells + last; cell++)
        if (*cell && (uintptr_t)data - (uintptr_t)(*cell)->data < (uintptr_t)(*cell)->bytes) return cell;
    return NULL;
}

void fz_carry(fz_run *run, int cell, const char *data, int first, int last) {
    fz_storage **holder = cell_holding(run, data, first, last), *spare = run->cells[cell];
    if (holder) run->cells[cell] = *holder, *holder = spare;
}

static void release(fuser_result *result) {
    fz_drop(result->owner);
    free(result);
}

static whole_result *new_result(fz_run *run, int position, fuser_dtype dtype, int ndim) {
    const size_t bytes = sizeof(whole_result) + 2 * ndim * sizeof(int64_t);
    whole_result *whole = malloc(bytes);
    if (!whole) fz_raise_for_memory(run, bytes);
    whole->result = (fuser_result){
        .dlpack_major = 1,
        .dlpack_minor = 1,
        .release = release,
        .tensor = {NULL, {FUSER_CPU, 0}, ndim, dtype, whole->sizes, whole->sizes + ndim, 0},
    };
    run->call->results[position] = &whole->result;
    return whole;
}

void fz_return_tensor(fz_run *run, int position, const fuser_tensor *tensor, int first, int last) {
    fuser_result *result = &new_result(run, position, tensor->dtype, tensor->ndim)->result;
    for (int dim = 0; dim < tensor->ndim; dim++)
        result->tensor.shape[dim] = tensor->shape[dim], result->tensor.strides[dim] = tensor->strides[dim];
    result->tensor.device = fz_device_of(run->model);
    const int64_t bytes = bytes_of(run, tensor);
    if (fz_download_result(run, result, tensor->data, bytes)) return;
    fz_storage **cell = cell_holding(run, tensor->data, first, last);
    if (cell) {
        (*cell)->holders++;
        result->owner = *cell, result->tensor.data = tensor->data;
        return;
    }
    fz_storage *copy = result->owner = fz_new_storage(run, bytes);
    fz_copy_bytes(run, result->tensor.data = copy->data, tensor->data, bytes);
}

void fz_return_number(fz_run *run, int position, fuser_dtype dtype, const void *number) {
    whole_result *whole = new_result(run, position, dtype, 0);
    whole->result.kind = FUSER_NUMBER;
    whole->result.tensor.data = memcpy(&whole->number, number, fz_itemsize(dtype));
}

void fz_hand_over(fz_run *run, int first, int last) {
    for (fz_storage **cell = run->cells + first; cell < run->cells + last; cell++)
        if (*cell && (*cell)->holders > 1) (*cell)->holders--, *cell = NULL;
}
