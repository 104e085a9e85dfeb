/* Calls any model's first entry point for as long as there is input: `piped`, in the folder that `fuserc library` wrote.
 * It reads each operand as its sizes, in int64, and then its elements. It writes each result's elements, in order. */
#include <stdio.h>
#include <stdlib.h>

#include "fuser.h"

enum { MOST = 16 }; /* operands, results and dimensions */

static fuser_error error;

static void check(int failed) {
    if (failed) fprintf(stderr, "failed: %s\n", error.message), exit(1);
}

static int64_t elements_in(const fuser_tensor *tensor) {
    int64_t count = 1;
    for (int dim = 0; dim < tensor->ndim; dim++) count *= tensor->shape[dim];
    return count;
}

static fuser_tensor read_operand(const fuser_operand *operand, int64_t *shape) {
    fuser_tensor tensor = {.ndim = operand->ndim, .dtype = operand->dtype, .shape = shape};
    check(fread(shape, sizeof *shape, tensor.ndim, stdin) != (size_t)tensor.ndim);
    const size_t bytes = elements_in(&tensor) * (tensor.dtype.bits / 8);
    check(fread(tensor.data = malloc(bytes), 1, bytes, stdin) != bytes);
    return tensor;
}

static void write_result(const fuser_tensor *tensor) {
    const int itemsize = tensor->dtype.bits / 8;
    for (int64_t i = 0; i < elements_in(tensor); i++) {
        int64_t place = 0, rest = i;
        for (int dim = tensor->ndim - 1; dim >= 0; rest /= tensor->shape[dim--])
            place += rest % tensor->shape[dim] * tensor->strides[dim];
        fwrite((char *)tensor->data + tensor->byte_offset + place * itemsize, itemsize, 1, stdout);
    }
}

int main(void) {
    const fuser_entry *entry = fuser_describe()->entries;
    const fuser_options options = {.version = FUSER_VERSION, .threads = 3, .weights_path = "model.weights"};
    fuser_model *model;
    fuser_instance *instance;
    check(fuser_open(&options, &model, &error) || fuser_new_instance(model, NULL, &instance, &error));
    while (ungetc(getchar(), stdin) != EOF) {
        int64_t shapes[MOST][MOST];
        fuser_tensor operands[MOST];
        fuser_result *results[MOST];
        for (int i = 0; i < entry->operand_count; i++) operands[i] = read_operand(&entry->operands[i], shapes[i]);
        fuser_call call = {.operand_count = entry->operand_count, .operands = operands, .results = results, .result_count = MOST};
        check(fuser_run(instance, &call, &error));
        for (int i = 0; i < MOST; i++)
            if (results[i]) write_result(&results[i]->tensor), results[i]->release(results[i]);
        for (int i = 0; i < entry->operand_count; i++) free(operands[i].data);
    }
    fuser_free_instance(instance), fuser_close(model);
    return 0;
}
