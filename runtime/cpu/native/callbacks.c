// Calls from a running job back into Python: for a kernel's prints and failed checks, and for signals.
//
// Any worker may make one, and none holds the GIL. An exception cannot unwind through a kernel, so the first
// is kept in the job's Interrupt, and python.c raises it when the job has ended.

#include "cpython.h"
#include "pool.h"

#define POLL_INTERVAL_NS 100000000

static pthread_t main_thread;

static uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void set_main_thread(pthread_t thread) { main_thread = thread; }

static bool is_raised(const Interrupt *interrupt) {
    return __atomic_load_n(&interrupt->raised, RELAXED) != 0;
}

// Moves this thread's exception to the Interrupt, or drops it if that has an earlier one. It needs the GIL.
static void catch_exception(Interrupt *interrupt) {
    if (__atomic_exchange_n(&interrupt->raised, 1, RELAXED) == 0)
        PyErr_Fetch(&interrupt->type, &interrupt->value, &interrupt->traceback);
    else
        PyErr_Clear();
}

// Runs Python's signal handlers, which only its main thread can. Taking the GIL may mean a wait of some
// milliseconds, so this does it once in POLL_INTERVAL_NS at most. A job's first poll only starts the clock.
static void poll_signals(Interrupt *interrupt) {
    if (pthread_self() != main_thread)
        return;
    uint64_t now = now_ns(), last = interrupt->last_poll_ns;
    if (now - last <= POLL_INTERVAL_NS) // Unsigned, so a clock that was set back makes a poll due.
        return;
    interrupt->last_poll_ns = now;
    if (last == 0)
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    if (PyErr_CheckSignals() != 0)
        catch_exception(interrupt);
    PyGILState_Release(gil);
}

// Calls reporter(site, words), or for a negative site only polls for signals. Gives nonzero if the job should
// stop.
static int32_t report(WorkerContext *context, PyObject *reporter, int64_t site, uint64_t words) {
    Interrupt *interrupt = context->interrupt;
    if (site < 0) {
        poll_signals(interrupt);
    } else {
        PyGILState_STATE gil = PyGILState_Ensure();
        PyObject *result = PyObject_CallFunction(reporter, "LK", site, words);
        if (result)
            Py_DecRef(result);
        else
            catch_exception(interrupt);
        PyGILState_Release(gil);
    }
    return is_raised(interrupt);
}
