/* What the printed executor and the hand-written parts of a library know of each other. It follows fuser.h and kernel.h.
 *
 * A function that takes an `fz_run` reports a failure by `fz_raise`, which jumps out of the whole call. That leaks
 * nothing, because all of a call's memory belongs to its `fz_run`. */
#include <math.h>
#include <setjmp.h>
#include <stddef.h>

#pragma GCC visibility push(hidden)

#define FZ_MOST_DIMENSIONS 64 /* as in NumPy */
#define FZ_MOST_THREADS 256
#define FZ_ALIGNMENT 64
#define FZ_HERE (-1) /* as a type of device: the model's own, whichever that is */
#define FZ_SIZES(...) ((int64_t[]){__VA_ARGS__})
#define FZ_PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

typedef struct fz_run fz_run;
typedef struct fz_team fz_team;
typedef struct fz_device fz_device;
typedef struct fz_stream fz_stream;
typedef void (*fz_kernel)(void);

/* ---- What is printed for each library ---- */

typedef struct {
    void (*run)(fz_run *);     /* chooses a case and runs it, once the operands have passed `fz_check_operands` */
    const char *const *quoted; /* the operands' labels, as messages show them */
    const char *labels;        /* all of them, with commas between */
} fz_entry;

typedef struct {
    const char *quoted;    /* its name */
    int64_t offset, bytes; /* in the weights file, after the header */
    int32_t itemsize;
    int32_t state; /* -1, or if it is written, the first weight that is the same memory */
    int32_t is_blank; /* It starts as zeros, and is not in the weights file. */
} fz_weight;

typedef struct {
    fuser_description description;
    const char *obstacle; /* why it cannot run without PyTorch, or NULL */
    const fz_entry *entries;
    const fz_weight *weights;
    const char *weights_opening; /* how the header of its weights file starts */
    void (*fold)(fz_run *);      /* fills `folded` */
    int64_t folded_bytes;
    int32_t arena_count, cell_count;
} fz_library;

extern const fz_library fz_this_library;

/* ---- A model, and a call of it ---- */

/* Memory on the model's device. */
typedef struct {
    char *data; /* a multiple of FZ_ALIGNMENT */
    int64_t bytes;
    int32_t holders;
} fz_storage;

struct fz_scratch {
    struct { void *memory; int64_t bytes; } levels[4];
    int depth;
};

/* The calling thread, and the workers that help it for now. */
typedef struct fz_crew {
    fz_team *team; /* or NULL, for PyTorch's OpenMP threads */
    int threads;   /* the most for all calls together */
    int is_counted, hired;
    struct fz_worker **workers;
    fz_scratch *scratch;
} fz_crew;

struct fuser_model {
    int32_t holders; /* the caller until `fuser_close`, and each instance */
    int32_t threads;
    fz_device *device;
    fz_team *team;
    const fz_kernel *kernels;
    fuser_weight *given; /* each weight, where the caller or the file has it */
    char **weights;      /* each weight on the device */
    fz_storage *folded;  /* what depends on the weights alone */
    void *file;
    int64_t file_bytes;
    fz_run *runs; /* as many as there have been calls at once */
};

/* A call in progress. Later calls use it again, and so find its memory warm. */
struct fz_run {
    fuser_model *model;
    const fz_kernel *kernels;
    char *const *weights; /* with the instance's state among them */
    char *folded;
    fuser_call *call;     /* NULL outside `fuser_run` */
    fz_storage **arenas;  /* for temporaries */
    fz_storage **cells;   /* each for one value that may outlive its block */
    fz_crew crew;         /* on the CPU */
    fz_stream *stream;    /* on a GPU */
    uint64_t seed, draws;
    fuser_error *error;
    fuser_status status;
    jmp_buf escape;
    int32_t is_busy;
    fz_run *next;
    fz_scratch scratch;
    struct fz_worker *workers[FZ_MOST_THREADS];
};

/* ---- errors.c ---- */

typedef struct { char text[400]; } fz_text;
typedef struct { fuser_status status; const char *message; } fz_failure;

FZ_PRINTF(3) fuser_status fz_report(fuser_error *error, fuser_status status, const char *format, ...);
FZ_PRINTF(3) _Noreturn void fz_raise(fz_run *run, fuser_status status, const char *format, ...);
fuser_status fz_report_failure(fuser_error *error, const fz_failure *failure, const char *origin);
_Noreturn void fz_raise_for_kernel(fz_run *run, int status, const fz_failure *failures, const char *origin);
_Noreturn void fz_raise_for_memory(fz_run *run, int64_t bytes);

/* As Python shows them. */
fz_text fz_show_float(double number);
fz_text fz_show_shape(int ndim, const int64_t *shape);
fz_text fz_show_dtype(fuser_dtype dtype);

/* ---- arithmetic.c: Python's, except that an integer which does not fit in 64 bits is an error ---- */

int64_t fz_add(fz_run *run, int64_t a, int64_t b);
int64_t fz_subtract(fz_run *run, int64_t a, int64_t b);
int64_t fz_multiply(fz_run *run, int64_t a, int64_t b);
int64_t fz_floordiv(fz_run *run, int64_t a, int64_t b);
int64_t fz_mod(fz_run *run, int64_t a, int64_t b);
int64_t fz_power(fz_run *run, int64_t a, int64_t b);
int64_t fz_abs(fz_run *run, int64_t a);
int64_t fz_least(int64_t a, int64_t b);
int64_t fz_greatest(int64_t a, int64_t b);
int64_t fz_shift(int64_t divisor);
int64_t fz_multiplier(int64_t divisor, int width);
int64_t fz_to_int(fz_run *run, double whole);
double fz_float_divide(fz_run *run, double a, double b);
double fz_float_floordiv(fz_run *run, double a, double b);
double fz_float_mod(fz_run *run, double a, double b);
double fz_float_power(fz_run *run, double a, double b);
double fz_float_least(double a, double b);
double fz_float_greatest(double a, double b);
double fz_math(fz_run *run, double (*function)(double), double a);

/* The number at an address of the host, or with `item`, of the device. */
int64_t fz_int_at(fz_run *run, const void *place, fuser_dtype dtype);
double fz_float_at(fz_run *run, const void *place, fuser_dtype dtype);
int64_t fz_int_item(fz_run *run, const char *data, fuser_dtype dtype);
double fz_float_item(fz_run *run, const char *data, fuser_dtype dtype);

/* ---- operands.c ---- */

static inline char *fz_data(const fuser_tensor *tensor) { return (char *)((uintptr_t)tensor->data + tensor->byte_offset); }
static inline int64_t fz_itemsize(fuser_dtype dtype) { return (dtype.bits * dtype.lanes + 7) / 8; }
static inline int fz_is_on_host(const fuser_tensor *tensor) { return !tensor->device.type || tensor->device.type == FUSER_CPU; }
int64_t fz_stride(const fuser_tensor *tensor, int dim);

/* All that does not depend on the case: after it, each operand's sizes and strides can be read and describe memory. */
void fz_check_operands(fz_run *run, const fuser_entry *entry, const fz_entry *printed);

/* Raises if an operand, which this case writes, overlaps another. */
void fz_check_apart(fz_run *run, int position);

/* The tensor's data with these strides. If some element lies elsewhere, that is a copy in the cell. */
char *fz_conform(fz_run *run, int cell, const fuser_tensor *given, const char *label, fuser_dtype dtype,
                 const int64_t *shape, const int64_t *strides);

/* For an operand that is written: a check before the first write, and after the last, a copy if they went to a copy. */
void fz_check_writable(fz_run *run, const fuser_tensor *given, const char *label, const int64_t *strides);
void fz_copy_back(fz_run *run, const fuser_tensor *given, const char *data, const int64_t *strides);

/* ---- copies.c. The tensors are as for `fz_copy`. ---- */

typedef struct { int64_t count, to, from; } fz_copy_loop; /* with its steps in bytes */

/* Fills in at least one loop, and returns how many. They follow the target's order in memory, from the outermost. */
int fz_copy_loops(const fuser_tensor *to, const fuser_tensor *from, fz_copy_loop *loops);
void fz_copy_on_host(const fuser_tensor *to, const fuser_tensor *from);

/* ---- memory.c ---- */

/* A temporary starts where the highest of some earlier ones ends. A table has, for each temporary: the number of its
   size, how many it lies above, and their numbers. This returns the arena. It fills `starts`,
   which has room for twice `count`. */
char *fz_lay_out(fz_run *run, int arena, int count, const int32_t *table, const int64_t *sizes, int64_t *starts);

/* From a tensor's first element to the end of its last. No stride is negative. */
int64_t fz_bytes(fz_run *run, int64_t itemsize, int ndim, const int64_t *shape, const int64_t *strides);

char *fz_cell(fz_run *run, int cell, int64_t bytes);
char *fz_clone(fz_run *run, int cell, const fuser_tensor *tensor);

/* Moves the memory that holds `data` to `cell`, if it is in one of the cells from `first` up to `last`. */
void fz_carry(fz_run *run, int cell, const char *data, int first, int last);

/* Each fills in one of the call's results. A tensor that is not in one of those cells is copied. */
void fz_return_tensor(fz_run *run, int position, const fuser_tensor *tensor, int first, int last);
void fz_return_number(fz_run *run, int position, fuser_dtype dtype, const void *number);

/* Empties those of the cells whose memory has become a result's. */
void fz_hand_over(fz_run *run, int first, int last);

void fz_drop(fz_storage *storage);

/* ---- model.c ---- */

/* Puts a seed for the kernels' random numbers in the cell. */
char *fz_draw_seed(fz_run *run, int cell);

/* ---- weights.c ---- */

fuser_status fz_find_weights(fuser_model *model, const fuser_options *options, fuser_error *error);

/* Gives a mapped weight's pages back to the system. They return from the file if they are read again. */
void fz_forget_weight(fz_run *run, int weight);
void fz_forget_given(const fuser_weight *given);

/* ---- The device. cpu.c has these, and gpu.c with gpu_calls.c. No other file touches a tensor's contents. ---- */

/* Sets the model's `device`, and its `weights` from those `given`. It is closed even if it failed to open. */
fuser_status fz_open_device(fuser_model *model, const fuser_options *options, fuser_error *error);
void fz_close_device(fuser_model *model);
fuser_device fz_device_of(const fuser_model *model);

/* These surround all use of a run. `fz_end` comes after a failure too, and reports its own in `status` and `error`. */
void fz_begin(fz_run *run);
void fz_end(fz_run *run);
void fz_free_scratch(fz_scratch *scratch);

/* Returns once all that the run has launched has ended. */
void fz_wait(fz_run *run);

/* Raises unless an operand's memory is where its `device` says, as far as that can be known. */
void fz_check_memory(fz_run *run, const fuser_tensor *given, const char *start, int64_t bytes, const char *quoted);

/* If the call's results are to leave a GPU, gives this one a copy of `data` on the host, and returns 1. */
int fz_download_result(fz_run *run, fuser_result *result, const char *data, int64_t bytes);

fz_storage *fz_new_storage(fz_run *run, int64_t bytes); /* with one holder */
fz_storage *fz_new_zeros(fz_run *run, int64_t bytes);   /* the same, filled with zeros */
void fz_free_storage(fz_storage *storage);              /* perhaps after the model has gone */

void fz_upload(fz_run *run, char *to, const void *from, int64_t bytes);
void fz_download(fz_run *run, void *to, const char *from, int64_t bytes);
void fz_copy_bytes(fz_run *run, char *to, const char *from, int64_t bytes);

/* Between tensors of one shape and type, neither of them empty. Where `to` has a stride of 0, it gets element 0. */
void fz_copy(fz_run *run, const fuser_tensor *to, const fuser_tensor *from);

/* ---- For the CPU alone: team.c, and what is printed ---- */

typedef struct {
    const char *instruction_set;
    const fz_kernel *kernels;
} fz_build;

extern const fz_build fz_builds[];        /* from the baseline up, and then one with no name */
extern const fz_kernel fz_for_pytorch[];  /* Each calls its kernel of `fz_pytorchs_kernels` on PyTorch's threads. */
extern const fz_kernel *fz_pytorchs_kernels;

int fz_usual_threads(void);
fz_team *fz_new_team(void);
void fz_free_team(fz_team *team);
void fz_dismiss(fz_crew *crew);

/* ---- For a GPU alone: gpu_calls.c, and what is printed ---- */

typedef struct {
    const char *name;
    int32_t threads, shared_bytes;
    const char *cubin, *ptx; /* There is PTX only if it could run on a later GPU. */
} fz_gpu_kernel;

typedef struct { int32_t capability, counter_count, kernel_count; } fz_gpu;

extern const fz_gpu fz_this_gpu;
extern const fz_gpu_kernel fz_gpu_kernels[]; /* The first is `strided_copy`. */

/* `sizes` has a digit for each argument: its bytes. */
void fz_launch(fz_run *run, int kernel, int64_t grid_x, int64_t grid_y, void **arguments, const char *sizes);
void fz_use_graphs(fz_run *run); /* for the rest of the call */
char *fz_counters(fz_run *run);

/* A place on the device for each of the next launch's failures. The kernel makes it nonzero to report that one. */
int32_t *fz_marks(fz_run *run, int count, const fz_failure *failures, const char *origin);

#pragma GCC visibility pop
