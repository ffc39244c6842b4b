// A work-stealing thread pool. Each thread runs its own share of a job's units, then steals from the
// others, so a descheduled worker delays the job only if it is in the middle of a unit.
#define _GNU_SOURCE
#include "pool.h"
#include "simd.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAX_THREADS 256
// Long enough to bridge the Python code between two operations; waking a sleeper takes about as long.
#define SPIN_NS 100000
// After this long, an idle worker offers its core to any thread that has work.
#define YIELD_AFTER_NS 10000
// Neighbouring cache lines are fetched in pairs.
#define APART _Alignas(128)

// One atomic value, so that a worker that is late for one job cannot misread the next.
typedef struct {
    uint64_t next : 27, end : 27, threads : 10;
} Share;

// A value to wait on.
typedef struct {
    APART _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} Signal;

static struct {
    pthread_mutex_t lock;  // one job at a time
    size_t workers;
    APART Task *task;
    const void *job;
    uint32_t *done;  // these two are NULL unless the job runs in the background
    int64_t *elapsed_ns, started_ns;
    _Atomic size_t threads;
    _Atomic int64_t awake_until_ns;
    Signal jobs_posted, units_left;  // the units count one more, for the job's ending
    struct {
        APART _Atomic Share share;
        APART _Atomic(const uint8_t *) at;  // `Streams`. A mixture of two only wastes prefetches
        _Atomic size_t streams, stride, bytes;
    } slots[MAX_THREADS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_change(Signal *signal, uint32_t old, int64_t spin_ns, int64_t yield_after_ns) {
    for (int64_t began = now_ns(), waited = 0; waited < spin_ns; waited = now_ns() - began) {
        if (signal->value != old) return;
        if (waited < yield_after_ns) relax();
        else sched_yield();
    }
    signal->sleepers++;
    while (signal->value == old) syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, old, NULL, NULL, 0);
    signal->sleepers--;
}

static void wake(Signal *signal) {
    if (signal->sleepers) syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static bool claim(_Atomic Share *share, size_t worker, size_t *unit) {
    Share seen = *share, rest;
    do {
        if (seen.next == seen.end || worker >= seen.threads) return false;
        rest = seen;
        rest.next++;
    } while (!atomic_compare_exchange_weak(share, &seen, rest));
    *unit = seen.next;
    return true;
}

static void end_job(void) {
    if (pool.done) {
        *pool.elapsed_ns = now_ns() - pool.started_ns;
        __atomic_store_n(pool.done, 1, __ATOMIC_RELEASE);
    }
    pool.units_left.value = 0;
    wake(&pool.units_left);
}

static void work(size_t worker, size_t threads) {
    for (size_t i = 0; i < threads; i++) {
        uint32_t done = 0;
        // The job cannot end before a claimed unit is counted, so only then is it safe to read.
        for (size_t unit; claim(&pool.slots[(worker + i) % threads].share, worker, &unit); done++)
            pool.task(pool.job, unit, worker);
        if (done && atomic_fetch_sub(&pool.units_left.value, done) == done + 1) end_job();
    }
}

void read_ahead(size_t worker, Streams ahead) {
    if (worker >= MAX_THREADS) return;
    typeof(*pool.slots) *slot = &pool.slots[worker];
    slot->at = ahead.at, slot->streams = ahead.streams, slot->stride = ahead.stride, slot->bytes = ahead.bytes;
}

static void prefetch_while_idle(size_t worker, uint32_t posted) {
    typeof(*pool.slots) *slot = &pool.slots[worker];
    if (!slot->bytes) return;
    const Streams ahead = {slot->at, slot->streams, slot->stride, atomic_exchange(&slot->bytes, 0)};
    for (size_t offset = 0; offset < ahead.bytes && pool.jobs_posted.value == posted; offset += CACHE_LINE)
        for (size_t stream = 0; stream < ahead.streams; stream++) prefetch(ahead.at, stream * ahead.stride + offset, L2);
}

static void *serve(void *index) {
    size_t worker = (size_t)index;
    for (;;) {
        uint32_t posted = pool.jobs_posted.value;
        size_t threads = pool.threads;
        if (worker < threads) work(worker, threads), prefetch_while_idle(worker, posted);
        int64_t awake_ns = pool.awake_until_ns - now_ns();
        if (worker >= threads) await_change(&pool.jobs_posted, posted, 0, 0);
        else if (awake_ns > SPIN_NS) await_change(&pool.jobs_posted, posted, awake_ns, SPIN_NS);
        else await_change(&pool.jobs_posted, posted, SPIN_NS, YIELD_AFTER_NS);
    }
    return NULL;
}

// If the system refuses a thread, the others take its share.
static void start_workers(size_t count) {
    // Signals must reach Python's main thread, and workers inherit this mask.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    while (pool.workers < count && pthread_create(&thread, NULL, serve, (void *)(pool.workers + 1)) == 0) {
        pthread_setname_np(thread, "ntbench-cpu");
        pthread_detach(thread);
        pool.workers++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// The caller never yields: it might not get its core back for a whole time slice.
static void help_to_the_end(void) {
    if (pool.units_left.value) work(0, pool.threads);
    for (uint32_t left; (left = pool.units_left.value);) await_change(&pool.units_left, left, SPIN_NS, SPIN_NS);
}

// No job is running once this has returned.
static void lock_pool(void) {
    pthread_mutex_lock(&pool.lock);
    help_to_the_end();
}

static void unlock_pool(void) { pthread_mutex_unlock(&pool.lock); }

static void forget_workers(void) {
    pool.workers = 0;
    pool.jobs_posted.sleepers = 0;
    unlock_pool();
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(lock_pool, unlock_pool, forget_workers);
}

EXPORT void keep_workers_awake(int64_t duration_ns) { pool.awake_until_ns = now_ns() + duration_ns; }

static void post(Task *task, const void *job, size_t units, size_t threads) {
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (pool.workers < threads - 1) start_workers(threads - 1);
    pool.task = task;
    pool.job = job;
    pool.threads = threads;
    pool.units_left.value = units + 1;
    for (size_t i = 0; i < threads; i++) {
        Share share = {units * i / threads, units * (i + 1) / threads, threads};
        atomic_store_explicit(&pool.slots[i].share, share, memory_order_release);
    }
    pool.jobs_posted.value++;
    wake(&pool.jobs_posted);
}

void run_parallel(Task *task, const void *job, size_t units, size_t threads) {
    if (threads <= 1 || units <= 1) {
        for (size_t unit = 0; unit < units; unit++) task(job, unit, 0);
        return;
    }
    lock_pool();
    pool.done = NULL;
    post(task, job, units, threads);
    help_to_the_end();
    unlock_pool();
}

void start_parallel(Task *task, const void *job, size_t units, size_t threads, uint32_t *done,
                    int64_t *elapsed_ns) {
    lock_pool();
    pool.done = done, pool.elapsed_ns = elapsed_ns, pool.started_ns = now_ns();
    post(task, job, units, threads);
    if (threads <= 1 || !pool.workers) help_to_the_end();  // nobody else would
    unlock_pool();
}

EXPORT void finish_parallel(void) {
    lock_pool();
    unlock_pool();
}
