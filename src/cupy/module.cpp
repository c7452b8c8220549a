// The functions of holdfast._cupy. CuPy's own hook for C functions cannot raise an exception, so
// the allocators are Python builtins.
#include "python.hpp"

#include <array>
#include <cstdint>
#include <stdexcept>

#include "device_allocator.hpp"
#include "pinned_allocator.hpp"
#include "request.hpp"

namespace holdfast::cupy {
namespace {

reference allocator(PyObject* size) { return allocate_on_device(requested_size(size)); }

reference pinned_allocator(PyObject* size) { return allocate_pinned(requested_size(size)); }

reference open_current_device(PyObject* /*nothing*/) {
  const int device = library().current_device();
  open_device(device);
  return checked(PyLong_FromLong(device));
}

reference trim(PyObject* /*nothing*/) {
  framework::device_memory& memory = open_device(library().current_device());
  without_gil([&] { memory.trim(); });
  return none();
}

// These two leave out the first-use handler, which calls them.
reference limit(PyObject* arguments) {
  int device = 0;
  if (PyArg_ParseTuple(arguments, "i", &device) == 0) throw python_error();
  std::size_t bytes = 0;
  without_gil([&] { bytes = library().open(device).limit(); });
  return checked(PyLong_FromSize_t(bytes != SIZE_MAX ? bytes : 0));
}

reference set_limit(PyObject* arguments) {
  int device = 0;
  unsigned long long bytes = 0;
  if (PyArg_ParseTuple(arguments, "iK", &device, &bytes) == 0) throw python_error();
  without_gil([&] { library().open(device).set_limit(bytes != 0 ? bytes : SIZE_MAX); });
  return none();
}

reference stream_ends(PyObject* arguments) {
  int device = 0;
  unsigned long long stream = 0;
  if (PyArg_ParseTuple(arguments, "iK", &device, &stream) == 0) throw python_error();
  end_stream(device, reinterpret_cast<holdfast_stream>(stream));
  return none();
}

reference expect_plain_peer_copies(PyObject* /*nothing*/) {
  without_gil([] { library().expect_plain_peer_copies(); });
  return none();
}

template <void (*Set)(PyObject*)>
reference set_handler(PyObject* function) {
  Set(function);
  return none();
}

// Does what assigning to `__class__` does, which Python allows only if the old class is mutable.
reference set_class(PyObject* arguments) {
  PyObject* object = nullptr;
  PyObject* subclass = nullptr;
  if (PyArg_ParseTuple(arguments, "OO!", &object, &PyType_Type, &subclass) == 0) {
    throw python_error();
  }
  auto* const before = Py_TYPE(object);
  auto* const after = reinterpret_cast<PyTypeObject*>(subclass);
  const auto is_same = [&](const char* name) {
    const reference a = checked(PyObject_GetAttrString(reinterpret_cast<PyObject*>(before), name));
    const reference b = checked(PyObject_GetAttrString(subclass, name));
    return PyObject_RichCompareBool(a.get(), b.get(), Py_EQ) == 1;
  };
  if (PyType_IsSubtype(after, before) == 0 || PyType_IS_GC(after) != PyType_IS_GC(before) ||
      !is_same("__basicsize__") || !is_same("__dictoffset__") || !is_same("__weakrefoffset__")) {
    throw std::runtime_error("holdfast: CuPy's default pool is not of the expected class");
  }
  Py_INCREF(subclass);
  Py_SET_TYPE(object, after);
  return none();
}

template <reference (*Function)(PyObject*)>
PyObject* builtin(PyObject* /*module*/, PyObject* argument) {
  return result_or_error([&] { return Function(argument); });
}

std::array<PyMethodDef, 12> functions{{
    {"allocator", builtin<allocator>, METH_O,
     "allocator(size, /)\n--\n\nAllocates on the current stream. For `cupy.cuda.using_allocator`."},
    {"pinned_allocator", builtin<pinned_allocator>, METH_O, nullptr},
    {"open_current_device", builtin<open_current_device>, METH_NOARGS, nullptr},
    {"trim", builtin<trim>, METH_NOARGS, nullptr},
    {"limit", builtin<limit>, METH_VARARGS, nullptr},
    {"set_limit", builtin<set_limit>, METH_VARARGS, nullptr},
    {"end_stream", builtin<stream_ends>, METH_VARARGS, nullptr},
    {"expect_plain_peer_copies", builtin<expect_plain_peer_copies>, METH_NOARGS, nullptr},
    {"set_shortage_handler", builtin<set_handler<set_shortage_handler>>, METH_O, nullptr},
    {"set_first_use_handler", builtin<set_handler<set_first_use_handler>>, METH_O, nullptr},
    {"set_class", builtin<set_class>, METH_VARARGS, nullptr},
    {},
}};

PyModuleDef definition{PyModuleDef_HEAD_INIT,
                       "holdfast._cupy",
                       nullptr,
                       -1,
                       functions.data(),
                       nullptr,
                       nullptr,
                       nullptr,
                       nullptr};

}  // namespace
}  // namespace holdfast::cupy

PyMODINIT_FUNC PyInit__cupy() {  // NOLINT(bugprone-reserved-identifier): Python chooses the name
  using namespace holdfast::cupy;
  return result_or_error([] {
    library();
    load_device_allocator();
    load_pinned_allocator();
    return checked(PyModule_Create(&definition));
  });
}
