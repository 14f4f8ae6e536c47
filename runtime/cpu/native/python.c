// The functions through which Python runs jobs. runtime/cpu/pool.py is the other side.
//
// `submit` and `launch` are built-in functions, which Python calls several times as fast as those of ctypes.
// Everything here holds the GIL, except while a job runs.

#include "cpython.h"
#include "pool.h"

// A job as Python packs it into a bytes object.
typedef struct {
    JobFunction *function;
    int64_t workers;
    int64_t stack_bytes; // What the function needs.
    char arguments[];
} PackedJob;

// The most workers that a launch may use, or 0 if Python has to be asked. Python zeroes it when that changes.
int64_t pool_limit;

// These references are kept for the life of the process.
static PyObject *get_limit;       // () -> the most workers that a launch may use
static PyObject *get_stack_floor; // () -> the lowest address of the calling thread's stack
static PyObject *descriptor_name; // "descriptor"

static pthread_key_t stack_floor_key;

// Calls a function that returns a positive integer. Gives 0 if it raises.
static int64_t call_for_integer(PyObject *function) {
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result)
        return 0;
    int64_t value = PyLong_AsLongLong(result);
    Py_DecRef(result);
    return value;
}

// The most workers that a launch may use, or 0 if Python has raised.
static int64_t worker_limit(void) {
    int64_t limit = pool_limit;
    if (limit == 0 && (limit = call_for_integer(get_limit)) != 0)
        pool_limit = limit;
    return limit;
}

// The lowest address of this thread's stack, or 0 if Python has raised. Each thread asks only once.
static int64_t stack_floor(void) {
    int64_t floor = (int64_t)pthread_getspecific(stack_floor_key);
    if (floor == 0 && (floor = call_for_integer(get_stack_floor)) != 0)
        pthread_setspecific(stack_floor_key, (void *)floor);
    return floor;
}

// Runs the PackedJob in `bytes` on at most `limit` workers. Gives the result of `run_job`, or raises.
static PyObject *run_packed(PyObject *bytes, int64_t limit) {
    const PackedJob *packed = (const PackedJob *)PyBytes_AsString(bytes);
    alignas(64) Interrupt interrupt = {}; // Every worker reads it, so it starts a cache line.
    Job job = {packed->function, packed->arguments, &interrupt, min(packed->workers, limit)};

    int64_t floor = stack_floor();
    if (floor == 0)
        return NULL;
    bool fits = (int64_t)&interrupt - floor >= packed->stack_bytes;

    PyThreadState *thread = PyEval_SaveThread();
    int64_t result = fits ? run_job(&job) : run_job_on_new_thread(&job);
    PyEval_RestoreThread(thread);

    if (result == 0) {
        PyErr_SetString(PyExc_MemoryError, "this thread's stack is too small, and no other could be started");
        return NULL;
    }
    if (is_raised(&interrupt)) {
        PyErr_Restore(interrupt.type, interrupt.value, interrupt.traceback);
        return NULL;
    }
    return PyLong_FromLongLong(result);
}

// submit(bytes) runs a PackedJob.
static PyObject *submit(PyObject *, PyObject *bytes) { return run_packed(bytes, MAX_WORKERS); }

// launch(views, scalars, ...) runs the PackedJob that is the header, then each view's descriptor, then the
// scalars.
static PyObject *launch(PyObject *header, PyObject *const *arguments, Py_ssize_t) {
    PyObject *views = arguments[0], *scalars = arguments[1];
    Py_ssize_t count = PySequence_Size(views);
    int64_t limit = worker_limit();
    if (limit == 0)
        return NULL;

    // Concatenation passes a NULL on, so an error need be looked for only at the end.
    PyObject *bytes = header;
    Py_IncRef(bytes);
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *view = PySequence_GetItem(views, n);
        PyObject *descriptor = PyObject_GetAttr(view, descriptor_name);
        Py_DecRef(view);
        PyBytes_ConcatAndDel(&bytes, descriptor);
    }
    PyBytes_Concat(&bytes, scalars);
    PyObject *packed = bytes;
    if (!packed)
        return NULL;

    PyObject *result = run_packed(packed, limit);
    Py_DecRef(packed);
    return result;
}

static PyMethodDef submit_method = {"submit", submit, METH_O, NULL};
static PyMethodDef launch_method = {"submit", launch, METH_FASTCALL, NULL};

// Starts with no threads. Called once after loading, and again in a forked child, which inherits none.
// It does not need the GIL.
void pool_reset(pthread_t main_thread) {
    set_main_thread(main_thread);
    pool_limit = 0;
    reset_pool();
}

// Gives `submit`. Called once, with the functions for `get_limit` and `get_stack_floor`.
PyObject *pool_submitter(PyObject *limit_function, PyObject *stack_floor_function) {
    pthread_key_create(&stack_floor_key, NULL);
    Py_IncRef(get_limit = limit_function);
    Py_IncRef(get_stack_floor = stack_floor_function);
    descriptor_name = PyUnicode_InternFromString("descriptor");
    return PyCFunction_NewEx(&submit_method, NULL, NULL);
}

// Gives `launch` for one header. The function keeps `owner` alive, as its __module__.
PyObject *pool_launcher(PyObject *header, PyObject *owner) {
    return PyCFunction_NewEx(&launch_method, header, owner);
}
