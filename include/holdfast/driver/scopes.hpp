// Scopes that change the calling thread's driver state and put it back exactly.
#pragma once

#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// While it lives, this thread may make calls that a capture elsewhere would otherwise forbid.
class relaxed_capture_scope {
 public:
  relaxed_capture_scope() { driver::api().exchange_capture_mode(&mode_); }
  ~relaxed_capture_scope() {
    if (mode_ != CU_STREAM_CAPTURE_MODE_RELAXED) {
      driver::entries.exchange_capture_mode.or_report(&mode_);
    }
  }
  relaxed_capture_scope(const relaxed_capture_scope&) = delete;
  relaxed_capture_scope& operator=(const relaxed_capture_scope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

namespace driver {

/// For destructors: runs `step` in a relaxed scope, and once more if that fails.
template <class Step>
void clean_up(const Step& step) noexcept {
  const auto relaxed_step = [&] {
    const relaxed_capture_scope relaxed;
    step();
  };
  if (!guarded(relaxed_step)) guarded(relaxed_step);
}

inline CUcontext current_context() {
  CUcontext context = nullptr;
  api().context_current(&context);
  return context;
}

/// Makes a context current and relaxes the capture mode: the setting for every slow path.
class scope {
 public:
  HOLDFAST_SLOW explicit scope(CUcontext context);
  HOLDFAST_SLOW ~scope();
  scope(const scope&) = delete;
  scope& operator=(const scope&) = delete;

  /// Keeps the caller's context, which gives the default streams their meaning, if there is one.
  static scope current_or(CUcontext fallback) {
    CUcontext current = current_context();
    return scope(current != nullptr ? current : fallback);
  }

 private:
  relaxed_capture_scope relaxed_;
  bool pushed_;
};

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

HOLDFAST_SLOW scope::scope(CUcontext context) : pushed_(current_context() != context) {
  if (pushed_) api().context_push(context);
}

HOLDFAST_SLOW scope::~scope() {
  CUcontext popped = nullptr;
  if (pushed_) entries.context_pop.or_report(&popped);
}

#endif

}  // namespace driver
}  // namespace holdfast::inline HOLDFAST_RELEASE
