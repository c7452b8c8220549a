// A context, and the one way to wait for all of its work that spares captures.
#pragma once

#include <holdfast/driver/scopes.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::driver {

/// Names one life of a context. A device reset keeps the handle, but frees all that it owned.
class context {
 public:
  context() = default;
  explicit context(CUcontext handle) : cuda_(&api()), handle_(handle) {
    api().context_id(handle, &id_);
  }

  /// Legal whether or not the stream is capturing. A green context's stream counts as the primary
  /// context's, whose events and device-wide wait cover it.
  static context of(CUstream stream) {
    CUcontext handle = nullptr;
    if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
      handle = current_context();
    } else {
      CUgreenCtx green = nullptr;
      api().stream_context(stream, &handle, &green);
    }
    return context(handle);
  }

  /// The driver may refuse to say, for a stream whose capture has failed.
  static context of_or(CUstream stream, const context& fallback) {
    try {
      return of(stream);
    } catch (const error&) {
      return fallback;
    }
  }

  CUcontext get() const noexcept { return handle_; }
  explicit operator bool() const noexcept { return handle_ != nullptr; }
  bool operator==(const context& other) const noexcept {
    return handle_ == other.handle_ && id_ == other.id_;
  }

  /// A table that is loaded, even in a shared object that has not loaded its own.
  const table& cuda() const noexcept { return *cuda_; }

  /// False after a reset, a fork or the driver's shutdown: the context's handles are then stale.
  bool alive() const noexcept {
    unsigned long long id = id_;
    const CUresult code = cuda_->context_id.raw(handle_, &id);
    return id == id_ && code != CUDA_ERROR_CONTEXT_IS_DESTROYED &&
           code != CUDA_ERROR_INVALID_CONTEXT && code != CUDA_ERROR_DEINITIALIZED &&
           code != CUDA_ERROR_NOT_INITIALIZED;
  }

  /// Note [Device-wide wait]
  /// cuCtxSynchronize and cuCtxRecordEvent invalidate every capture in the context, even from a
  /// relaxed scope. Freeing a plain allocation waits for the same work, that of destroyed streams
  /// included, and spares them. The driver promises only that it "may" wait, so a GPU test pins
  /// this down. Other threads' launches block meanwhile, which makes it the last resort.
  void wait_for_all_work() const {
    if (!alive()) return;
    const scope active(handle_);
    CUdeviceptr on_device = 0;
    if (api().memory_allocate.unless(CUDA_ERROR_OUT_OF_MEMORY, &on_device, 1)) {
      return api().memory_free(on_device);
    }
    void* on_host = nullptr;
    api().host_allocate(&on_host, 1, 0);
    api().host_free(on_host);
  }

 private:
  const table* cuda_ = &entries;
  CUcontext handle_ = nullptr;
  unsigned long long id_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::driver
