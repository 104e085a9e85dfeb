/* Share tasks among the threads of PyTorch's own OpenMP runtime, whose entry points the loader hands over.
 *
 * In an exported model's library, runtime/native/include/kernel.h takes this file's place. */

typedef int fz_threads;
typedef void fz_scratch; /* Here it is the C library that keeps freed memory. */
typedef int (*fz_tasks)(fz_scratch *scratch, const void *arguments, int64_t begin, int64_t end);
typedef struct { fz_tasks run; const void *arguments; int64_t count; int status; } fz_job;

static void (*fz_start_team)(void (*)(void *), void *, unsigned, unsigned);
static int (*fz_member)(void), (*fz_team_size)(void);

void fuser_use_openmp(void *parallel, void *thread_num, void *num_threads) {
    fz_start_team = parallel, fz_member = thread_num, fz_team_size = num_threads;
}

static void fz_take_share(void *shared) {
    fz_job *job = shared;
    int64_t member = fz_member(), size = fz_team_size();
    int64_t begin = job->count * member / size, end = job->count * (member + 1) / size;
    int status = begin < end ? job->run(0, job->arguments, begin, end) : 0;
    if (status) __atomic_fetch_or(&job->status, status, __ATOMIC_RELAXED);
}

/* Waking the team takes a few microseconds, which is about what this many elements take. A team of another size than
   PyTorch's would make the runtime start and stop threads, so it is all of them or one. */
static int fz_parallel(fz_threads threads, int64_t count, int64_t elements, fz_tasks run, const void *arguments) {
    if (count == 0) return 0;
    if (threads < 2 || count < 2 || elements < 16384 || !fz_start_team) return run(0, arguments, 0, count);
    fz_job job = {run, arguments, count, 0};
    fz_start_team(fz_take_share, &job, threads, 0);
    return job.status;
}

static inline void *fz_borrow(fz_scratch *scratch, int64_t bytes) { return __builtin_malloc(bytes); }

static inline void fz_give_back(fz_scratch *scratch, void *memory) { __builtin_free(memory); }
