// The functions through which Python runs jobs. runtime/cpu/pool.py is the other side.
//
// Most are built-in functions, which Python calls several times as fast as those of ctypes.
// Everything here holds the GIL, except while a job runs.

#include "cpython.h"
#include "pool.h"

// The most workers that a launch may use, or 0 if Python has to be asked. Python zeroes it when that changes.
int64_t pool_limit;

// These references are kept for the life of the process.
static PyObject *get_limit;       // () -> the most workers that a launch may use
static PyObject *get_stack_floor; // () -> the lowest address of the calling thread's stack

// The class of views, and where slots lie: that of a View, and those of a Buffer.
static PyObject *View;
static int64_t descriptor_offset, address_offset, nbytes_offset;

static pthread_key_t stack_floor_key, collector_key;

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

// Runs a list so many times. Gives the result of `run_list`, or 0 if it raises. `*done` counts the jobs that
// succeeded the last time.
NOINLINE
static int64_t run_or_raise(const JobList *list, int64_t times, int64_t limit, int64_t *done) {
    Run run = {.limit = limit};
    int64_t floor = limit ? stack_floor() : 0;
    *done = 0;
    if (floor == 0)
        return 0;
    run.stack_bytes = (int64_t)&run - floor;

    PyThreadState *thread = PyEval_SaveThread();
    int64_t result = run_list(list, times, &run);
    PyEval_RestoreThread(thread);

    *done = run.done;
    if (is_raised(&run.interrupt)) {
        PyErr_Restore(run.interrupt.type, run.interrupt.value, run.interrupt.traceback);
        return 0;
    }
    if (result == 0)
        PyErr_SetString(PyExc_MemoryError, "this thread's stack is too small, and no other could be started");
    return result;
}

// Packing. Each of these functions gives false if it raises.

static bool pack(JobList *list, const void *data, int64_t size) {
    return append(list, data, size) || PyErr_NoMemory();
}

NOINLINE
static bool pack_bytes(JobList *list, PyObject *bytes) {
    char *data;
    Py_ssize_t size;
    return PyBytes_AsStringAndSize(bytes, &data, &size) == 0 && pack(list, data, size);
}

static bool pack_descriptor(JobList *list, PyObject *view) {
    if (view->ob_type == View)
        return pack_bytes(list, SLOT(view, descriptor_offset));
    PyObject *descriptor = PyObject_GetAttrString(view, "descriptor");
    bool is_packed = descriptor && pack_bytes(list, descriptor);
    Py_DecRef(descriptor);
    return is_packed;
}

// Appends the PackedJob that is a header, then each view's descriptor, then the scalars, and sets its size.
NOINLINE
static bool pack_launch(JobList *list, PyObject *header, PyObject *views, PyObject *scalars) {
    int64_t start = list->size;
    bool is_packed = pack_bytes(list, header);
    if (views && views->ob_type != &PyTuple_Type && views->ob_type != &PyList_Type) {
        PyErr_SetString(PyExc_TypeError, "a launch takes a tuple or a list of views");
        return false;
    }
    for (int64_t n = 0; is_packed && views && n < length(views); n++)
        is_packed = pack_descriptor(list, item(views, n));
    if (!is_packed || (scalars && !pack_bytes(list, scalars)))
        return false;
    ((PackedJob *)(list->data + start))->size = list->size - start;
    return true;
}

// Appends the job that zeroes a Buffer.
static bool pack_clear(JobList *list, PyObject *buffer) {
    int64_t address = PyLong_AsLongLong(SLOT(buffer, address_offset));
    int64_t size = PyLong_AsLongLong(SLOT(buffer, nbytes_offset));
    PackedJob job = {sizeof job + sizeof(MoveArguments), pool_move, max(size / MOVE_BYTES_PER_WORKER, 1), 0};
    MoveArguments move = {(char *)address, NULL, size};
    return pack(list, &job, sizeof job) && pack(list, &move, sizeof move);
}

// The functions that Python calls

// Runs one job on at most `limit` workers, or hands it to this thread's collector. Gives the result of
// `run_job`, which for a job that is only collected is the most that it could be.
NOINLINE
static PyObject *run_one(PyObject *header, PyObject *views, PyObject *scalars, int64_t limit) {
    JobList list = {};
    int64_t result = 0, done;
    if (limit && pack_launch(&list, header, views, scalars)) {
        PyObject *collector = pthread_getspecific(collector_key);
        if (collector) {
            PackedJob *job = (PackedJob *)list.data;
            job->workers = min(job->workers, limit);
            PyObject *bytes = PyBytes_FromStringAndSize(list.data, list.size);
            PyObject *none = bytes ? PyObject_CallFunctionObjArgs(collector, bytes, NULL) : NULL;
            result = none ? job->workers : 0;
            Py_DecRef(none);
            Py_DecRef(bytes);
        } else {
            result = run_or_raise(&list, 1, limit, &done);
        }
    }
    free(list.data);
    return result ? PyLong_FromLongLong(result) : NULL;
}

// submit(bytes) runs a PackedJob.
static PyObject *submit(PyObject *, PyObject *bytes) { return run_one(bytes, NULL, NULL, MAX_WORKERS); }

// launch(views, scalars, ...) runs the PackedJob that is the header, then each view's descriptor, then the
// scalars.
static PyObject *launch(PyObject *header, PyObject *const *arguments, Py_ssize_t) {
    return run_one(header, arguments[0], arguments[1], worker_limit());
}

// repeat(jobs, times, done) runs the PackedJobs that lie one after another in `jobs`. `done` is the address
// of a word, in which it leaves how many succeeded the last time.
static PyObject *repeat(PyObject *, PyObject *const *arguments, Py_ssize_t) {
    JobList list = {};
    int64_t times = PyLong_AsLongLong(arguments[1]);
    if (times < 0 || PyBytes_AsStringAndSize(arguments[0], &list.data, &list.size) != 0)
        return NULL;
    int64_t result = run_or_raise(&list, times, MAX_WORKERS, (int64_t *)PyLong_AsLongLong(arguments[2]));
    return result ? PyLong_FromLongLong(result) : NULL;
}

// drain(queue, sink) carries out a list of commands, and removes each that has succeeded. A Buffer stands
// for its clearing, and a tuple that starts with a call, views and scalars for that call.
static PyObject *drain(PyObject *, PyObject *const *arguments, Py_ssize_t) {
    PyObject *queue = arguments[0], *sink = arguments[1];
    JobList list = {};
    int64_t count = length(queue), finished = 0, limit = worker_limit();
    bool ok = limit != 0;
    for (int64_t n = 0; ok && n <= count; n++) {
        PyObject *next = n < count ? item(queue, n) : NULL, *call = NULL;
        if (next && next->ob_type != &PyTuple_Type) {
            ok = pack_clear(&list, next);
            continue;
        }
        PyObject *views = NULL, *scalars = NULL;
        if (next) {
            call = item(next, 0), views = item(next, 1), scalars = item(next, 2);
            if (call->ob_type == &PyCFunction_Type && PyCFunction_GetFunction(call) == launch) {
                ok = pack_launch(&list, PyCFunction_GetSelf(call), views, scalars);
                continue;
            }
        }
        // This is the end, or a call that is written in Python. The jobs before it must run first.
        int64_t done = 0;
        ok = list.size == 0 || run_or_raise(&list, 1, limit, &done) != 0;
        list.size = 0;
        finished += done;
        if (ok && next) {
            PyObject *result = PyObject_CallFunctionObjArgs(call, views, scalars, sink, NULL);
            finished += ok = result != NULL;
            Py_DecRef(result);
        }
    }
    free(list.data);
    PyObject *type, *value, *traceback; // Freeing the commands may run Python, which needs a clean slate.
    PyErr_Fetch(&type, &value, &traceback);
    PyList_SetSlice(queue, 0, ok ? count : finished, NULL);
    PyErr_Restore(type, value, traceback);
    return ok ? PyLong_FromLongLong(count) : NULL;
}

static PyMethodDef launch_method = {"submit", launch, METH_FASTCALL, NULL};
static PyMethodDef methods[] = {
    {"submit", submit, METH_O, NULL},
    {"repeat", repeat, METH_FASTCALL, NULL},
    {"drain", drain, METH_FASTCALL, NULL},
};

// Starts with no threads. Called once after loading, and again in a forked child, which inherits none.
// It does not need the GIL.
void pool_reset(pthread_t main_thread) {
    set_main_thread(main_thread);
    pool_limit = 0;
    reset_pool();
    reset_stripes();
}

// Called once, with the functions for `get_limit` and `get_stack_floor`, the class `View` and four offsets.
void pool_start(PyObject *limit_function, PyObject *stack_floor_function, PyObject *view,
                const int64_t *offsets) {
    Py_IncRef(View = view);
    pthread_key_create(&stack_floor_key, NULL);
    pthread_key_create(&collector_key, NULL);
    Py_IncRef(get_limit = limit_function);
    Py_IncRef(get_stack_floor = stack_floor_function);
    tuple_items_offset = offsets[0];
    descriptor_offset = offsets[1];
    address_offset = offsets[2];
    nbytes_offset = offsets[3];
}

// Gives one of `methods`.
PyObject *pool_method(int64_t number) { return PyCFunction_NewEx(&methods[number], NULL, NULL); }

// Has this thread's jobs passed to a function as bytes, instead of run, until this is called with NULL. The
// caller keeps the function alive.
void pool_collect(PyObject *collector) { pthread_setspecific(collector_key, collector); }

// Gives `launch` for one header. The function keeps `owner` alive, as its __module__.
PyObject *pool_launcher(PyObject *header, PyObject *owner) {
    return PyCFunction_NewEx(&launch_method, header, owner);
}
