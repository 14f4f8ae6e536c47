// The usual case of `TapeRecorder.handle` in autograd/recorder.py, which is the reference for all of it.

#include "objects.h"

// The parts of a tape, in the order in which `TapeRecorder` passes them.
enum {
    ENTRIES, VARIED, OVERWRITTEN, PARAMETERS, USED, DEVICES, SINK,
    NEEDS, SHARED_HOOKS, NEED, SAVE_BUFFER, // of its undo log
    THREAD, SITES,                          // thread-local state
};
#define TAPE(part) SLOT(tape, tuple_items_offset + 8 * part)

#define SMALLEST_REGION 8192 // As in autograd/sparse_undo.py.

static PyObject *base_name, *no_grad_name, *site_name;

// The tests of `shortcut` in jit/guards.py: whether a launch on plain views, which needs no check, is one of
// the BoundLaunch that `latest` starts with. The key of that follows it.
static bool is_usual_launch(PyObject *latest, PyObject *dim, PyObject *views, PyObject *scalars,
                            bool is_ordered) {
    if (length(latest) != 2 + 2 * length(views) || dim->ob_type != &PyTuple_Type ||
        PyObject_RichCompareBool(dim, item(latest, 1), Py_EQ) != 1)
        return false;
    for (int64_t n = 0; n < length(views); n++) {
        PyObject *buffer = buffer_at(views, n);
        if (GET(buffer, Buffer, device) != item(latest, 2 + 2 * n) ||
            GET(item(views, n), View, geometry) != item(latest, 3 + 2 * n) ||
            GET(buffer, Buffer, foreign) != False || GET(buffer, Buffer, suspended) != False ||
            GET(buffer, Buffer, taint) != None)
            return false;
        for (int64_t earlier = 0; earlier < n; earlier++)
            if (buffer_at(views, earlier) == buffer)
                return false;
    }
    PyObject *bound = item(latest, 0), *written = GET(bound, BoundLaunch, written);
    for (int64_t n = 0; n < length(written); n++)
        if (GET(buffer_at(views, integer(written, n)), Buffer, has_readers) != False)
            return false;
    PyObject *race = GET(bound, BoundLaunch, may_race);
    if (race != None && (!(race = PyDict_GetItem(GET(race, AnalysisCache, _results), scalars)) ||
                         (race != None && race != False)))
        return false;
    return !is_ordered || GET(bound, BoundLaunch, may_need_order) == False;
}

// Whether an attribute of the thread's state is `value`, or -1 if asking raises.
static int thread_has(PyObject *tape, PyObject *name, PyObject *value) {
    PyObject *found = PyObject_GetAttr(TAPE(THREAD), name);
    return succeeded(found) ? found == value : -1;
}

// The LaunchActivity of a launch that is active and needs nothing unusual, if it has been cached, or NULL.
static PyObject *usual_activity(PyObject *tape, PyObject *bound, PyObject *views, PyObject *scalars) {
    PyObject *varied = TAPE(VARIED), *parameters = TAPE(PARAMETERS);
    if (length(views) > MOST_ARRAYS || !has(TAPE(DEVICES), GET(bound, BoundLaunch, device)))
        return NULL;
    int64_t active = 0;
    for (int64_t n = 0; n < length(views); n++) {
        PyObject *buffer = buffer_at(views, n);
        bool is_parameter = GET(buffer, Buffer, requires_grad) == True || PyDict_GetItem(parameters, buffer);
        if (is_parameter && !has(TAPE(USED), buffer))
            return NULL;
        active |= (int64_t)has(varied, buffer) << n;
    }
    PyObject *disjoint = GET(bound, BoundLaunch, disjoint);
    if (active == 0 ||
        (disjoint != None && !(disjoint = PyDict_GetItem(GET(disjoint, AnalysisCache, _results), scalars))))
        return NULL;
    bool is_plain = disjoint == None || length(disjoint) == 0;
    PyObject *key = PyLong_FromLongLong(active), *mask = key;
    if (mask && !is_plain) {
        key = PyTuple_Pack(2, mask, disjoint);
        Py_DecRef(mask);
    }
    if (!key) {
        PyErr_Clear();
        return NULL;
    }
    PyObject *activity = PyDict_GetItem(GET(bound, BoundLaunch, autograd_cache), key);
    Py_DecRef(key);
    bool is_usual = activity && GET(activity, LaunchActivity, is_active) == True &&
                    GET(activity, LaunchActivity, has_residuals) == False;
    return is_usual ? activity : NULL;
}

// Marks what a launch writes, and gives the tuple of the buffers that it makes varied.
static PyObject *vary(PyObject *tape, PyObject *views, PyObject *activity) {
    PyObject *outputs = GET(activity, LaunchActivity, outputs);
    PyObject *receivers = GET(activity, LaunchActivity, receivers);
    PyObject *killed[MOST_ARRAYS];
    int64_t count = 0;
    for (int64_t n = 0; n < length(outputs); n++)
        if (PySet_Add(TAPE(OVERWRITTEN), buffer_at(views, integer(outputs, n))) != 0)
            return NULL;
    for (int64_t n = 0; n < length(receivers); n++) {
        PyObject *buffer = buffer_at(views, integer(receivers, n));
        if (!has(TAPE(VARIED), buffer) && PySet_Add(TAPE(VARIED), killed[count++] = buffer) != 0)
            return NULL;
    }
    PyObject *tuple = PyTuple_New(count);
    for (int64_t n = 0; tuple && n < count; n++) {
        Py_IncRef(killed[n]);
        PyTuple_SetItem(tuple, n, killed[n]);
    }
    return tuple;
}

// `UndoLog.need`. Gives false if it raises.
static bool need(PyObject *tape, PyObject *buffer, int64_t start, int64_t stop) {
    PyObject *needs = TAPE(NEEDS), *old = PyDict_GetItem(needs, buffer);
    int64_t low = old ? integer(old, 0) : 0, high = old ? integer(old, 1) : 0;
    if (old && ((low <= start && stop <= high) || start == stop))
        return true;
    PyObject *first = PyLong_FromLongLong(low < high ? min(low, start) : start);
    PyObject *end = PyLong_FromLongLong(low < high ? max(high, stop) : stop);
    PyObject *hull = first && end ? PyTuple_Pack(2, first, end) : NULL;
    bool ok = hull;
    // That may have run the collector, and so other threads.
    if (ok && (old ? PyDict_GetItem(needs, buffer) == old : !PyObject_IsTrue(GET(buffer, Buffer, hooks)))) {
        ok = PyDict_SetItem(needs, buffer, hull) == 0;
        if (ok && !old)
            SET(buffer, Buffer, hooks, TAPE(SHARED_HOOKS));
    } else if (ok) {
        ok = succeeded(PyObject_CallFunctionObjArgs(TAPE(NEED), buffer, first, end, NULL));
    }
    Py_DecRef(first);
    Py_DecRef(end);
    Py_DecRef(hull);
    return ok;
}

// Does what the hooks of a launch's outputs would, if that is nothing, or to save all of a small buffer.
// Gives whether that was all, or -1 if it raises.
static int satisfy_hooks(PyObject *tape, PyObject *launch) {
    PyObject *bound = GET(launch, KernelLaunch, bound), *written = GET(bound, BoundLaunch, written);
    for (int64_t n = 0; n < length(written); n++) {
        PyObject *view = item(GET(launch, KernelLaunch, views), integer(written, n));
        PyObject *buffer = GET(view, View, buffer), *hooks = GET(buffer, Buffer, hooks);
        if (!PyObject_IsTrue(hooks))
            continue;
        PyObject *results = GET(GET(bound, BoundLaunch, writes), AnalysisCache, _results);
        PyObject *regions = PyDict_GetItem(results, GET(launch, KernelLaunch, scalars));
        PyObject *hull = PyDict_GetItem(TAPE(NEEDS), buffer);
        if (hooks != TAPE(SHARED_HOOKS) || length(hooks) != 1 || !regions || !hull)
            return false;
        PyObject *region = PyDict_GetItem(regions, item(written, n));
        int64_t offset = INTEGER(view, View, offset);
        int64_t start = offset + integer(region, 0), stop = offset + integer(region, 1);
        if (integer(hull, 1) <= start || stop <= integer(hull, 0))
            continue;
        if (stop - start != INTEGER(buffer, Buffer, nbytes) || stop - start >= SMALLEST_REGION)
            return false;
        if (!succeeded(PyObject_CallFunctionObjArgs(TAPE(SAVE_BUFFER), buffer, NULL)))
            return -1;
    }
    return true;
}

// Appends a launch's node to the tape, and has the undo log keep its `spans`. Gives false if it raises.
static bool keep(PyObject *tape, PyObject *launch, PyObject *activity, PyObject *spans) {
    PyObject *views = GET(launch, KernelLaunch, views);
    PyObject *node = PyType_GenericAlloc(LaunchNode, 0);
    bool ok = node && (GET(node, LaunchNode, residuals) = PyTuple_New(0)) &&
              (GET(node, LaunchNode, site) = PyObject_GetAttr(TAPE(SITES), site_name)) &&
              (GET(node, LaunchNode, killed) = vary(tape, views, activity));
    if (ok) {
        SET(node, LaunchNode, launch, launch);
        SET(node, LaunchNode, actual, launch);
        SET(node, LaunchNode, activity, activity);
        PyObject_GC_UnTrack(node);
        ok = PyList_Append(TAPE(ENTRIES), node) == 0;
    }
    Py_DecRef(node);
    for (int64_t n = 0; ok && n < length(spans); n++) {
        PyObject *span = item(spans, n), *view = item(views, integer(span, 0));
        int64_t offset = INTEGER(view, View, offset);
        ok = need(tape, GET(view, View, buffer), offset + integer(span, 1), offset + integer(span, 2));
    }
    return ok;
}

// `KernelLaunch.execute`. Gives false if it raises.
static bool execute(PyObject *tape, PyObject *launch) {
    int is_ready = satisfy_hooks(tape, launch);
    if (is_ready < 0)
        return false;
    PyObject *call = GET(GET(launch, KernelLaunch, bound), BoundLaunch, call), *result;
    if (call == None || !is_ready) {
        SET(launch, KernelLaunch, sink, TAPE(SINK));
        result = PyObject_CallMethod(launch, "execute", NULL);
        SET(launch, KernelLaunch, sink, None);
        return succeeded(result);
    }
    PyObject *views = GET(launch, KernelLaunch, views), *scalars = GET(launch, KernelLaunch, scalars);
    Py_IncRef(call = resolved(call, scalars)); // Another thread may switch the mode, and so drop it.
    result = PyObject_CallFunctionObjArgs(call, views, scalars, TAPE(SINK), NULL);
    Py_DecRef(call);
    return succeeded(result);
}

// Has the tape remember the exception that is being raised, unless it has an earlier one.
static void note_failure(PyObject *tape) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (GET(TAPE(SINK), ErrorSink, failure) == None)
        SET(TAPE(SINK), ErrorSink, failure, value);
    PyErr_Restore(type, value, traceback);
}

// record(program, latest, dim, views, scalars, is_deterministic) records a launch and executes it. It gives
// False, and does nothing, if the launch is unusual.
//
// The collector need not track the launch or its node, which saves a tenth of the time. Only a sink could
// lead from them back to the tape, by a failure's traceback, and this launch keeps none.
static PyObject *record(PyObject *tape, PyObject *const *arguments, Py_ssize_t) {
    PyObject *latest = arguments[1], *views = arguments[3], *scalars = arguments[4];
    int is_direct = thread_has(tape, base_name, None);
    if ((is_direct = is_direct == 1 ? thread_has(tape, no_grad_name, False) : is_direct) < 0)
        return NULL;
    if (!is_direct || !is_usual_launch(latest, arguments[2], views, scalars, arguments[5] != False))
        return PyBool_FromLong(false);
    PyObject *bound = item(latest, 0), *activity = usual_activity(tape, bound, views, scalars);
    PyObject *spans = activity ? GET(activity, LaunchActivity, spans) : NULL;
    if (spans == None)
        spans = PyDict_GetItem(GET(activity, LaunchActivity, _spans), scalars);
    if (!spans)
        return PyBool_FromLong(false);
    Py_IncRef(spans); // Another thread may replace the cached objects whenever Python runs.
    Py_IncRef(activity);
    PyObject *launch = PyType_GenericAlloc(KernelLaunch, 0);
    if (launch) {
        PyObject_GC_UnTrack(launch);
        if (views->ob_refcnt == 1) // Only the launch will refer to it.
            PyObject_GC_UnTrack(views);
        SET(launch, KernelLaunch, program, arguments[0]);
        SET(launch, KernelLaunch, bound, bound);
        SET(launch, KernelLaunch, views, views);
        SET(launch, KernelLaunch, scalars, scalars);
        SET(launch, KernelLaunch, sink, None);
    }
    bool ok = launch && keep(tape, launch, activity, spans) && execute(tape, launch);
    if (!ok)
        note_failure(tape);
    Py_DecRef(launch);
    Py_DecRef(activity);
    Py_DecRef(spans);
    return ok ? PyBool_FromLong(true) : NULL;
}
