// Lists of jobs, which run one after another with no Python between them.

#include "pool.h"

#define JOBS_PER_POLL 32

// Appends bytes to a list. Gives false if there is no memory.
NOINLINE
static bool append(JobList *list, const void *data, int64_t size) {
    if (list->size + size > list->capacity) {
        int64_t capacity = max(2 * (list->size + size), 512);
        char *grown = realloc(list->data, capacity);
        if (!grown)
            return false;
        list->data = grown;
        list->capacity = capacity;
    }
    memcpy(list->data + list->size, data, size);
    list->size += size;
    return true;
}

// Runs each job of a list once. Gives the result of the last that it ran, and counts those that succeed.
static int64_t run_once(const JobList *list, Run *run) {
    int64_t result = 1;
    run->done = 0;
    for (const char *at = list->data; at < list->data + list->size; run->done++) {
        if (run->done % JOBS_PER_POLL == JOBS_PER_POLL - 1) {
            poll_signals(&run->interrupt);
            if (is_raised(&run->interrupt))
                return -1;
        }
        const PackedJob *packed = (const PackedJob *)at;
        Job job = {packed->function, packed->arguments, &run->interrupt, min(packed->workers, run->limit)};
        result = packed->stack_bytes <= run->stack_bytes ? run_job(&job) : run_job_on_new_thread(&job);
        if (result <= 0 || is_raised(&run->interrupt))
            return result;
        at += packed->size;
    }
    return result;
}

// Runs a list so many times, without the GIL, and stops at the first job that fails. Gives the result of
// `run_job` for the last job, or 0 if that needed a thread and could start none.
//
// Signals are handled between two times, unless one of those takes long. So Ctrl-C seldom leaves half a step.
NOINLINE
static int64_t run_list(const JobList *list, int64_t times, Run *run) {
    uint64_t last_poll_ns = 0;
    for (;;) {
        int64_t result = run_once(list, run);
        if (--times <= 0 || result <= 0 || is_raised(&run->interrupt))
            return result;
        run->interrupt.last_poll_ns = last_poll_ns;
        poll_signals(&run->interrupt);
        last_poll_ns = run->interrupt.last_poll_ns;
        run->interrupt.last_poll_ns = 0;
        if (is_raised(&run->interrupt))
            return -1;
    }
}
