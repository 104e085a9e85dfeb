/* Uses the library of test_interface.py's model as a program in C would: `driver SCENARIO [COUNT]`, in its folder.
 * It prints nothing unless a check fails. */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fuser.h"

#define CHECK(condition) \
    do if (!(condition)) printf("line %d: %s (%s)\n", __LINE__, #condition, error.message), fflush(stdout), _exit(1); while (0)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(error.message, words))
#define SIZES(...) ((int64_t[]){__VA_ARGS__})

enum { LOOKUP, GROW, ADD_TO, HALVE };
enum { IDS = 8, WIDTH = 64, MOST_ROWS = 512 };

static const fuser_dtype INT64 = {FUSER_INT, 64, 1}, FLOAT32 = {FUSER_FLOAT, 32, 1};
static _Thread_local fuser_error error;
static float expected[IDS][WIDTH];
static fuser_model *model;
static fuser_instance *instance;
static long count;

#ifdef WATCH_MALLOC /* The sanitizers have their own. */
static long allocations, refused_allocation = -1;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
static int may_allocate(void) { return __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED) != refused_allocation; }
void *malloc(size_t bytes) { return may_allocate() ? __libc_malloc(bytes) : NULL; }
void *calloc(size_t items, size_t bytes) { return may_allocate() ? __libc_calloc(items, bytes) : NULL; }
#endif

static fuser_tensor vector(void *data, fuser_dtype dtype, int64_t *length) {
    return (fuser_tensor){.data = data, .ndim = 1, .dtype = dtype, .shape = length};
}

static fuser_status run(fuser_instance *on, int entry, int operands, const fuser_tensor *given, fuser_result **result) {
    fuser_call call = {.entry = entry, .operand_count = operands, .operands = given, .results = result, .result_count = 1};
    const fuser_status status = fuser_run(on, &call, &error);
    CHECK(status == FUSER_OK || *result == NULL);
    return status;
}

static fuser_status look_up(fuser_instance *on, int64_t rows, int first) {
    int64_t ids[MOST_ROWS];
    for (int row = 0; row < rows; row++) ids[row] = (first + 3 * row) % IDS;
    fuser_tensor operand = vector(ids, INT64, &rows);
    fuser_result *result;
    const fuser_status status = run(on, LOOKUP, 1, &operand, &result);
    if (status) return status;
    CHECK(result->tensor.ndim == 2 && result->tensor.shape[0] == rows && result->tensor.strides[0] == WIDTH);
    for (int row = 0; row < rows; row++)
        CHECK(!memcmp((float *)result->tensor.data + row * WIDTH, expected[ids[row]], sizeof *expected));
    result->release(result);
    return FUSER_OK;
}

/* It adds 1 to the state, and returns `length` copies of that. */
static fuser_status grow(fuser_instance *on, int64_t length, float *calls) {
    fuser_result *result;
    const fuser_status status = run(on, GROW, 1, &(fuser_tensor){.data = &length, .dtype = INT64}, &result);
    if (!status) *calls = ((float *)result->tensor.data)[length - 1], result->release(result);
    return status;
}

static fuser_status open_with(const char *path, int threads, fuser_model **opened) {
    return fuser_open(&(fuser_options){.version = FUSER_VERSION, .threads = threads, .weights_path = path}, opened, &error);
}

static int thread_count(void) {
    DIR *folder = opendir("/proc/self/task");
    int found = 0;
    for (struct dirent *each; (each = readdir(folder));) found += each->d_name[0] != '.';
    return closedir(folder), found;
}

static long resident_pages(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1);
    return fclose(file), pages;
}

static void bad_input(void) {
    int64_t ids[4] = {1, 2, 3, 4};
    fuser_result *result;
    const fuser_tensor good = vector(ids, INT64, SIZES(4));
    fuser_tensor bad;
#define REFUSED(change, status, words) bad = good, bad.change; FAILS(run(instance, LOOKUP, 1, &bad, &result), status, words)
    REFUSED(data = NULL, FUSER_USAGE_ERROR, "'ids' has elements, but its data is NULL");
    REFUSED(shape = NULL, FUSER_USAGE_ERROR, "the shape of argument 'ids' is NULL");
    REFUSED(ndim = -1, FUSER_USAGE_ERROR, "has -1 dimensions");
    REFUSED(ndim = 1 << 30, FUSER_USAGE_ERROR, "dimensions; expected 1");
    REFUSED(ndim = 0, FUSER_USAGE_ERROR, "has shape []; expected 1 dimensions");
    REFUSED(shape = SIZES(-4), FUSER_SIZE_ERROR, "no negative size");
    REFUSED(shape = SIZES(INT64_MAX), FUSER_SIZE_ERROR, "cannot be counted");
    REFUSED(shape = SIZES(MOST_ROWS + 1), FUSER_SIZE_ERROR, "rows is 513, but must be at most 512");
    REFUSED(strides = SIZES(INT64_MAX / 8), FUSER_USAGE_ERROR, "lead outside memory");
    REFUSED(strides = SIZES(-((int64_t)1 << 56)), FUSER_USAGE_ERROR, "lead outside memory");
    REFUSED(byte_offset = UINT64_MAX, FUSER_USAGE_ERROR, "lead outside memory");
    REFUSED(dtype = FLOAT32, FUSER_USAGE_ERROR, "has dtype torch.float32; expected torch.int64");
    REFUSED(dtype.lanes = 0, FUSER_USAGE_ERROR, "has dtype {code 0, 64 bits, 0 lanes}");
    REFUSED(device.type = FUSER_CUDA, FUSER_USAGE_ERROR, "is on cuda:0; expected cpu");
    FAILS(run(instance, LOOKUP, 0, NULL, &result), FUSER_USAGE_ERROR, "takes 1 arguments (ids), but was given 0");
    FAILS(run(instance, LOOKUP, 1, NULL, &result), FUSER_USAGE_ERROR, "operands are NULL");
    FAILS(run(instance, 9, 1, &good, &result), FUSER_USAGE_ERROR, "no entry point 9");
    FAILS(run(NULL, LOOKUP, 1, &good, &result), FUSER_USAGE_ERROR, "NULL");
    FAILS(run(instance, GROW, 1, &good, &result), FUSER_USAGE_ERROR, "expected an int of 64 bits");
    FAILS(fuser_run(instance, &(fuser_call){LOOKUP, 1, &good, NULL, 1}, &error), FUSER_USAGE_ERROR, "room for 0 results");
    CHECK(fuser_run(instance, NULL, NULL) == FUSER_USAGE_ERROR);

    ids[2] = IDS;
    FAILS(run(instance, LOOKUP, 1, &good, &result), FUSER_INDEX_ERROR, "out of");
    CHECK(strstr(error.origin, "while fuser ran"));
    CHECK(look_up(instance, 5, 0) == FUSER_OK);

    float calls;
    FAILS(grow(instance, (int64_t)1 << 55, &calls), FUSER_MEMORY_ERROR, "no memory");
    FAILS(grow(instance, INT64_MAX / 2, &calls), FUSER_SIZE_ERROR, "64 bits");
    CHECK(grow(instance, 3, &calls) == FUSER_OK && calls == 1);

    float numbers[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    fuser_tensor pair[2] = {vector(numbers, FLOAT32, SIZES(4)), vector(numbers + 3, FLOAT32, SIZES(4))};
    FAILS(run(instance, ADD_TO, 2, pair, &result), FUSER_USAGE_ERROR, "'x' is written, so it cannot share memory with 'y'");
    pair[0].strides = SIZES(0);
    FAILS(run(instance, ADD_TO, 2, pair, &result), FUSER_USAGE_ERROR, "its elements cannot share memory");
    CHECK(numbers[0] == 1);
}

static void layouts_and_state(void) {
    float x[8] = {1, 2, 3, 4, 5, 6, 7, 8}, calls;
    _Alignas(4) char y[17];
    memcpy(y + 1, (float[]){10, 20, 30, 40}, 16);
    fuser_tensor pair[2] = {vector(x + 7, FLOAT32, SIZES(4)), vector(y, FLOAT32, SIZES(4))};
    pair[0].strides = SIZES(-2), pair[1].byte_offset = 1;
    fuser_result *result, *outlives;
    CHECK(run(instance, ADD_TO, 2, pair, &outlives) == FUSER_OK);
    CHECK(!memcmp(x, (float[]){1, 42, 3, 34, 5, 26, 7, 18}, sizeof x));

    for (int64_t rounds = 0; rounds < 4; rounds++) {
        fuser_tensor given[2] = {{.data = &rounds, .dtype = INT64}, vector(x, FLOAT32, SIZES(4))};
        CHECK(run(instance, HALVE, 2, given, &result) == FUSER_OK && result->tensor.data != x);
        CHECK(((float *)result->tensor.data)[1] == 42.0f / (1 << rounds));
        result->release(result);
    }

    fuser_model *other;
    fuser_instance *first, *copy;
    CHECK(open_with("model.weights", 1, &other) == FUSER_OK && fuser_new_instance(other, NULL, &first, &error) == FUSER_OK);
    FAILS(fuser_new_instance(other, instance, &copy, &error), FUSER_USAGE_ERROR, "another model");
    CHECK(grow(first, 1, &calls) == FUSER_OK && fuser_new_instance(other, first, &copy, &error) == FUSER_OK);
    fuser_close(other); /* Its instances keep it. */
    CHECK(grow(first, 1, &calls) == FUSER_OK && grow(first, 1, &calls) == FUSER_OK && calls == 3);
    fuser_free_instance(first);
    CHECK(grow(copy, 1, &calls) == FUSER_OK && calls == 2 && look_up(copy, MOST_ROWS, 1) == FUSER_OK);
    fuser_free_instance(copy);

    fuser_free_instance(instance), fuser_close(model), instance = NULL, model = NULL;
    CHECK(*(float *)outlives->tensor.data == 120);
    outlives->release(outlives);
}

static void damaged_files(void) {
    static char whole[1 << 16];
    FILE *file = fopen("model.weights", "rb");
    const long size = fread(whole, 1, sizeof whole, file);
    char path[] = "damaged-XXXXXX";
    const int damaged = mkstemp(path);
    fuser_model *opened;
    fclose(file);
    for (long place = 0; place < size; place += place < 128 ? 1 : 997) {
        whole[place] ^= 4;
        CHECK(pwrite(damaged, whole, size, 0) == size);
        whole[place] ^= 4;
        FAILS(open_with(path, 1, &opened), FUSER_USAGE_ERROR, "damaged");
        CHECK(opened == NULL && pwrite(damaged, whole, size, 0) == size && ftruncate(damaged, place) == 0);
        FAILS(open_with(path, 1, &opened), FUSER_USAGE_ERROR, place ? "damaged" : "empty");
    }
    unlink(path);
    FAILS(open_with(path, 1, &opened), FUSER_USAGE_ERROR, "there is no such file");
    FAILS(open_with(".", 1, &opened), FUSER_USAGE_ERROR, "it is not a file");
    FAILS(open_with(NULL, 1, &opened), FUSER_USAGE_ERROR, "one of 'weights_path' and 'weights'");
    FAILS(open_with("model.weights", -1, &opened), FUSER_USAGE_ERROR, "-1 threads");
    FAILS(fuser_open(&(fuser_options){0}, &opened, &error), FUSER_USAGE_ERROR, "version is 0");
    const fuser_weight none[8] = {{0}};
    FAILS(fuser_open(&(fuser_options){FUSER_VERSION, .weights = none}, &opened, &error), FUSER_USAGE_ERROR, "has 0 bytes");
    CHECK(look_up(instance, 9, 0) == FUSER_OK);
}

#ifdef WATCH_MALLOC
static void allocations_of_a_call(void) {
    fuser_model *alone;
    fuser_instance *its;
    int failures = 0;
    for (long spared = 0;; spared++) { /* Each allocation from opening to the first result is refused in turn. */
        refused_allocation = allocations + spared;
        fuser_status status = open_with("model.weights", 1, &alone);
        if (status) CHECK(status == FUSER_MEMORY_ERROR && open_with("model.weights", 1, &alone) == FUSER_OK);
        failures += status != FUSER_OK;
        status = fuser_new_instance(alone, NULL, &its, &error);
        if (status) CHECK(status == FUSER_MEMORY_ERROR && fuser_new_instance(alone, NULL, &its, &error) == FUSER_OK);
        failures += status != FUSER_OK;
        status = look_up(its, MOST_ROWS, 0);
        if (status) CHECK(status == FUSER_MEMORY_ERROR && look_up(its, MOST_ROWS, 0) == FUSER_OK);
        failures += status != FUSER_OK;
        if (allocations <= refused_allocation) break;
        fuser_free_instance(its), fuser_close(alone);
    }
    refused_allocation = -1;
    CHECK(failures >= 10);
    for (int rows = 2; rows < MOST_ROWS; rows *= 2) CHECK(look_up(its, rows, 0) == FUSER_OK);
    const long before = allocations;
    for (int rows = 2; rows <= MOST_ROWS; rows *= 2) CHECK(look_up(its, rows, 0) == FUSER_OK);
    CHECK(allocations - before == 2 * 9); /* a result's record and its data */
}
#endif

static void *call_often(void *number) {
    for (long i = 0; i < count / 8; i++)
        CHECK(look_up(instance, i % 16 ? 2 + i % 40 : MOST_ROWS, (intptr_t)number + i % IDS) == FUSER_OK);
    return NULL;
}

static void eight_callers(void) {
    pthread_t callers[8];
    for (intptr_t i = 0; i < 8; i++) CHECK(pthread_create(&callers[i], NULL, call_often, (void *)i) == 0);
    for (int i = 0; i < 8; i++) pthread_join(callers[i], NULL);
}

static void flat_memory(void) {
    const long calls = count;
    count = calls / 5, eight_callers();
    const long warm = resident_pages();
    count = calls, eight_callers();
    CHECK((resident_pages() - warm) * sysconf(_SC_PAGESIZE) < 4 << 20); /* 48 bytes lost in each call would be more. */
}

static void workers(void) {
    const int before = thread_count();
    CHECK(look_up(instance, 2, 0) == FUSER_OK && thread_count() == before);
    CHECK(look_up(instance, MOST_ROWS, 0) == FUSER_OK && thread_count() == before + 3);
    usleep(20000); /* They are asleep by now. */
    CHECK(look_up(instance, MOST_ROWS, 1) == FUSER_OK && thread_count() == before + 3);
}

static void forks(void) {
    pthread_t busy;
    CHECK(look_up(instance, MOST_ROWS, 0) == FUSER_OK && pthread_create(&busy, NULL, call_often, NULL) == 0);
    for (int round = 0, status; round < 8; round++) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            CHECK(look_up(instance, MOST_ROWS, round) == FUSER_OK && thread_count() == 4);
            fuser_free_instance(instance), fuser_close(model);
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    pthread_join(busy, NULL);
}

int main(int argc, char **argv) {
#define SCENARIO(name) {#name, name}
    static const struct { const char *name; void (*run)(void); } scenarios[] = {
        SCENARIO(bad_input), SCENARIO(layouts_and_state), SCENARIO(damaged_files), SCENARIO(eight_callers),
        SCENARIO(flat_memory), SCENARIO(workers), SCENARIO(forks),
#ifdef WATCH_MALLOC
        SCENARIO(allocations_of_a_call),
#endif
    };
    FILE *file = fopen("expected", "rb");
    CHECK(fread(expected, sizeof expected, 1, file) == 1 && fclose(file) == 0);
    CHECK(open_with("model.weights", 4, &model) == FUSER_OK && fuser_new_instance(model, NULL, &instance, &error) == FUSER_OK);
    count = argc > 2 ? atol(argv[2]) : 0;
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++)
        if (!strcmp(argv[1], scenarios[i].name)) {
            scenarios[i].run();
            fuser_free_instance(instance), fuser_close(model);
            return 0;
        }
    return 2;
}
