/* A GPU as a model's device: its kernels and its weights. This follows driver.c, and gpu_calls.c follows it. */
#include <stdio.h>
#include <unistd.h>

#define GPU (&fz_this_gpu)
#define WEIGHT_ALIGNMENT 256 /* as the driver's own allocations have */

/* All that freeing memory takes. A storage has its own copy, since it may outlive its model. */
typedef struct {
    cu_driver cu;
    cu_handle context; /* The primary one, which the CUDA runtime uses too. Like the runtime, we never release it. */
    cu_handle pool;    /* or NULL, on a GPU that has none */
    pid_t process;
} gpu_access;

struct fz_device {
    gpu_access access;
    int index, handle;
    char *weights;
    fz_stream *streams; /* each run's, in a list */
    struct { cu_handle module, function; } kernels[];
};

/* Returns whether it must be left again. The driver does not work in the child of a process that has used it. */
static int enter(const gpu_access *access) {
    return access->context && access->process == getpid() && !access->cu.cuCtxPushCurrent(access->context);
}

static void leave(const gpu_access *access) { access->cu.cuCtxPopCurrent(&(cu_handle){0}); }

/* ---- Memory. A pool keeps what is freed, so that a call's results cost no call of the system. ---- */

static cu_result new_pool(fz_device *device) {
    const cu_driver *cu = &device->access.cu;
    int has_pools = 0;
    cu->cuDeviceGetAttribute(&has_pools, CU_HAS_POOLS, device->handle);
    if (!has_pools) return 0;
    const cu_pool_properties properties = {CU_PINNED, 0, CU_ON_A_DEVICE, device->handle, {0}};
    return cu->cuMemPoolCreate(&device->access.pool, &properties)
               ?: cu->cuMemPoolSetAttribute(device->access.pool, CU_RELEASE_THRESHOLD, &(uint64_t){UINT64_MAX});
}

static cu_result allocate(const gpu_access *access, char **memory, int64_t bytes, cu_handle stream) {
    if (!access->pool) return access->cu.cuMemAlloc(memory, fz_greatest(bytes, 1));
    return access->cu.cuMemAllocFromPoolAsync(memory, fz_greatest(bytes, 1), access->pool, stream);
}

/* In order on the default stream, which is the only one that is sure to exist still. */
static void deallocate(const gpu_access *access, char *memory) {
    if (memory && access->pool) access->cu.cuMemFreeAsync(memory, NULL);
    else if (memory) access->cu.cuMemFree(memory);
}

/* Whether the kernels can reach both ends of some memory, at those very addresses. */
static int is_reachable(const cu_driver *cu, const char *start, int64_t bytes) {
    const char *ends[] = {start, start + bytes - 1}, *seen_as = NULL;
    for (int i = 0; i < 2 && bytes; i++)
        if (cu->cuPointerGetAttribute(&seen_as, CU_DEVICE_POINTER, ends[i]) || seen_as != ends[i]) return 0;
    return 1;
}

/* ---- Opening ---- */

/* From sm_90 on, a cubin runs only on the GPU that it was built for. An earlier one also runs on later GPUs of its
   generation, and its PTX on later generations. */
static fuser_status choose_gpu(fz_device *device, int *from_ptx, fuser_error *error) {
    const cu_driver *cu = &device->access.cu;
    int count = 0, major = 0, minor = 0, shared_bytes = 0;
    char name[256] = "";
    cu_result result = cu->cuDeviceGetCount(&count);
    if (!result && (device->index < 0 || device->index >= count))
        return fz_report(error, FUSER_USAGE_ERROR, "there is no device cuda:%d; this machine has %d GPUs", device->index, count);
    result = result ?: cu->cuDeviceGet(&device->handle, device->index)
                    ?: cu->cuDeviceGetName(name, sizeof name - 1, device->handle)
                    ?: cu->cuDeviceGetAttribute(&major, CU_MAJOR, device->handle)
                    ?: cu->cuDeviceGetAttribute(&minor, CU_MINOR, device->handle)
                    ?: cu->cuDeviceGetAttribute(&shared_bytes, CU_MOST_SHARED_BYTES, device->handle);
    if (result) return report_for_driver(cu, result, "describe the GPU", error);
    const int built = GPU->capability, here = 10 * major + minor;
    if (built != here && built >= fz_least(here, 90))
        return fz_report(error, FUSER_UNSUPPORTED_ERROR, "the model is for an sm_%d GPU, but cuda:%d is sm_%d (%s); export it for that",
                         built, device->index, here, name);
    for (const fz_gpu_kernel *kernel = fz_gpu_kernels; kernel < fz_gpu_kernels + GPU->kernel_count; kernel++)
        if (kernel->shared_bytes > shared_bytes)
            return fz_report(error, FUSER_UNSUPPORTED_ERROR,
                             "kernel %s needs %d bytes of shared memory, but cuda:%d (%s) has %d; export the model for sm_%d",
                             kernel->name, kernel->shared_bytes, device->index, name, shared_bytes, here);
    *from_ptx = built / 10 != major;
    return FUSER_OK;
}

static fuser_status report_for_kernel(const cu_driver *cu, cu_result result, const char *verb, int kernel, fuser_error *error) {
    fz_text doing;
    snprintf(doing.text, sizeof doing.text, "%s kernel %s", verb, fz_gpu_kernels[kernel].name);
    return report_for_driver(cu, result, doing.text, error);
}

/* All of them now, since loading one waits for all the work on the GPU. */
static fuser_status load_kernels(fz_device *device, int from_ptx, fuser_error *error) {
    const cu_driver *cu = &device->access.cu;
    for (int i = 0; i < GPU->kernel_count; i++) {
        const fz_gpu_kernel *kernel = &fz_gpu_kernels[i];
        cu_handle module;
        cu_result result = cu->cuModuleLoadData(&module, from_ptx ? kernel->ptx : kernel->cubin);
        if (!result) result = cu->cuModuleGetFunction(&device->kernels[i].function, device->kernels[i].module = module, kernel->name);
        if (!result && kernel->shared_bytes > CU_DEFAULT_SHARED_BYTES)
            result = cu->cuFuncSetAttribute(device->kernels[i].function, CU_DYNAMIC_SHARED_BYTES, kernel->shared_bytes);
        if (result) return report_for_kernel(cu, result, "load", i, error);
    }
    return FUSER_OK;
}

/* The first weight that is the same memory. State stays where it is, since each instance copies it. */
static int first_like(const fuser_model *model, int weight) {
    int first = 0;
    while (model->given[first].data != model->given[weight].data || model->given[first].bytes != model->given[weight].bytes ||
           (fz_this_library.weights[first].state < 0) != (fz_this_library.weights[weight].state < 0))
        first++;
    return first;
}

static int64_t room_for(const fuser_model *model, int weight) {
    const fuser_weight *given = &model->given[weight];
    if (given->place == FUSER_ON_DEVICE || fz_this_library.weights[weight].state >= 0 || first_like(model, weight) < weight) return 0;
    return (given->bytes + WEIGHT_ALIGNMENT - 1) & -WEIGHT_ALIGNMENT;
}

static fuser_status place_weights(fuser_model *model, fuser_error *error) {
    fz_device *device = model->device;
    const cu_driver *cu = &device->access.cu;
    const int count = fz_this_library.description.weight_count;
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        if (model->given[i].place == FUSER_ON_DEVICE && !is_reachable(cu, model->given[i].data, model->given[i].bytes))
            return fz_report(error, FUSER_USAGE_ERROR, "the weight %s is said to be on cuda:%d, but is not in its memory",
                             fz_this_library.weights[i].quoted, device->index);
        total += room_for(model, i);
    }
    cu_result result = total ? cu->cuMemAlloc(&device->weights, total) : 0;
    char *next = device->weights;
    for (int i = 0; i < count && !result; i++) {
        const fuser_weight *given = &model->given[i];
        const int first = first_like(model, i);
        model->weights[i] = first < i ? model->weights[first] : (char *)given->data;
        if (!room_for(model, i)) continue;
        result = cu->cuMemcpyAsync(model->weights[i] = next, given->data, given->bytes, NULL) ?: cu->cuStreamSynchronize(NULL);
        next += room_for(model, i);
        fz_forget_given(given);
    }
    return report_for_driver(cu, result, "put the weights on the GPU", error);
}

fuser_status fz_open_device(fuser_model *model, const fuser_options *options, fuser_error *error) {
    fz_device *device = model->device = calloc(1, sizeof *device + GPU->kernel_count * sizeof *device->kernels);
    if (!device) return fz_report(error, FUSER_MEMORY_ERROR, "there is no memory left");
    gpu_access *access = &device->access;
    const cu_driver *cu = &access->cu;
    int from_ptx = 0;
    device->index = options->device, access->process = getpid();
    fuser_status status = open_driver(&access->cu, error) ?: choose_gpu(device, &from_ptx, error);
    if (status) return status;
    const cu_result result = cu->cuDevicePrimaryCtxRetain(&access->context, device->handle) ?: cu->cuCtxPushCurrent(access->context);
    if (result) return report_for_driver(cu, result, "use the GPU", error);
    status = report_for_driver(cu, new_pool(device), "make a pool of memory", error)
                 ?: load_kernels(device, from_ptx, error) ?: place_weights(model, error);
    leave(access);
    return status;
}

static void free_streams(fz_device *device, int is_entered);

void fz_close_device(fuser_model *model) {
    fz_device *device = model->device;
    if (!device) return;
    const gpu_access *access = &device->access;
    const int is_entered = enter(access);
    free_streams(device, is_entered);
    if (is_entered) {
        for (int i = 0; i < GPU->kernel_count && device->kernels[i].module; i++) access->cu.cuModuleUnload(device->kernels[i].module);
        if (device->weights) access->cu.cuMemFree(device->weights);
        if (access->pool) access->cu.cuMemPoolDestroy(access->pool); /* It lasts until the last result is released. */
        leave(access);
    }
    free(device);
}

fuser_device fz_device_of(const fuser_model *model) { return (fuser_device){FUSER_CUDA, model->device->index}; }

const char *fuser_instruction_set(void) { return fz_this_library.description.target; }

void (*fuser_kernel(const char *instruction_set, int32_t number))(void) {
    (void)instruction_set, (void)number;
    return NULL;
}
