/* The functions of fuser.h. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define LIBRARY (&fz_this_library)
#define WEIGHT_COUNT (LIBRARY->description.weight_count)

struct fuser_instance {
    fuser_model *model;
    fz_storage **state; /* for each weight: its copy, if it is the first that is that memory */
    char *weights[];
};

const fuser_description *fuser_describe(void) { return &LIBRARY->description; }

static fuser_status no_memory(fuser_error *error) {
    return fz_report(error, FUSER_MEMORY_ERROR, "there is no memory left");
}

/* ---- Runs. The list of them takes no lock, and only grows. In a forked child, other threads' runs stay busy. ---- */

static fz_run *take_run(fuser_model *model) {
    for (fz_run *run = __atomic_load_n(&model->runs, __ATOMIC_ACQUIRE); run; run = run->next)
        if (!__atomic_load_n(&run->is_busy, __ATOMIC_RELAXED) && !__atomic_exchange_n(&run->is_busy, 1, __ATOMIC_ACQUIRE))
            return run;
    fz_run *run = calloc(1, sizeof *run + (LIBRARY->arena_count + LIBRARY->cell_count) * sizeof(fz_storage *));
    if (!run) return NULL;
    run->model = model, run->kernels = model->kernels, run->is_busy = 1;
    run->arenas = (fz_storage **)(run + 1), run->cells = run->arenas + LIBRARY->arena_count;
    run->next = __atomic_load_n(&model->runs, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(&model->runs, &run->next, run, 1, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) continue;
    return run;
}

static void free_memory_of(fz_run *run) {
    for (int i = 0; i < LIBRARY->arena_count + LIBRARY->cell_count; i++) fz_drop(run->arenas[i]), run->arenas[i] = NULL;
    fz_free_scratch(&run->scratch);
}

static __attribute__((noinline)) void attempt(fz_run *run, void (*work)(fz_run *, void *), void *subject) {
    if (_setjmp(run->escape)) return;
    fz_begin(run);
    work(run, subject);
}

static fuser_status with_a_run(fuser_model *model, fuser_call *call, fuser_error *error, void (*work)(fz_run *, void *),
                               void *subject) {
    fz_run *run = take_run(model);
    if (!run) return no_memory(error);
    run->call = call, run->error = error, run->status = FUSER_OK, run->draws = 0;
    attempt(run, work, subject);
    fz_end(run);
    const fuser_status status = run->status;
    for (int i = 0; status && call && i < call->result_count; i++)
        if (call->results[i]) call->results[i]->release(call->results[i]), call->results[i] = NULL;
    if (status == FUSER_MEMORY_ERROR) free_memory_of(run);
    __atomic_store_n(&run->is_busy, 0, __ATOMIC_RELEASE);
    return status;
}

/* ---- Models ---- */

static void let_go_of(fuser_model *model) {
    if (!model || __atomic_sub_fetch(&model->holders, 1, __ATOMIC_ACQ_REL)) return;
    for (fz_run *run = model->runs, *next; run; run = next) {
        next = run->next;
        if (!run->is_busy) free_memory_of(run), free(run);
    }
    fz_drop(model->folded);
    fz_close_device(model);
    if (model->file) munmap(model->file, model->file_bytes);
    free(model);
}

static void fold(fz_run *run, void *unused) {
    (void)unused;
    run->model->folded = fz_new_storage(run, LIBRARY->folded_bytes);
    run->weights = run->model->weights, run->folded = run->model->folded->data;
    LIBRARY->fold(run);
}

fuser_status fuser_open(const fuser_options *options, fuser_model **opened, fuser_error *error) {
    if (opened) *opened = NULL;
    if (!options || !opened) return fz_report(error, FUSER_USAGE_ERROR, "fuser_open was given NULL");
    if (options->version != FUSER_VERSION)
        return fz_report(error, FUSER_USAGE_ERROR, "the options' version is %d; expected FUSER_VERSION, which is %d",
                         options->version, FUSER_VERSION);
    if (options->threads < 0)
        return fz_report(error, FUSER_USAGE_ERROR, "the options ask for %d threads; expected 0 or more", options->threads);
    if (LIBRARY->obstacle) return fz_report(error, FUSER_UNSUPPORTED_ERROR, "%s", LIBRARY->obstacle);
    fuser_model *model = calloc(1, sizeof *model + WEIGHT_COUNT * (sizeof *model->given + sizeof *model->weights));
    if (!model) return no_memory(error);
    model->holders = 1;
    model->given = (fuser_weight *)(model + 1), model->weights = (char **)(model->given + WEIGHT_COUNT);
    fuser_status status = fz_find_weights(model, options, error);
    if (!status) status = fz_open_device(model, options, error);
    if (!status) status = with_a_run(model, NULL, error, fold, NULL);
    if (status) return let_go_of(model), status;
    free_memory_of(model->runs);
    *opened = model;
    return FUSER_OK;
}

void fuser_close(fuser_model *model) { let_go_of(model); }

/* ---- Instances ---- */

static void free_instance(fuser_instance *instance) {
    if (!instance) return;
    for (int i = 0; i < WEIGHT_COUNT; i++) fz_drop(instance->state[i]);
    let_go_of(instance->model);
    free(instance);
}

/* The instance starts with the original's addresses. A model has none for blank state. */
static void copy_state(fz_run *run, void *subject) {
    fuser_instance *instance = subject;
    for (int i = 0; i < WEIGHT_COUNT; i++) {
        const fz_weight *weight = &LIBRARY->weights[i];
        if (weight->state == i && !instance->weights[i]) {
            instance->state[i] = fz_new_zeros(run, weight->bytes);
        } else if (weight->state == i) {
            instance->state[i] = fz_new_storage(run, weight->bytes);
            fz_copy_bytes(run, instance->state[i]->data, instance->weights[i], weight->bytes);
            fz_forget_weight(run, i);
        }
        if (weight->state >= 0) instance->weights[i] = instance->state[weight->state]->data;
    }
}

fuser_status fuser_new_instance(fuser_model *model, const fuser_instance *original, fuser_instance **made,
                                fuser_error *error) {
    if (made) *made = NULL;
    if (!model || !made) return fz_report(error, FUSER_USAGE_ERROR, "fuser_new_instance was given NULL");
    if (original && original->model != model)
        return fz_report(error, FUSER_USAGE_ERROR, "the original is an instance of another model");
    fuser_instance *instance = calloc(1, sizeof *instance + WEIGHT_COUNT * (sizeof(char *) + sizeof(fz_storage *)));
    if (!instance) return no_memory(error);
    __atomic_add_fetch(&model->holders, 1, __ATOMIC_RELAXED);
    instance->model = model, instance->state = (fz_storage **)(instance->weights + WEIGHT_COUNT);
    memcpy(instance->weights, original ? original->weights : model->weights, WEIGHT_COUNT * sizeof(char *));
    const fuser_status status = with_a_run(model, NULL, error, copy_state, instance);
    if (status) free_instance(instance);
    else *made = instance;
    return status;
}

void fuser_free_instance(fuser_instance *instance) { free_instance(instance); }

void *fuser_state(fuser_instance *instance, int32_t weight) {
    const int is_state = instance && 0 <= weight && weight < WEIGHT_COUNT && LIBRARY->weights[weight].state >= 0;
    return is_state ? instance->weights[weight] : NULL;
}

/* ---- Calls ---- */

/* SplitMix64's finaliser, by Steele, Lea and Flood. */
static uint64_t mixed(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

/* Nothing is kept between calls, which a forked child would then repeat. */
static uint64_t fresh_seed(void) {
    uint64_t seed;
    if (getentropy(&seed, sizeof seed) == 0) return seed;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return mixed(mixed(getpid() ^ (uintptr_t)&now) + now.tv_sec * 1000000000ull + now.tv_nsec);
}

char *fz_draw_seed(fz_run *run, int cell) {
    if (!run->draws) run->seed = run->call->seed ? (uint64_t)*run->call->seed : fresh_seed();
    const uint64_t seed = run->draws ? mixed(run->seed + run->draws * 0x9e3779b97f4a7c15) : run->seed;
    char *data = fz_cell(run, cell, sizeof seed);
    fz_upload(run, data, &seed, sizeof seed);
    run->draws++;
    return data;
}

static void run_entry(fz_run *run, void *subject) {
    const fuser_instance *instance = subject;
    const int entry = run->call->entry;
    run->weights = instance->weights, run->folded = run->model->folded->data;
    fz_check_operands(run, &LIBRARY->description.entries[entry], &LIBRARY->entries[entry]);
    LIBRARY->entries[entry].run(run);
}

fuser_status fuser_run(fuser_instance *instance, fuser_call *call, fuser_error *error) {
    const fuser_description *description = &LIBRARY->description;
    if (call) call->case_taken = -1;
    for (int i = 0; call && call->results && i < call->result_count; i++) call->results[i] = NULL;
    if (!instance || !call) return fz_report(error, FUSER_USAGE_ERROR, "fuser_run was given NULL");
    if (call->entry < 0 || call->entry >= description->entry_count)
        return fz_report(error, FUSER_USAGE_ERROR, "there is no entry point %d; the model has %d", call->entry,
                         description->entry_count);
    const int results = description->entries[call->entry].result_count;
    if (call->result_count < results || (call->result_count && !call->results))
        return fz_report(error, FUSER_USAGE_ERROR, "the call has room for %d results; expected at least %d",
                         call->results ? call->result_count : 0, results);
    if (call->threads < 0)
        return fz_report(error, FUSER_USAGE_ERROR, "the call asks for %d threads; expected 0 or more", call->threads);
    return with_a_run(instance->model, call, error, run_entry, instance);
}
