/* A call's work on a GPU. It all goes on the caller's stream, and has ended when the call returns.
 *
 * So between calls no kernel is using a run's memory, and the next call may have it on any stream. */
#include <string.h>

#define MOST_MARKS 256   /* A call that checks more often than this waits, and then uses them again. */
#define COPY_LOOPS 6     /* as in runtime/native/strided_copy.py */
#define COPY_BLOCK 1024  /* likewise */

/* What a run has for the stream that it is working on. */
struct fz_stream {
    cu_handle handle;
    int is_entered, uses_graphs;
    replayer replays;
    char *zeros; /* On the device: the marks, and then the counters. Both are zero between calls. */
    int marks_used;
    struct { const fz_failure *failure; const char *origin; } marks[MOST_MARKS];
    char *packed; /* On the host: an operand with other strides, on its way in or out. */
    fz_stream *next;
};

typedef struct {
    fz_storage storage;
    gpu_access access; /* with no context, for a result on the host */
} gpu_storage;

static const gpu_access *access_of(const fz_run *run) { return &run->model->device->access; }
static const cu_driver *driver_of(const fz_run *run) { return &access_of(run)->cu; }

static void raise_if(fz_run *run, fuser_status status) {
    if (status) run->status = status, _longjmp(run->escape, 1);
}

static void check(fz_run *run, cu_result result, const char *doing) {
    raise_if(run, report_for_driver(driver_of(run), result, doing, run->error));
}

/* ---- The start and the end ---- */

static fz_stream *new_stream(fz_run *run) {
    fz_device *device = run->model->device;
    fz_stream *stream = calloc(1, sizeof *stream);
    if (!stream) fz_raise_for_memory(run, sizeof *stream);
    stream->next = __atomic_load_n(&device->streams, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(&device->streams, &stream->next, stream, 1, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) continue;
    return stream;
}

static void free_streams(fz_device *device, int is_entered) {
    for (fz_stream *stream = device->streams, *next; stream; stream = next) {
        next = stream->next;
        if (is_entered) deallocate(&device->access, stream->zeros);
        free_replayer(device, &stream->replays, is_entered);
        free(stream);
    }
}

void fz_begin(fz_run *run) {
    const gpu_access *access = access_of(run);
    if (access->process != getpid())
        fz_raise(run, FUSER_UNSUPPORTED_ERROR, "CUDA does not work in a forked child of a process that has used it; open the model after the fork");
    fz_stream *stream = run->stream = run->stream ?: new_stream(run);
    stream->handle = run->call ? run->call->stream : NULL;
    check(run, access->cu.cuCtxPushCurrent(access->context), "use the GPU");
    int is_capturing = 0;
    const cu_result result = access->cu.cuStreamIsCapturing(stream->handle, &is_capturing);
    if (result || is_capturing) leave(access);
    check(run, result, "use the call's stream");
    if (is_capturing) fz_raise(run, FUSER_USAGE_ERROR, "the call's stream is being captured, but a call has to wait for it");
    stream->is_entered = 1, stream->uses_graphs = 0;
    if (stream->zeros) return;
    const int64_t bytes = (MOST_MARKS + GPU->counter_count) * sizeof(int32_t);
    char *zeros;
    check(run, allocate(access, &zeros, bytes, stream->handle), "allocate memory");
    check(run, access->cu.cuMemsetD8Async(stream->zeros = zeros, 0, bytes, stream->handle), "clear memory");
}

void fz_use_graphs(fz_run *run) { run->stream->uses_graphs = 1; }

static fuser_status launch_the_rest(fz_run *run) {
    return catch_up(run->model->device, &run->stream->replays, run->stream->handle, run->error);
}

/* Waits for the stream, and reports the first failure that a kernel has marked. */
static fuser_status finish(fz_run *run) {
    const cu_driver *cu = driver_of(run);
    fz_stream *stream = run->stream;
    int32_t marks[MOST_MARKS];
    const int count = stream->marks_used, bytes = count * sizeof *marks;
    stream->marks_used = 0;
    const fuser_status launched = launch_the_rest(run);
    cu_result result = count ? cu->cuMemcpyAsync(marks, stream->zeros, bytes, stream->handle) : 0;
    result = cu->cuStreamSynchronize(stream->handle) ?: result;
    for (int i = 0; i < count && !result; i++) {
        if (!marks[i]) continue;
        if ((result = cu->cuMemsetD8Async(stream->zeros, 0, bytes, stream->handle) ?: cu->cuStreamSynchronize(stream->handle))) break;
        return fz_report_failure(run->error, stream->marks[i].failure, stream->marks[i].origin);
    }
    return launched ?: report_for_driver(cu, result, "finish the call's work", run->error);
}

void fz_wait(fz_run *run) { raise_if(run, finish(run)); }

/* A kernel's failure came before any that the host has raised since, and may be its cause. */
void fz_end(fz_run *run) {
    fz_stream *stream = run->stream;
    if (!stream || !stream->is_entered) return;
    run->status = finish(run) ?: run->status;
    leave(access_of(run));
    free(stream->packed);
    stream->packed = NULL, stream->is_entered = 0;
}

void fz_free_scratch(fz_scratch *scratch) { (void)scratch; }

/* ---- Launches ---- */

char *fz_counters(fz_run *run) { return run->stream->zeros + MOST_MARKS * sizeof(int32_t); }

int32_t *fz_marks(fz_run *run, int count, const fz_failure *failures, const char *origin) {
    fz_stream *stream = run->stream;
    if (stream->marks_used + count > MOST_MARKS) fz_wait(run);
    int32_t *first = (int32_t *)stream->zeros + stream->marks_used;
    for (int i = 0; i < count; i++, stream->marks_used++)
        stream->marks[stream->marks_used].failure = &failures[i], stream->marks[stream->marks_used].origin = origin;
    return first;
}

void fz_launch(fz_run *run, int number, int64_t grid_x, int64_t grid_y, void **arguments, const char *sizes) {
    const fz_gpu_kernel *kernel = &fz_gpu_kernels[number];
    if (!grid_x || !grid_y) return;
    if ((uint64_t)grid_x > INT32_MAX || (uint64_t)grid_y > UINT16_MAX)
        fz_raise(run, FUSER_SIZE_ERROR, "kernel %s would need a grid of %lld by %lld, which is more than a GPU has", kernel->name,
                 (long long)grid_x, (long long)grid_y);
    if (run->stream->uses_graphs && put_off(&run->stream->replays, number, grid_x, grid_y, arguments, sizes)) return;
    raise_if(run, launch_the_rest(run));
    const cu_result result = driver_of(run)->cuLaunchKernel(run->model->device->kernels[number].function, grid_x, grid_y, 1, kernel->threads,
                                                            1, 1, kernel->shared_bytes, run->stream->handle, arguments, NULL);
    if (result) raise_if(run, report_for_kernel(driver_of(run), result, "launch", number, run->error));
}

/* ---- Memory ---- */

fz_storage *fz_new_storage(fz_run *run, int64_t bytes) {
    gpu_storage *whole = malloc(sizeof *whole);
    if (!whole) fz_raise_for_memory(run, sizeof *whole);
    *whole = (gpu_storage){{NULL, bytes, 1}, *access_of(run)};
    const cu_result result = allocate(&whole->access, &whole->storage.data, bytes, run->stream->handle);
    if (!result) return &whole->storage;
    free(whole);
    if (result == CU_OUT_OF_MEMORY)
        fz_raise(run, FUSER_MEMORY_ERROR, "there is no memory on cuda:%d for %lld more bytes", run->model->device->index, (long long)bytes);
    check(run, result, "allocate memory");
    return NULL;
}

fz_storage *fz_new_zeros(fz_run *run, int64_t bytes) {
    fz_storage *storage = fz_new_storage(run, bytes);
    const cu_result result = bytes ? access_of(run)->cu.cuMemsetD8Async(storage->data, 0, bytes, run->stream->handle) : 0;
    if (result) fz_free_storage(storage), check(run, result, "clear memory");
    return storage;
}

void fz_free_storage(fz_storage *storage) {
    const gpu_access *access = &((gpu_storage *)storage)->access;
    if (enter(access)) deallocate(access, storage->data), leave(access);
    free(storage);
}

void fz_check_memory(fz_run *run, const fuser_tensor *given, const char *start, int64_t bytes, const char *quoted) {
    int type = 0;
    if (!fz_is_on_host(given) && !is_reachable(driver_of(run), start, bytes))
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s is said to be on cuda:%d, but is not all in its memory", quoted, given->device.index);
    if (fz_is_on_host(given) && bytes && !driver_of(run)->cuPointerGetAttribute(&type, CU_MEMORY_TYPE, start) && type == CU_DEVICE_MEMORY)
        fz_raise(run, FUSER_USAGE_ERROR, "argument %s is said to be on cpu, but is in a GPU's memory", quoted);
}

int fz_download_result(fz_run *run, fuser_result *result, const char *data, int64_t bytes) {
    for (int i = 0; i < run->call->operand_count; i++)
        if (!fz_is_on_host(&run->call->operands[i])) return 0;
    gpu_storage *whole = malloc(sizeof *whole + FZ_ALIGNMENT + bytes);
    if (!whole) fz_raise_for_memory(run, bytes);
    char *after = (char *)(whole + 1);
    *whole = (gpu_storage){.storage = {after + (-(uintptr_t)after & (FZ_ALIGNMENT - 1)), bytes, 1}};
    result->owner = whole, result->tensor.device = (fuser_device){FUSER_CPU, 0};
    fz_copy_bytes(run, result->tensor.data = whole->storage.data, data, bytes);
    return 1;
}

/* ---- Copies. The driver tells from an address whether it is the host's. ---- */

void fz_copy_bytes(fz_run *run, char *to, const char *from, int64_t bytes) {
    raise_if(run, launch_the_rest(run));
    if (bytes) check(run, driver_of(run)->cuMemcpyAsync(to, from, bytes, run->stream->handle), "copy memory");
}

/* The host's side may be a local variable, which `fz_raise` would end. So the copy is waited for before anything else. */
static void copy_now(fz_run *run, void *to, const void *from, int64_t bytes) {
    fz_copy_bytes(run, to, from, bytes);
    check(run, driver_of(run)->cuStreamSynchronize(run->stream->handle), "finish the call's work");
}

void fz_upload(fz_run *run, char *to, const void *from, int64_t bytes) { copy_now(run, to, from, bytes); }

/* What is read decides what runs next, so it must not come from a kernel that has failed. */
void fz_download(fz_run *run, void *to, const char *from, int64_t bytes) {
    copy_now(run, to, from, bytes);
    if (run->stream->marks_used) fz_wait(run);
}

/* The kernel does the innermost loops, of which the last is over an element's bytes. */
static void copy_on_device(fz_run *run, char *to, const char *from, const fz_copy_loop *loops, int depth) {
    for (int64_t i = 0; depth > COPY_LOOPS && i < loops->count; i++)
        copy_on_device(run, to + i * loops->to, from + i * loops->from, loops + 1, depth - 1);
    if (depth > COPY_LOOPS) return;
    fz_copy_loop innermost_first[COPY_LOOPS];
    int64_t bytes = 1;
    void *no_scratch = NULL, *arguments[3 + 3 * COPY_LOOPS + 2] = {&to, &from, &bytes}, **next = arguments + 3;
    for (int i = 0; i < COPY_LOOPS; i++) {
        fz_copy_loop *loop = &innermost_first[i];
        *loop = i < depth ? loops[depth - 1 - i] : (fz_copy_loop){1, 0, 0};
        *next++ = &loop->count, *next++ = &loop->to, *next++ = &loop->from;
        bytes *= loop->count;
    }
    next[0] = next[1] = &no_scratch;
    fz_launch(run, 0, (bytes + COPY_BLOCK - 1) / COPY_BLOCK, 1, arguments, "888" "888888888888888888" "88");
}

/* Between the host and the device, the tensor on the device is one of ours, and has no negative stride. */
static void copy_through_the_host(fz_run *run, const fuser_tensor *to, const fuser_tensor *from) {
    const fuser_tensor *ours = fz_is_on_host(to) ? from : to;
    const int64_t bytes = fz_bytes(run, fz_itemsize(ours->dtype), ours->ndim, ours->shape, ours->strides);
    fuser_tensor packed = *ours;
    free(run->stream->packed);
    if (!(packed.data = run->stream->packed = malloc(bytes))) fz_raise_for_memory(run, bytes);
    if (ours == from) copy_now(run, packed.data, from->data, bytes), fz_copy_on_host(to, &packed);
    else fz_copy_on_host(&packed, from), copy_now(run, to->data, packed.data, bytes);
}

void fz_copy(fz_run *run, const fuser_tensor *to, const fuser_tensor *from) {
    fz_copy_loop loops[FZ_MOST_DIMENSIONS + 1];
    const int64_t itemsize = fz_itemsize(to->dtype);
    int depth = fz_copy_loops(to, from, loops);
    if (fz_is_on_host(to)) fz_wait(run); /* As on the CPU, a call that fails copies nothing back. */
    if (depth == 1 && loops->to == itemsize && loops->from == itemsize)
        return fz_copy_bytes(run, fz_data(to), fz_data(from), loops->count * itemsize);
    if (fz_is_on_host(to) || fz_is_on_host(from)) return copy_through_the_host(run, to, from);
    loops[depth++] = (fz_copy_loop){itemsize, 1, 1};
    copy_on_device(run, fz_data(to), fz_data(from), loops, depth);
}
