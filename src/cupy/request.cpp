#include "request.hpp"

#include <new>
#include <stdexcept>

#include <holdfast/driver/error.hpp>

namespace holdfast::cupy {
namespace {

PyObject* shortage_handler = nullptr;

reference python_exception(const std::exception& failure) {
  const reference message = checked(PyUnicode_FromFormat("%s", failure.what()));
  const auto make = [&](const char* name) {
    return call(import_from("holdfast._errors", name).get(), message);
  };
  if (dynamic_cast<const std::bad_alloc*>(&failure) != nullptr) return make("OutOfMemoryError");
  if (dynamic_cast<const std::invalid_argument*>(&failure) != nullptr) {
    return call(PyExc_ValueError, message);
  }
  const auto* const from_driver = dynamic_cast<const error*>(&failure);
  if (from_driver == nullptr) return make("Error");
  reference made = make("DriverError");
  const reference code = checked(PyLong_FromLong(from_driver->code()));
  if (PyObject_SetAttrString(made.get(), "code", code.get()) != 0) throw python_error();
  return made;
}

void set_exception(const reference& exception) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
}

}  // namespace

framework::library& library() {
  static framework::library* const found = holdfast_framework_library(framework::interface_version);
  if (found == nullptr) {
    throw std::runtime_error("holdfast: this process has loaded libholdfast of another release");
  }
  return *found;
}

std::size_t requested_size(PyObject* size) {
  const reference number = checked(PyNumber_Index(size));
  const std::size_t bytes = PyLong_AsSize_t(number.get());
  if (bytes == SIZE_MAX && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "holdfast: `size` is out of range: %S", number.get());
    throw python_error();
  }
  return bytes;
}

void set_shortage_handler(PyObject* function) {
  const reference earlier(shortage_handler);
  shortage_handler = Py_NewRef(function);
}

void* allocate_or_raise(std::size_t size, const std::function<void*()>& allocate,
                        const std::function<std::size_t()>& used_bytes) {
  void* block = nullptr;
  std::size_t used = 0;
  const auto attempt = [&]() -> reference {
    try {
      without_gil([&] { block = allocate(); });
      return nullptr;
    } catch (const std::bad_alloc& failure) {
      return python_exception(failure);
    }
  };
  if (!attempt()) return block;
  if (shortage_handler != nullptr) call(shortage_handler);
  reference cause = attempt();
  if (!cause) return block;

  without_gil([&] { used = used_bytes(); });
  const reference failure =
      call(import_from("cupy.cuda.memory", "OutOfMemoryError").get(),
           checked(PyLong_FromSize_t(size)), checked(PyLong_FromSize_t(used)));
  PyException_SetCause(failure.get(), cause.release());
  set_exception(failure);
  throw python_error();
}

void set_python_error(const std::exception& failure) {
  if (dynamic_cast<const python_error*>(&failure) != nullptr) return;
  try {
    set_exception(python_exception(failure));
  } catch (const python_error&) {
    return;  // The failure to make the exception is raised in its place.
  }
}

}  // namespace holdfast::cupy
