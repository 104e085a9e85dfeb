/* The CPU as a model's device: its build of the kernels, its memory, and copies. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE ((int64_t)2 << 20)

/* ---- Instruction sets. runtime/toolchain/c/processors.py has the flags that each is built with. ---- */

static int runs_here(const char *instruction_set) {
#ifdef __x86_64__
    __builtin_cpu_init();
    const int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(instruction_set, "avx2")) return has_avx2;
    if (!strcmp(instruction_set, "avx512"))
        return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
    return !strcmp(instruction_set, "baseline");
}

/* The widest that runs here, up to the one named. */
static const fz_build *build_up_to(const char *widest) {
    const fz_build *build = fz_builds;
    while (build[1].instruction_set && runs_here(build[1].instruction_set) && !(widest && !strcmp(widest, build->instruction_set)))
        build++;
    return build;
}

static const fz_build *usual_build(void) { return build_up_to(getenv("FUSER_INSTRUCTION_SET")); }

const char *fuser_instruction_set(void) { return usual_build()->instruction_set; }

const fz_kernel *fz_pytorchs_kernels;

void (*fuser_kernel(const char *instruction_set, int32_t number))(void) {
    int32_t count = 0;
    while (fz_for_pytorch[count]) count++;
    fz_pytorchs_kernels = build_up_to(instruction_set)->kernels;
    return 0 <= number && number < count ? fz_for_pytorch[number] : NULL;
}

/* ---- The device ---- */

fuser_status fz_open_device(fuser_model *model, const fuser_options *options, fuser_error *error) {
    for (int i = 0; i < fz_this_library.description.weight_count; i++) model->weights[i] = (char *)model->given[i].data;
    model->kernels = usual_build()->kernels;
    model->threads = options->threads ? options->threads : fz_usual_threads();
    model->team = fz_new_team();
    return model->team ? FUSER_OK : fz_report(error, FUSER_MEMORY_ERROR, "there is no memory left");
}

void fz_close_device(fuser_model *model) {
    if (model->team) fz_free_team(model->team);
}

fuser_device fz_device_of(const fuser_model *model) {
    (void)model;
    return (fuser_device){FUSER_CPU, 0};
}

void fz_begin(fz_run *run) {
    const int threads = run->call && run->call->threads ? run->call->threads : run->model->threads;
    run->crew = (fz_crew){run->model->team, fz_least(threads, FZ_MOST_THREADS), .workers = run->workers, .scratch = &run->scratch};
}

void fz_end(fz_run *run) { fz_dismiss(&run->crew); }

/* These have work to do only on a GPU. */
void fz_wait(fz_run *run) { (void)run; }

void fz_check_memory(fz_run *run, const fuser_tensor *given, const char *start, int64_t bytes, const char *quoted) {
    (void)run, (void)given, (void)start, (void)bytes, (void)quoted;
}

int fz_download_result(fz_run *run, fuser_result *result, const char *data, int64_t bytes) {
    (void)run, (void)result, (void)data, (void)bytes;
    return 0;
}

/* ---- Memory ---- */

/* Faulting large memory in 4 KB at a time takes several times as long as filling it, so it asks for huge pages. */
fz_storage *fz_new_storage(fz_run *run, int64_t bytes) {
    const uintptr_t alignment = bytes < HUGE_PAGE ? FZ_ALIGNMENT : HUGE_PAGE;
    fz_storage *storage = bytes < INT64_MAX / 2 ? malloc(sizeof *storage + alignment + bytes) : NULL;
    if (!storage) fz_raise_for_memory(run, bytes);
    char *after = (char *)(storage + 1);
    *storage = (fz_storage){after + (-(uintptr_t)after & (alignment - 1)), bytes, 1};
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(storage->data, bytes & -HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return storage;
}

/* The system gives such memory a page at a time, so a cache takes only as much as has been filled. */
fz_storage *fz_new_zeros(fz_run *run, int64_t bytes) {
    fz_storage *storage = calloc(1, sizeof *storage + FZ_ALIGNMENT + bytes);
    if (!storage) fz_raise_for_memory(run, bytes);
    char *after = (char *)(storage + 1);
    *storage = (fz_storage){after + (-(uintptr_t)after & (FZ_ALIGNMENT - 1)), bytes, 1};
    return storage;
}

void fz_free_storage(fz_storage *storage) { free(storage); }

#define LEVELS(scratch) (int)(sizeof scratch->levels / sizeof *scratch->levels)

void *fz_borrow(fz_scratch *scratch, int64_t bytes) {
    if (!scratch) return malloc(bytes);
    const int depth = scratch->depth;
    if (depth < LEVELS(scratch) && scratch->levels[depth].bytes < bytes) {
        free(scratch->levels[depth].memory);
        scratch->levels[depth].memory = malloc(bytes);
        scratch->levels[depth].bytes = scratch->levels[depth].memory ? bytes : 0;
    }
    void *memory = depth < LEVELS(scratch) ? scratch->levels[depth].memory : malloc(bytes);
    scratch->depth += memory != NULL;
    return memory;
}

void fz_give_back(fz_scratch *scratch, void *memory) {
    if (!scratch || --scratch->depth >= LEVELS(scratch)) free(memory);
}

void fz_free_scratch(fz_scratch *scratch) {
    for (int level = 0; level < LEVELS(scratch); level++) free(scratch->levels[level].memory);
    *scratch = (fz_scratch){0};
}

/* ---- Copies ---- */

void fz_copy_bytes(fz_run *run, char *to, const char *from, int64_t bytes) {
    (void)run;
    if (bytes) memcpy(to, from, bytes);
}

void fz_upload(fz_run *run, char *to, const void *from, int64_t bytes) { fz_copy_bytes(run, to, from, bytes); }
void fz_download(fz_run *run, void *to, const char *from, int64_t bytes) { fz_copy_bytes(run, to, from, bytes); }

void fz_copy(fz_run *run, const fuser_tensor *to, const fuser_tensor *from) {
    (void)run;
    fz_copy_on_host(to, from);
}
