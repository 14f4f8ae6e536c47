// What the native code uses of CPython. Its functions are in the stable ABI of 3.11, so one IR serves every
// version.
//
// A function that returns a PyObject gives a new reference, or NULL with an exception set.
#pragma once

#include "system.h"

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;
typedef int PyGILState_STATE;
typedef int64_t Py_ssize_t;

struct PyObject {
    Py_ssize_t ob_refcnt;
    PyObject *ob_type;
};
typedef struct {
    PyObject ob_base;
    Py_ssize_t ob_size;
} PyVarObject;
extern PyObject PyCFunction_Type, PyList_Type, PyTuple_Type, _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;

typedef struct {
    const char *ml_name;
    void *ml_meth;
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;
#define METH_O 0x08
#define METH_FASTCALL 0x80

// Both accept NULL.
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);

PyThreadState *PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState *thread);
PyGILState_STATE PyGILState_Ensure(void);
void PyGILState_Release(PyGILState_STATE state);

extern PyObject *PyExc_MemoryError, *PyExc_TypeError;
int PyErr_CheckSignals(void);
void PyErr_Clear(void);
PyObject *PyErr_NoMemory(void);
void PyErr_SetString(PyObject *type, const char *message);
// Fetch gives the caller three references, and Restore steals them.
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_NormalizeException(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);

// The function holds a reference to `self` and one to `module`.
PyObject *PyCFunction_NewEx(PyMethodDef *method, PyObject *self, PyObject *module);
PyObject *PyObject_CallFunction(PyObject *callable, const char *format, ...);
PyObject *PyObject_CallFunctionObjArgs(PyObject *callable, ...);
PyObject *PyObject_CallMethod(PyObject *object, const char *name, const char *format, ...);
PyObject *PyObject_CallNoArgs(PyObject *callable);
PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);
PyObject *PyObject_GetAttrString(PyObject *object, const char *name);
void PyObject_GC_UnTrack(PyObject *object);
#define Py_EQ 2
int PyObject_RichCompareBool(PyObject *a, PyObject *b, int comparison);
int PyObject_IsTrue(PyObject *object);
PyObject *PyType_GenericAlloc(PyObject *type, Py_ssize_t items);
PyObject *Py_BuildValue(const char *format, ...);

PyObject *PyBool_FromLong(long value);
PyObject *PyLong_FromLongLong(long long value);
long long PyLong_AsLongLong(PyObject *number);
PyObject *PyUnicode_InternFromString(const char *text);

PyObject *PyTuple_New(Py_ssize_t size);
PyObject *PyTuple_Pack(Py_ssize_t size, ...);
PyObject *PyList_New(Py_ssize_t size);
// These two steal the item.
int PyTuple_SetItem(PyObject *tuple, Py_ssize_t index, PyObject *item);
int PyList_SetItem(PyObject *list, Py_ssize_t index, PyObject *item);
int PyList_Append(PyObject *list, PyObject *item);
int PyList_SetSlice(PyObject *list, Py_ssize_t start, Py_ssize_t stop, PyObject *items);

int PySet_Add(PyObject *set, PyObject *key);
int PySet_Contains(PyObject *set, PyObject *key);
int PySet_Discard(PyObject *set, PyObject *key);
int PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value);
int PyDict_DelItem(PyObject *dict, PyObject *key);

PyObject *PyBytes_FromStringAndSize(const char *data, Py_ssize_t size);
int PyBytes_AsStringAndSize(PyObject *bytes, char **data, Py_ssize_t *size);

// These give borrowed references.
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key); // NULL, with no exception, if it is absent
PyObject *PyCFunction_GetSelf(PyObject *function);
void *PyCFunction_GetFunction(PyObject *function);

// Direct access to objects, for which a call into CPython would take several times as long.

// The slot that lies at an offset from runtime/cpu/slots.py. It holds a reference, or NULL if it is unset.
#define SLOT(object, offset) (*(PyObject **)((char *)(object) + (offset)))

// The length of a tuple, a list or a bytes object.
static inline int64_t length(PyObject *sequence) { return ((PyVarObject *)sequence)->ob_size; }

// A tuple's items lie at its type's `__basicsize__`, which differs between versions. The loader sets this.
static int64_t tuple_items_offset;

// A borrowed item of a tuple or a list. A list points to its items right after its length.
static inline PyObject *item(PyObject *sequence, int64_t n) {
    if (sequence->ob_type != &PyList_Type)
        return SLOT(sequence, tuple_items_offset + 8 * n);
    return (*(PyObject ***)((PyVarObject *)sequence + 1))[n];
}
