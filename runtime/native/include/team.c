/* A model's threads.
 *
 * A call hires idle workers at its first large kernel, and keeps them to its end. Calls that run at once share the
 * threads equally, so with as many callers as threads, each works alone. For each kernel, the caller posts a share of
 * the tasks to each worker, does its own, and then takes back any share that has not been started. So a worker that is
 * asleep, or has lost its core, delays nobody, and a wake-up that is missed costs only time. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Handing a share over and back takes about half a microsecond, and moving its data between caches takes more. */
#define LEAST_SHARE 4096 /* elements */
#define LEAST_FOR_OPENMP 16384 /* as in fuser/targets/c/include/threads.h */
/* How long a worker spins before it sleeps. Waking it takes some 50 microseconds. */
#define SPIN_IN_A_CALL 2000000 /* nanoseconds */
#define SPIN_BETWEEN_CALLS 300000
#define LEAST_PACED 8 /* tasks for each thread. With fewer, shares are equal, and their times say little. */
#define PACING 0.25f  /* how much of a lead goes into the next share */
#define PAUSES_PER_YIELD 512
#define STACK_BYTES (8 << 20)

#define LOAD(place, order) __atomic_load_n(&(place), __ATOMIC_##order)
#define STORE(place, value, order) __atomic_store_n(&(place), value, __ATOMIC_##order)

enum { IDLE, POSTED, RUNNING, LEAVING };

typedef struct fz_worker {
    int state, is_asleep, status; /* These and the share are one cache line, which is all that a hand-over moves. */
    fz_tasks run;
    const void *arguments;
    int64_t begin, end, finished_at;
    _Alignas(128) int is_hired;
    float pace; /* its share, where the caller's is 1 */
    _Alignas(128) fz_scratch scratch;
    fz_team *team;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
} fz_worker;

struct fz_team {
    int calls; /* that have wanted workers, and are still running */
    int count, is_full; /* full, once the system has refused a thread */
    fz_worker *workers[FZ_MOST_THREADS];
    fz_team *next;
};

static int change_state(fz_worker *worker, int from, int to) {
    return __atomic_compare_exchange_n(&worker->state, &from, to, 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

/* Every so often it yields, since the thread that is awaited may need this very core. Returns whether it did. */
static int spin(unsigned *pauses) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    return ++*pauses % PAUSES_PER_YIELD == 0 && (sched_yield(), 1);
}

/* ---- Workers ---- */

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static void sleep_until_woken(fz_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    STORE(worker->is_asleep, 1, SEQ_CST);
    while (LOAD(worker->is_asleep, RELAXED) && LOAD(worker->state, SEQ_CST) == IDLE)
        pthread_cond_wait(&worker->woken, &worker->lock);
    STORE(worker->is_asleep, 0, RELAXED);
    pthread_mutex_unlock(&worker->lock);
}

static void wake(fz_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    STORE(worker->is_asleep, 0, RELAXED);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->woken);
}

static int64_t patience(fz_worker *worker) {
    if (LOAD(worker->is_hired, RELAXED)) return SPIN_IN_A_CALL;
    const int callers_fill_the_cores = LOAD(worker->team->calls, RELAXED) > LOAD(worker->team->count, RELAXED);
    return callers_fill_the_cores ? 0 : SPIN_BETWEEN_CALLS;
}

static int next_order(fz_worker *worker) {
    int64_t since = 0;
    int state;
    for (unsigned pauses = 0; (state = LOAD(worker->state, RELAXED)) == IDLE;) {
        if (!spin(&pauses)) continue;
        if (!since) since = nanoseconds();
        if (nanoseconds() - since >= patience(worker)) sleep_until_woken(worker), since = 0;
    }
    return state;
}

static void *work(void *subject) {
    fz_worker *worker = subject;
    while (next_order(worker) != LEAVING)
        if (change_state(worker, POSTED, RUNNING)) {
            worker->status = worker->run(&worker->scratch, worker->arguments, worker->begin, worker->end);
            worker->finished_at = nanoseconds();
            STORE(worker->state, IDLE, RELEASE);
        }
    return NULL;
}

/* It takes no signal that is meant for the process. */
static fz_worker *new_worker(fz_team *team) {
    fz_worker *worker = aligned_alloc(_Alignof(fz_worker), sizeof *worker);
    if (!worker) return NULL;
    *worker = (fz_worker){.pace = 1, .team = team, .lock = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};
    pthread_attr_t attributes;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failed = pthread_create(&worker->thread, &attributes, work, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return failed ? free(worker), NULL : worker;
}

/* ---- Teams ---- */

static pthread_mutex_t teams_lock = PTHREAD_MUTEX_INITIALIZER; /* for the list, and for adding to a team */
static fz_team *teams;

static void lock_teams(void) { pthread_mutex_lock(&teams_lock); }
static void unlock_teams(void) { pthread_mutex_unlock(&teams_lock); }

/* A forked child has none of the workers. Their memory may be half written, so it is left where it is. */
static void forget_workers(void) {
    for (fz_team *team = teams; team; team = team->next) team->calls = team->count = team->is_full = 0;
    unlock_teams();
}

static __attribute__((constructor)) void watch_for_forks(void) { pthread_atfork(lock_teams, unlock_teams, forget_workers); }

fz_team *fz_new_team(void) {
    fz_team *team = calloc(1, sizeof *team);
    lock_teams();
    if (team) team->next = teams, teams = team;
    unlock_teams();
    return team;
}

void fz_free_team(fz_team *team) {
    lock_teams();
    fz_team **link = &teams;
    while (*link != team) link = &(*link)->next;
    *link = team->next;
    unlock_teams();
    for (int i = 0; i < team->count; i++) STORE(team->workers[i]->state, LEAVING, SEQ_CST), wake(team->workers[i]);
    for (int i = 0; i < team->count; i++) {
        pthread_join(team->workers[i]->thread, NULL);
        fz_free_scratch(&team->workers[i]->scratch);
        free(team->workers[i]);
    }
    free(team);
}

static void grow(fz_team *team, int count) {
    lock_teams();
    while (team->count < count && !team->is_full)
        if ((team->workers[team->count] = new_worker(team))) STORE(team->count, team->count + 1, RELEASE);
        else STORE(team->is_full, 1, RELAXED);
    unlock_teams();
}

/* ---- Crews ---- */

static void keep_only(fz_crew *crew, int count) {
    while (crew->hired > count) STORE(crew->workers[--crew->hired]->is_hired, 0, RELEASE);
}

/* Hires or releases workers, until the crew has this call's part of the team. */
static void adjust(fz_crew *crew) {
    fz_team *team = crew->team;
    if (!crew->is_counted) __atomic_add_fetch(&team->calls, crew->is_counted = 1, __ATOMIC_RELAXED);
    const int wanted = fz_greatest(crew->threads / LOAD(team->calls, RELAXED) - 1, 0);
    keep_only(crew, wanted);
    if (crew->hired == wanted) return;
    if (LOAD(team->count, RELAXED) < crew->threads - 1 && !LOAD(team->is_full, RELAXED)) grow(team, crew->threads - 1);
    for (int i = 0, count = LOAD(team->count, ACQUIRE); i < count && crew->hired < wanted; i++) {
        fz_worker *worker = team->workers[i];
        if (!LOAD(worker->is_hired, RELAXED) && !__atomic_exchange_n(&worker->is_hired, 1, __ATOMIC_ACQUIRE))
            crew->workers[crew->hired++] = worker;
    }
}

void fz_dismiss(fz_crew *crew) {
    keep_only(crew, 0);
    if (crew->is_counted) __atomic_sub_fetch(&crew->team->calls, 1, __ATOMIC_RELAXED);
    crew->is_counted = 0;
}

static float within(float x, float least, float most) { return x < least ? least : x > most ? most : x; }

/* Cores differ in kind, and in what shares them. So a worker that finishes before its caller gets more next time. */
static void set_pace(fz_worker *worker, int64_t started_at, int64_t callers_time) {
    const float lead = 1 - (float)(worker->finished_at - started_at) / (callers_time + 1);
    if (worker->finished_at) worker->pace = within(worker->pace * (1 + PACING * within(lead, -0.25f, 0.25f)), 0.4f, 2.5f);
}

/* Returns the end of the caller's own share, which is the first. */
static int64_t post_shares(fz_crew *crew, int members, int is_paced, int64_t count, fz_tasks run, const void *arguments) {
    double whole = 1, before = 1;
    for (int member = 1; member < members; member++) whole += is_paced ? crew->workers[member - 1]->pace : 1;
    const int64_t own = count / whole + 0.5;
    for (int64_t member = 1, begin = own; member < members; member++) {
        fz_worker *worker = crew->workers[member - 1];
        before += is_paced ? worker->pace : 1;
        worker->run = run, worker->arguments = arguments, worker->finished_at = 0, worker->begin = begin;
        worker->end = begin = member + 1 < members ? count * (before / whole) + 0.5 : count;
        STORE(worker->state, POSTED, RELEASE);
    }
    return own;
}

static int on_the_crew(fz_crew *crew, int members, int64_t count, fz_tasks run, const void *arguments) {
    const int is_paced = members > 1 && count >= LEAST_PACED * members;
    const int64_t started_at = is_paced ? nanoseconds() : 0, own = post_shares(crew, members, is_paced, count, run, arguments);
    for (int member = 1; member < members; member++)
        if (LOAD(crew->workers[member - 1]->is_asleep, RELAXED)) wake(crew->workers[member - 1]);
    int status = run(crew->scratch, arguments, 0, own);
    const int64_t taken = is_paced ? nanoseconds() - started_at : 0;
    for (int member = members - 1; member > 0; member--) {
        fz_worker *worker = crew->workers[member - 1];
        if (LOAD(worker->state, RELAXED) == POSTED && change_state(worker, POSTED, IDLE))
            worker->status = run(crew->scratch, arguments, worker->begin, worker->end);
    }
    for (int member = 1; member < members; member++) {
        for (unsigned pauses = 0; LOAD(crew->workers[member - 1]->state, ACQUIRE) != IDLE;) spin(&pauses);
        status |= crew->workers[member - 1]->status;
        if (is_paced) set_pace(crew->workers[member - 1], started_at, taken);
    }
    return status;
}

/* ---- Between PyTorch's ops, kernels run on its OpenMP threads, since two teams would fight over the cores. ---- */

typedef struct { fz_tasks run; const void *arguments; int64_t count; int status; } openmp_job;

static void (*start_openmp)(void (*)(void *), void *, unsigned, unsigned);
static int (*openmp_member)(void), (*openmp_members)(void);

void fuser_use_openmp(void *parallel, void *thread_num, void *num_threads) {
    start_openmp = parallel, openmp_member = thread_num, openmp_members = num_threads;
}

static int64_t start_of_share(int64_t count, int member, int members) {
    return count / members * member + count % members * member / members;
}

static void take_openmp_share(void *subject) {
    openmp_job *job = subject;
    const int member = openmp_member(), members = openmp_members();
    const int64_t begin = start_of_share(job->count, member, members), end = start_of_share(job->count, member + 1, members);
    const int status = begin < end ? job->run(NULL, job->arguments, begin, end) : 0;
    if (status) __atomic_fetch_or(&job->status, status, __ATOMIC_RELAXED);
}

int fz_parallel(fz_crew *crew, int64_t count, int64_t elements, fz_tasks run, const void *arguments) {
    if (count == 0) return 0;
    const int64_t useful = crew->threads > 1 ? fz_least(count, elements / LEAST_SHARE) : 1;
    if (useful > 1 && crew->team) {
        adjust(crew);
        return on_the_crew(crew, fz_least(useful, crew->hired + 1), count, run, arguments);
    }
    if (useful < 2 || elements < LEAST_FOR_OPENMP || !start_openmp) return run(crew->scratch, arguments, 0, count);
    openmp_job job = {run, arguments, count, 0};
    start_openmp(take_openmp_share, &job, crew->threads, 0);
    return job.status;
}

/* ---- How many threads ---- */

#ifdef __linux__
/* The first two numbers in a small file. Returns how many there are. */
static int numbers_in(const char *path, long numbers[2]) {
    FILE *file = fopen(path, "re");
    const int count = file ? fscanf(file, "%ld %ld", &numbers[0], &numbers[1]) : 0;
    if (file) fclose(file);
    return count;
}

/* Hardware threads of one core count once, and a container's quota is a limit. */
static long usable_cores(void) {
    cpu_set_t allowed, cores;
    long numbers[2];
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char path[80];
        sprintf(path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        CPU_SET(numbers_in(path, numbers) > 0 ? numbers[0] : cpu, &cores);
    }
    const int has_quota = numbers_in("/sys/fs/cgroup/cpu.max", numbers) == 2 && numbers[1] > 0;
    return has_quota ? fz_least(CPU_COUNT(&cores), numbers[0] / numbers[1]) : CPU_COUNT(&cores);
}
#else
static long usable_cores(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif

int fz_usual_threads(void) {
    const char *given = getenv("OMP_NUM_THREADS");
    const long asked = given ? strtol(given, NULL, 10) : 0;
    return fz_least(asked > 0 ? asked : fz_greatest(usable_cores(), 1), FZ_MOST_THREADS);
}
