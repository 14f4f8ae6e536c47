// The interface between the thread pool and a job: a compiled kernel, or a function like that of merge.c.
#pragma once

#include "system.h"

typedef struct AccumulatorCache AccumulatorCache;
typedef struct Cursor Cursor;
typedef struct Interrupt Interrupt;
typedef struct PyObject PyObject;
typedef struct WorkerContext WorkerContext;

// Each worker that joins a job calls its function once, in the default floating-point environment. Workers
// are numbered densely from 0, and there may be fewer than `workers`. A nonzero result means failure.
typedef int32_t JobFunction(const void *arguments, WorkerContext *context, int64_t worker, int64_t workers);

// What one worker has to itself during a job.
struct WorkerContext {
    // The next of the job's `count` chunks, or -1 when none is left. See worker.c.
    int64_t (*take)(WorkerContext *context, int64_t count);
    // Calls Python, and gives nonzero if the job should stop. See callbacks.c.
    int32_t (*report)(WorkerContext *context, PyObject *reporter, int64_t site, uint64_t words);
    // Adds a term to an element by the end of the job. See accumulator_cache.c.
    float (*buffered_add)(AccumulatorCache *cache, float *element, float term, int64_t thread);
    AccumulatorCache *cache;

    // These are the pool's, but a job that needs its chunks in rising order may zero `backward`.
    Interrupt *interrupt;
    Cursor *cursors;  // One for each share of the chunks.
    int64_t shares;
    int64_t backward; // Nonzero if the chunks of a share are taken from last to first.
    int64_t share;    // The share that this worker is taking from.
    int64_t untried;  // How many shares it has not yet found empty.

    // Adds the records of some lanes to a large table by the end of the job. See scatter.c.
    void (*scatter_add)(AccumulatorCache *cache, const uintptr_t *addresses, const double *values,
                        int64_t lanes, int64_t length, int64_t size, uintptr_t origin);

    int64_t waited_ns; // How long it has put off stealing.
};

// Kernels reach these fields by number. lowering/cpu/workers.py has the same numbers.
#define ASSERT_WORD(field, word) static_assert(offsetof(WorkerContext, field) == 8 * word)
ASSERT_WORD(take, 0);
ASSERT_WORD(report, 1);
ASSERT_WORD(buffered_add, 2);
ASSERT_WORD(cache, 3);
ASSERT_WORD(backward, 7);
ASSERT_WORD(scatter_add, 10);
