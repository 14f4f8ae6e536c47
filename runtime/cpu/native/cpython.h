// What the native code uses of CPython. All of it is in the stable ABI of 3.11, so one IR serves every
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
extern PyObject PyCFunction_Type, PyTuple_Type;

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

extern PyObject *PyExc_MemoryError;
int PyErr_CheckSignals(void);
void PyErr_Clear(void);
PyObject *PyErr_NoMemory(void);
void PyErr_SetString(PyObject *type, const char *message);
// Fetch gives the caller three references, and Restore steals them.
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);

// The function holds a reference to `self` and one to `module`.
PyObject *PyCFunction_NewEx(PyMethodDef *method, PyObject *self, PyObject *module);
PyObject *PyObject_CallFunction(PyObject *callable, const char *format, ...);
PyObject *PyObject_CallFunctionObjArgs(PyObject *callable, ...);
PyObject *PyObject_CallNoArgs(PyObject *callable);
PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);

PyObject *PyLong_FromLongLong(long long value);
long long PyLong_AsLongLong(PyObject *number);
PyObject *PyUnicode_InternFromString(const char *text);
Py_ssize_t PySequence_Size(PyObject *sequence);
PyObject *PySequence_GetItem(PyObject *sequence, Py_ssize_t index);
Py_ssize_t PyList_Size(PyObject *list);
int PyList_SetSlice(PyObject *list, Py_ssize_t start, Py_ssize_t stop, PyObject *items);

PyObject *PyBytes_FromStringAndSize(const char *data, Py_ssize_t size);
int PyBytes_AsStringAndSize(PyObject *bytes, char **data, Py_ssize_t *size);

// These give borrowed references.
PyObject *PyList_GetItem(PyObject *list, Py_ssize_t index);
PyObject *PyTuple_GetItem(PyObject *tuple, Py_ssize_t index);
PyObject *PyCFunction_GetSelf(PyObject *function);
void *PyCFunction_GetFunction(PyObject *function);
