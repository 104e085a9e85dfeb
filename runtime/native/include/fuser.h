/* The C interface of a model that fuser has exported. It needs C99, or C++.
 *
 *     fuser_open -> fuser_new_instance -> fuser_run, any number of times -> fuser_free_instance -> fuser_close
 *
 * A function that can fail returns a fuser_status, and describes the failure in `error`, unless that is NULL. The
 * model and the instance still work afterwards. The library never aborts, and prints nothing.
 *
 * Any number of threads may use a model. They may also share an instance, unless the model has state. A forked child
 * may go on using both. To use two models in one process, open their libraries with dlopen(path, RTLD_LOCAL | ...).
 *
 * Zero is the default of every field that you fill in, so start from `{0}`. */
#ifndef FUSER_H
#define FUSER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FUSER_VERSION 1 /* of this interface */

/* ---- Errors. Beside each is the exception that Python raises for it. ---- */

typedef enum {
    FUSER_OK = 0,
    FUSER_USAGE_ERROR = 1,       /* fuser.UsageError: a wrong argument, or a damaged weights file */
    FUSER_SIZE_ERROR = 2,        /* SizeError: sizes that the model was not exported for, or that overflow */
    FUSER_INDEX_ERROR = 3,       /* IndexError: an index in a tensor is out of range */
    FUSER_RUNTIME_ERROR = 4,     /* RuntimeError: another value is wrong, such as an integer divisor of zero */
    FUSER_MEMORY_ERROR = 5,      /* MemoryError */
    FUSER_UNSUPPORTED_ERROR = 6, /* fuser.UnsupportedError: it cannot run on this machine, or without PyTorch */
    FUSER_DIVISION_ERROR = 7     /* ZeroDivisionError: in arithmetic on sizes and numbers */
} fuser_status;

typedef struct {
    char message[1024];
    char origin[512]; /* the kernel and the model's line, as in "while fuser ran ...", or empty */
} fuser_error;

/* ---- Tensors. These have the layouts of DLPack's DLDevice, DLDataType, DLTensor and DLManagedTensorVersioned. ---- */

enum { FUSER_CPU = 1, FUSER_CUDA = 2 };
enum { FUSER_INT = 0, FUSER_UINT = 1, FUSER_FLOAT = 2, FUSER_BFLOAT = 4, FUSER_COMPLEX = 5, FUSER_BOOL = 6 };

typedef struct { int32_t type, index; } fuser_device;
typedef struct { uint8_t code, bits; uint16_t lanes; } fuser_dtype; /* float32 is {FUSER_FLOAT, 32, 1} */

typedef struct {
    void *data;
    fuser_device device;
    int32_t ndim;
    fuser_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements. Any will do, and NULL means contiguous. */
    uint64_t byte_offset;
} fuser_tensor;

/* A number is passed as a tensor on the CPU with no dimensions: an int64, a float64 or a bool. */
typedef enum { FUSER_TENSOR = 0, FUSER_NUMBER = 1 } fuser_kind;

/* A result is the caller's, until `result->release(result)`. It shares no memory with an operand, a weight or state,
   and outlives the model. It always has `strides`, which are eager PyTorch's and need not be contiguous. */
typedef struct fuser_result {
    uint32_t dlpack_major, dlpack_minor;
    void *owner;
    void (*release)(struct fuser_result *self);
    uint64_t flags;
    fuser_tensor tensor;
    int32_t kind; /* a fuser_kind */
} fuser_result;

/* ---- What the library holds ---- */

typedef struct {
    const char *label;
    const char *shape; /* for people: "[batch, 3, 224, 224]" */
    int32_t kind;      /* a fuser_kind */
    fuser_dtype dtype;
    int32_t ndim;
    int32_t is_written;           /* by any of the entry point's cases */
    const int64_t *example_shape; /* the sizes that it was exported with */
    double example_number;        /* or the value, of a number */
} fuser_operand;

typedef struct {
    const char *name;
    const fuser_operand *operands;    /* the tensors and numbers among its arguments, flattened */
    const char *const *result_labels; /* "output", "output.0" or "logits" */
    int32_t operand_count, result_count;
    int32_t is_random;
} fuser_entry;

typedef struct {
    int32_t version;     /* the FUSER_VERSION of the library */
    int32_t device_type; /* FUSER_CPU or FUSER_CUDA: where it computes */
    const char *target;  /* "cpu", or a GPU such as "sm_90" */
    const fuser_entry *entries;
    int32_t entry_count, weight_count;
    int32_t has_state;
} fuser_description;

const fuser_description *fuser_describe(void);

/* Which of the library's builds of its kernels run on this processor: "baseline", "avx2", "avx512" and so on. The
   environment variable FUSER_INSTRUCTION_SET can name a narrower one. */
const char *fuser_instruction_set(void);

/* ---- Opening a model ---- */

typedef struct fuser_model fuser_model;

typedef enum {
    FUSER_IN_MEMORY = 0,
    FUSER_MAPPED = 1,   /* from a file, and never written. Once it has been repacked, its pages are given back. */
    FUSER_ON_DEVICE = 2 /* on the model's GPU */
} fuser_place;

/* A weight's bytes, as the weights file stores them. They must stay until the model and its instances are gone.
   For state that the manifest calls blank, all three fields may be 0. */
typedef struct {
    const void *data;
    int64_t bytes;
    int32_t place; /* a fuser_place */
} fuser_weight;

typedef struct {
    int32_t version;             /* FUSER_VERSION */
    int32_t threads;             /* for all calls together. 0: OMP_NUM_THREADS, or else the cores that we may use. */
    const char *weights_path;    /* the file that `fuserc library` wrote. It is mapped, and all of it is checked. */
    const fuser_weight *weights; /* or else `weight_count` of these, in the order of the manifest's weights */
    int32_t device;              /* which GPU */
} fuser_options;

/* Also computes all that depends on the weights alone. */
fuser_status fuser_open(const fuser_options *options, fuser_model **model, fuser_error *error);

/* The model's memory and threads go once its last instance has been freed too. NULL is ignored. */
void fuser_close(fuser_model *model);

/* ---- Instances. Each has its own copy of the model's state, and shares all else. ---- */

typedef struct fuser_instance fuser_instance;

/* The state starts as that of `original`, or as it was exported if that is NULL. */
fuser_status fuser_new_instance(fuser_model *model, const fuser_instance *original, fuser_instance **instance,
                                fuser_error *error);
void fuser_free_instance(fuser_instance *instance);

/* The instance's own copy of a weight, for as long as the instance lives. NULL unless that weight is state. */
void *fuser_state(fuser_instance *instance, int32_t weight);

/* ---- Running ---- */

typedef struct {
    int32_t entry; /* its place in the description's `entries` */
    int32_t operand_count;
    const fuser_tensor *operands;
    fuser_result **results; /* filled in. All are NULL after a failure, and so is one for which the model gives None. */
    int32_t result_count;   /* at least the entry point's */
    int32_t threads;        /* for this call, in place of the model's number */
    const int64_t *seed;    /* of the call's random numbers. NULL: a new one for each call. */
    void *stream;           /* on a GPU, the CUDA stream to work on. NULL is the default one. */
    int32_t case_taken;     /* filled in: which of the entry point's cases ran, or -1 if the operands were refused */
} fuser_call;

/* The operands are checked before anything is written.

   On a GPU, each tensor may be there or on the host, from where it is copied. The results are on the GPU if any operand
   is, and otherwise on the host. The call works on `stream`, and waits for it before it returns. Release a result on the
   GPU only when your own work on it has ended, or is on the default stream. A call that a bad index fails still runs
   its later kernels, which may write state, and operands that are on the GPU. */
fuser_status fuser_run(fuser_instance *instance, fuser_call *call, fuser_error *error);

/* ---- Only for fuser's executor in Python, which runs the files that also need PyTorch ---- */

void (*fuser_kernel(const char *instruction_set, int32_t number))(void);
void fuser_use_openmp(void *parallel, void *thread_num, void *num_threads);

#ifdef __cplusplus
}
#endif
#endif
