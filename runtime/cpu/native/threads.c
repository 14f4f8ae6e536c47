// Starts threads and waits for them.

#include "pool.h"

#define STACK_BYTES (16 << 20) // OWN_BYTES of runtime/stacks.py.
#define AWAIT_SPINS 8192
#define NAP_MICROSECONDS 50

// Starts a thread with a stack of STACK_BYTES, whatever the process's limit is. Gives 0 if the system
// refuses.
NOINLINE
static pthread_t spawn(void *(*start)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&thread, &attributes, start, argument);
    pthread_attr_destroy(&attributes);
    return error ? 0 : thread;
}

// Waits until other threads have raised `*counter` to `count`, with release order. That is usually soon.
// A long wait polls for signals, since the threads that are still working cannot.
NOINLINE
static void await_count(const int64_t *counter, int64_t count, Interrupt *interrupt) {
    int64_t spins = 0;
    while (__atomic_load_n(counter, ACQUIRE) != count) {
        if (spins < AWAIT_SPINS) {
            sched_yield();
            spins++;
        } else {
            usleep(NAP_MICROSECONDS);
            poll_signals(interrupt);
        }
    }
}

// A call of `run_job` that another thread makes.
typedef struct {
    const Job *job;
    int64_t result;
    int64_t finished; // Atomic. 1 once there is a result.
} RemoteCall;

static void *run_remote_call(void *argument) {
    RemoteCall *call = argument;
    call->result = run_job(call->job);
    __atomic_store_n(&call->finished, 1, RELEASE);
    return NULL;
}

// `run_job` for a caller that has too little stack left: a new thread takes its place. Gives 0 if the system
// refuses one.
static int64_t run_job_on_new_thread(const Job *job) {
    RemoteCall call = {.job = job};
    pthread_t thread = spawn(run_remote_call, &call);
    if (!thread)
        return 0;
    await_count(&call.finished, 1, job->interrupt); // Joining at once would keep Ctrl-C out.
    pthread_join(thread, NULL);
    return call.result;
}
