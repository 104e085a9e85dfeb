/* The CUDA driver, opened when a model is. It is declared here, so that building needs nothing of NVIDIA's. */
#include <dlfcn.h>
#include <stdlib.h>

typedef int cu_result;
typedef struct cu_object *cu_handle; /* a context, module, function, stream, pool, graph or node */

enum { CU_OUT_OF_MEMORY = 2, CU_NO_DEVICE = 100 };
enum { CU_MAJOR = 75, CU_MINOR = 76, CU_MOST_SHARED_BYTES = 97, CU_HAS_POOLS = 115 }; /* of a device */
enum { CU_MEMORY_TYPE = 2, CU_DEVICE_POINTER = 3, CU_DEVICE_MEMORY = 2 };             /* of a pointer */
enum { CU_DYNAMIC_SHARED_BYTES = 8, CU_DEFAULT_SHARED_BYTES = 48 << 10 };             /* of a function */
enum { CU_RELEASE_THRESHOLD = 4, CU_PINNED = 1, CU_ON_A_DEVICE = 1 };                 /* of a pool */

typedef struct {
    int allocation_type, handle_types, location_type, device;
    uint64_t reserved[9];
} cu_pool_properties;

typedef struct {
    cu_handle function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
    cu_handle kernel, context; /* which stand in for `function`, if that is NULL */
} cu_kernel_node;

/* Each function's name, the suffix of the version that is meant, and its parameters. */
#define CU_FUNCTIONS(X)                                                                                            \
    X(cuInit, "", unsigned flags)                                                                                  \
    X(cuGetErrorString, "", cu_result, const char **text)                                                          \
    X(cuDeviceGetCount, "", int *count)                                                                            \
    X(cuDeviceGet, "", int *device, int index)                                                                     \
    X(cuDeviceGetName, "", char *name, int room, int device)                                                       \
    X(cuDeviceGetAttribute, "", int *value, int attribute, int device)                                             \
    X(cuDevicePrimaryCtxRetain, "", cu_handle *context, int device)                                                \
    X(cuCtxPushCurrent, "_v2", cu_handle context)                                                                  \
    X(cuCtxPopCurrent, "_v2", cu_handle *context)                                                                  \
    X(cuModuleLoadData, "", cu_handle *module, const void *image)                                                  \
    X(cuModuleUnload, "", cu_handle module)                                                                        \
    X(cuModuleGetFunction, "", cu_handle *function, cu_handle module, const char *name)                            \
    X(cuFuncSetAttribute, "", cu_handle function, int attribute, int value)                                        \
    X(cuLaunchKernel, "", cu_handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
      unsigned block_y, unsigned block_z, unsigned shared_bytes, cu_handle stream, void **arguments, void **extra) \
    X(cuGraphCreate, "", cu_handle *graph, unsigned flags)                                                         \
    X(cuGraphAddKernelNode, "_v2", cu_handle *node, cu_handle graph, const cu_handle *after, size_t count,         \
      const cu_kernel_node *how)                                                                                   \
    X(cuGraphInstantiateWithFlags, "", cu_handle *ready, cu_handle graph, unsigned long long flags)                \
    X(cuGraphLaunch, "", cu_handle ready, cu_handle stream)                                                        \
    X(cuGraphExecDestroy, "", cu_handle ready)                                                                     \
    X(cuGraphDestroy, "", cu_handle graph)                                                                         \
    X(cuStreamIsCapturing, "", cu_handle stream, int *status)                                                      \
    X(cuStreamSynchronize, "", cu_handle stream)                                                                   \
    X(cuPointerGetAttribute, "", void *value, int attribute, const void *pointer)                                  \
    X(cuMemAlloc, "_v2", char **memory, size_t bytes)                                                              \
    X(cuMemFree, "_v2", char *memory)                                                                              \
    X(cuMemPoolCreate, "", cu_handle *pool, const cu_pool_properties *properties)                                  \
    X(cuMemPoolSetAttribute, "", cu_handle pool, int attribute, void *value)                                       \
    X(cuMemPoolDestroy, "", cu_handle pool)                                                                        \
    X(cuMemAllocFromPoolAsync, "", char **memory, size_t bytes, cu_handle pool, cu_handle stream)                  \
    X(cuMemFreeAsync, "", char *memory, cu_handle stream)                                                          \
    X(cuMemcpyAsync, "", void *to, const void *from, size_t bytes, cu_handle stream)                               \
    X(cuMemsetD8Async, "", char *to, unsigned char byte, size_t count, cu_handle stream)

#define CU_FIELD(name, version, ...) cu_result (*name)(__VA_ARGS__);
typedef struct { CU_FUNCTIONS(CU_FIELD) } cu_driver;

/* `doing` completes "the CUDA driver cannot ...". */
static fuser_status report_for_driver(const cu_driver *cu, cu_result result, const char *doing, fuser_error *error) {
    const char *text = NULL;
    if (!result) return FUSER_OK;
    cu->cuGetErrorString(result, &text);
    return fz_report(error, result == CU_OUT_OF_MEMORY ? FUSER_MEMORY_ERROR : FUSER_UNSUPPORTED_ERROR,
                     "the CUDA driver cannot %s: %s (error %d)", doing, text ? text : "it gives no reason", result);
}

/* The driver is never closed again: it has threads of its own, and a result may outlive its model. */
static fuser_status open_driver(cu_driver *cu, fuser_error *error) {
    const char *target = fz_this_library.description.target;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fz_report(error, FUSER_UNSUPPORTED_ERROR, "the model is for an %s GPU, and NVIDIA's driver cannot be loaded: %s",
                         target, dlerror());
#define CU_FIND(name, version, ...)                             \
    if (!(*(void **)&cu->name = dlsym(library, #name version))) \
        return fz_report(error, FUSER_UNSUPPORTED_ERROR, "NVIDIA's driver is too old: it has no " #name version);
    CU_FUNCTIONS(CU_FIND)
    const cu_result result = cu->cuInit(0);
    if (result == CU_NO_DEVICE)
        return fz_report(error, FUSER_UNSUPPORTED_ERROR, "the model is for an %s GPU, but there is no NVIDIA GPU here", target);
    return report_for_driver(cu, result, "start", error);
}
