/* What a kernel in a model's library knows of threads and of scratch memory.
 *
 * It stands before the kernel's source, and takes the place of fuser/targets/c/include/threads.h there. */
#ifndef FZ_THREADS_H
#define FZ_THREADS_H

#include <stdint.h>

typedef struct fz_crew *fz_threads;
typedef struct fz_scratch fz_scratch;
typedef int (*fz_tasks)(fz_scratch *scratch, const void *arguments, int64_t begin, int64_t end);

#pragma GCC visibility push(hidden)

/* Runs tasks 0 to `count`, which are about as much work as `elements` additions. Returns their statuses, ORed. */
int fz_parallel(fz_threads threads, int64_t count, int64_t elements, fz_tasks run, const void *arguments);

/* Memory that the thread keeps between kernels, or NULL if there is none. What is borrowed last is given back first. */
void *fz_borrow(fz_scratch *scratch, int64_t bytes);
void fz_give_back(fz_scratch *scratch, void *memory);

#pragma GCC visibility pop
#endif
