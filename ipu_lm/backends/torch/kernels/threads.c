// Shares tasks among threads: torch's own OpenMP threads, or new ones where there is no OpenMP.
#include "common.h"

#ifdef _OPENMP
#include <omp.h>

void run_tasks(Task *task, const void *job, int64_t count, int64_t threads) {
    #pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1)
    for (int64_t index = 0; index < count; index++) task(job, index, omp_get_thread_num());
}

#else
#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    Task *task;
    const void *job;
    int64_t count;
    _Atomic int64_t next_task, next_thread;
} Queue;

static void *work(void *shared) {
    Queue *queue = shared;
    int64_t thread = queue->next_thread++;
    for (int64_t index; (index = queue->next_task++) < queue->count;)
        queue->task(queue->job, index, thread);
    return NULL;
}

void run_tasks(Task *task, const void *job, int64_t count, int64_t threads) {
    Queue queue = {task, job, count, 0, 0};
    pthread_t others[threads];
    int64_t started = 0;
    while (started + 1 < smaller(threads, count) &&
           !pthread_create(others + started, NULL, work, &queue))
        started++;
    work(&queue);
    while (started) pthread_join(others[--started], NULL);
}
#endif
