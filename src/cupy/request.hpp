// What both allocators do with a request: read its size, try twice, and raise what went wrong.
#pragma once

#include "python.hpp"

#include <cstddef>
#include <functional>

#include "../framework/memory.hpp"

namespace holdfast::cupy {

/// Throws if libholdfast is of another release than this module.
framework::library& library();

std::size_t requested_size(PyObject* size);

/// `function` is called with no arguments when memory has run out, before the second attempt.
void set_shortage_handler(PyObject* function);

/// Runs `allocate` without the GIL. If it twice finds no memory, raises CuPy's error, which quotes
/// `used_bytes`.
void* allocate_or_raise(std::size_t size, const std::function<void*()>& allocate,
                        const std::function<std::size_t()>& used_bytes);

/// Sets the Python exception that stands for `failure`.
void set_python_error(const std::exception& failure);

/// The body of a function that Python calls. `step` returns a `reference`.
template <class Step>
PyObject* result_or_error(const Step& step) {
  try {
    return step().release();
  } catch (const std::exception& failure) {
    set_python_error(failure);
    return nullptr;
  }
}

}  // namespace holdfast::cupy
