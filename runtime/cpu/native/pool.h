// The parts of the thread pool, and what they call of one another. They are in the order of a launch:
//
//   python.c             the functions that Python calls: they unpack a job and release the GIL
//   lists.c              running a list of jobs, once or many times
//   threads.c            starting and awaiting threads, and running a job on a larger stack
//   pool.c               handing a job to the pool's threads, which spin or sleep between jobs
//   worker.c             one worker's part in a job: its context, and work stealing
//   accumulator_cache.c  accurate atomic additions of f32
//   scatter.c            additions to a table that is too large for a copy for each worker
//   callbacks.c          calls from a running job back into Python, and Ctrl-C
//   move.c               the job that copies or clears memory
//
// tools/build_native.py compiles them as one translation unit, to ../pool.ll. So they share static functions,
// and only the names that start with pool_ are exported. merge.c and fenv_*.c are modules of their own.
//
// After an edit, run `make native`. A new file must be listed in that script.
#pragma once

#include "job.h"

#define MAX_WORKERS 1024 // MAX_THREADS of runtime/cpu/pool.py.

// The first exception that Python raises during a job, which tells all workers to stop. It starts as zeros.
struct Interrupt {
    int64_t raised;        // Atomic.
    uint64_t last_poll_ns; // When the main thread last ran signal handlers, or 0. Only that thread uses it.
    PyObject *type, *value, *traceback; // Owned references, under the GIL.
};

typedef struct {
    JobFunction *function;
    const void *arguments;
    Interrupt *interrupt;
    int64_t workers; // The most that may join, counting the caller.
} Job;

// How many chunks have been taken from one share. It is padded against false sharing.
struct Cursor {
    int64_t taken;
    char padding[CACHE_LINE_PAIR - sizeof(int64_t)];
};

// A job as Python packs it into bytes. The size is a multiple of 8.
typedef struct {
    int64_t size; // With the arguments. python.c sets it.
    JobFunction *function;
    int64_t workers;
    int64_t stack_bytes; // What the function needs.
    char arguments[];
} PackedJob;

// lists.c
typedef struct {
    char *data; // PackedJobs, one after another.
    int64_t size, capacity;
} JobList;
typedef struct {
    alignas(64) Interrupt interrupt; // Every worker reads it, so it has a cache line to itself.
    alignas(64) int64_t limit;       // The most workers for a job.
    int64_t stack_bytes;             // What is left of the caller's stack.
    int64_t done;                    // How many jobs have succeeded this time round.
} Run;
static bool append(JobList *list, const void *data, int64_t size);
static int64_t run_list(const JobList *list, int64_t times, Run *run);

// threads.c
static pthread_t spawn(void *(*start)(void *), void *argument);
static void await_count(const int64_t *counter, int64_t count, Interrupt *interrupt);
static int64_t run_job_on_new_thread(const Job *job);

// pool.c
static void reset_pool(void);
static int64_t run_job(const Job *job);

// worker.c
static int32_t work(const Job *job, Cursor *cursors, int64_t backward, int64_t first_share, int64_t worker);
static int64_t take(WorkerContext *context, int64_t count);

// accumulator_cache.c
typedef struct Buckets Buckets;
struct AccumulatorCache {
    struct CacheEntry *entries; // Or NULL.
    int64_t log2_capacity;
    int64_t room;    // How many more entries may be filled.
    int64_t workers; // The job's. One worker alone needs no atomics.
    Buckets *buckets; // Or NULL.
};
static float buffered_add(AccumulatorCache *cache, float *element, float term, int64_t thread);
static void flush_cache(AccumulatorCache *cache);

// scatter.c
static void scatter_add(AccumulatorCache *cache, const uintptr_t *addresses, const double *values,
                        int64_t lanes, int64_t length, int64_t size, uintptr_t origin);
static void flush_buckets(AccumulatorCache *cache);
static void reset_stripes(void);

// callbacks.c
static uint64_t now_ns(void);
static void set_main_thread(pthread_t thread);
static int32_t report(WorkerContext *context, PyObject *reporter, int64_t site, uint64_t words);
static void poll_signals(Interrupt *interrupt);
static bool is_raised(const Interrupt *interrupt);

// move.c
#define MOVE_BYTES_PER_WORKER (1 << 18) // _BYTES_PER_WORKER of runtime/cpu/pool.py.
typedef struct {
    char *target;
    const char *source; // NULL to write zeros.
    int64_t size;
} MoveArguments;
JobFunction pool_move;
