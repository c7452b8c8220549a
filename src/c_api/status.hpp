// Turns exceptions into statuses.
#pragma once

#include <holdfast/holdfast.h>

#include <stdexcept>

namespace holdfast::c_api {

class in_use : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Call while handling an exception. Keeps its text for `holdfast_last_error`.
[[gnu::cold]] holdfast_status note_failure() noexcept;

[[noreturn, gnu::cold]] void refuse_null(const char* name);

template <class T>
T& required(T* argument, const char* name) {
  if (argument == nullptr) refuse_null(name);
  return *argument;
}

/// Clears a result first, so that a failure leaves no stale pointer there.
template <class T>
T*& output(T** result, const char* name) {
  return required(result, name) = nullptr;
}

template <class Step>
holdfast_status status_of(const Step& step) noexcept {
  try {
    step();
    return HOLDFAST_OK;
  } catch (...) {
    return note_failure();
  }
}

}  // namespace holdfast::c_api
