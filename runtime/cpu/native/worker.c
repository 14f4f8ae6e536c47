// One worker's part in a job.
//
// The job's chunks are divided into equal shares, one for each worker that may join. A worker empties one
// share and then steals from each of the others in turn, so all chunks are done however few workers come.

#include "fenv.h"
#include "pool.h"

// A share's data is in the cache of the core that has begun it. Where cores do not share theirs, a stolen chunk
// takes several times as long, in this launch and again in the next. So a thief first waits this long.
#define PATIENCE_NS 15000
#define LOOK_EVERY_NS 700

// Waits for the worker that is on the present share, if any is, to take the last of its `size` chunks. In one
// job a worker waits for PATIENCE_NS at most.
static void await_owner(WorkerContext *context, int64_t size) {
    const int64_t *taken = &context->cursors[context->share].taken;
    while (context->waited_ns < PATIENCE_NS) {
        int64_t count = __atomic_load_n(taken, RELAXED);
        if (count == 0 || count >= size)
            return;
        // The difference is unsigned, so this also ends if the clock is set back.
        for (uint64_t start = now_ns(); now_ns() - start < LOOK_EVERY_NS;)
            ;
        context->waited_ns += LOOK_EVERY_NS;
    }
}

// The next of the job's `count` chunks, or -1 when none is left.
NOINLINE
static int64_t take(WorkerContext *context, int64_t count) {
    uint64_t shares = context->shares;
    while (context->untried != 0) {
        uint64_t share = context->share;
        int64_t first = share * count / shares;
        int64_t end = (share * count + count) / shares;
        if (context->untried != context->shares)
            await_owner(context, end - first);
        int64_t taken = __atomic_fetch_add(&context->cursors[share].taken, 1, RELAXED);
        if (first + taken < end)
            return context->backward ? end - 1 - taken : first + taken;
        context->share = share + 1 == shares ? 0 : share + 1;
        context->untried--;
    }
    return -1;
}

// Calls the job's function as worker number `worker`, and gives its result.
NOINLINE
static int32_t work(const Job *job, Cursor *cursors, int64_t backward, int64_t first_share, int64_t worker) {
    int64_t workers = job->workers;
    AccumulatorCache cache = {.workers = workers};
    WorkerContext context = {
        .take = take,
        .report = report,
        .buffered_add = buffered_add,
        .cache = &cache,
        .interrupt = job->interrupt,
        .cursors = cursors,
        .shares = workers,
        .backward = backward,
        .share = first_share,
        .untried = workers,
        .scatter_add = scatter_add,
    };
    int64_t environment = fenv_set_default();
    int32_t status = job->function(job->arguments, &context, worker, workers);
    flush_buckets(&cache);
    flush_cache(&cache); // These add floats too, so they come before the environment is restored.
    fenv_restore(environment);
    return status;
}
