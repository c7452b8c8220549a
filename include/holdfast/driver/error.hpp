// How failures reach the user: exceptions, and a handler for the paths that cannot throw.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>

#include <holdfast/platform/version.hpp>

#if CUDA_VERSION < 12060
#error "holdfast needs cuda.h from CUDA 12.6 or later"
#endif

namespace holdfast::inline HOLDFAST_RELEASE {

/// A driver call failed, or the toolkit, driver or device lacks something.
class [[gnu::visibility("default")]] error : public std::runtime_error {
 public:
  error(CUresult code, const std::string& message)
      : std::runtime_error("holdfast: " + message), code_(code) {}

  CUresult code() const noexcept { return code_; }

 private:
  CUresult code_;
};

enum class severity { warning, error };

/// Runs on any thread, the driver's own included. It must not throw, or call CUDA or holdfast.
using diagnostic_handler = void (*)(severity, std::string_view message);

namespace detail {

// Default visibility lets the dynamic linker give all shared objects the same handler.
[[gnu::visibility("default")]] inline std::atomic<diagnostic_handler> installed_handler{nullptr};

}  // namespace detail

/// Replaces the handler and returns the previous one. Null stands for printing to stderr.
inline diagnostic_handler set_diagnostic_handler(diagnostic_handler handler) noexcept {
  return detail::installed_handler.exchange(handler);
}

inline void diagnose(severity level, std::string_view message) noexcept {
  if (const auto handler = detail::installed_handler.load()) return handler(level, message);
  std::fprintf(stderr, "%.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace holdfast::inline HOLDFAST_RELEASE
