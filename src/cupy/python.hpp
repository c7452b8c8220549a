// The few conveniences over Python's C API that this module needs. The GIL guards all its state.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>

namespace holdfast::cupy {

/// Says that a Python exception has been set.
struct python_error : std::exception {};

struct drop_reference {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using reference = std::unique_ptr<PyObject, drop_reference>;

/// Takes the result of a call that returns a new reference, or null with an exception set.
inline reference checked(PyObject* result) {
  if (result == nullptr) throw python_error();
  return reference(result);
}

inline reference none() { return reference(Py_NewRef(Py_None)); }

inline reference import_from(const char* module, const char* name) {
  return checked(PyObject_GetAttrString(checked(PyImport_ImportModule(module)).get(), name));
}

template <class... References>
reference call(PyObject* function, const References&... arguments) {
  return checked(PyObject_CallFunctionObjArgs(function, arguments.get()..., nullptr));
}

/// For all that may wait, since the device may itself be waiting for a callback in Python.
///
/// At shutdown, Python ends a daemon thread that asks for the GIL by unwinding its stack. So that
/// call is made in no destructor, and no caller may be `noexcept` or catch everything.
template <class Step>
void without_gil(const Step& step) {
  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    step();
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace holdfast::cupy
