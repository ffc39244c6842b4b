// The process's worker threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

// `worker` is below the job's thread count, and no two threads have the same one at a time.
typedef void Task(const void *job, size_t unit, size_t worker);

// Run `task` for each unit on up to `threads` threads, the caller among them, and return when all is done.
// Each thread gets consecutive units, so that a task may prefetch for the next one.
void run_parallel(Task *task, const void *job, size_t units, size_t threads);

// The same without the caller, who goes on at once. The thread that ends the job says how long it took, and
// then sets `done` to 1. `finish_parallel` helps with the job and waits for it, as the next job's start does.
void start_parallel(Task *task, const void *job, size_t units, size_t threads, uint32_t *done,
                    int64_t *elapsed_ns);
void finish_parallel(void);

// Memory that a worker is about to need: `bytes` of each of some streams, `stride` apart. It need not stay mapped.
typedef struct {
    const uint8_t *at;
    size_t streams, stride, bytes;
} Streams;

// Have a worker bring these into its cache after its next job, for as long as it has no other.
void read_ahead(size_t worker, Streams streams);

// Workers that finish a job in the next `duration_ns` wait out that time without sleeping.
void keep_workers_awake(int64_t duration_ns);
