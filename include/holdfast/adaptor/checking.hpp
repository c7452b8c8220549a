// An adaptor that reports misuse to the diagnostic handler and keeps it from the resource.
#pragma once

#include <cstddef>
#include <memory>
#include <source_location>
#include <string>

#include <holdfast/adaptor/audit.hpp>
#include <holdfast/adaptor/forwarding.hpp>
#include <holdfast/adaptor/label.hpp>

namespace holdfast {

/// Refuses double frees, foreign pointers and wrong sizes. Reports leaks as its last copy dies.
template <resource R>
class checking : public detail::forwarding<R> {
 public:
  checking()
    requires std::default_initializable<R>
      : checking(R()) {}
  explicit checking(const R& upstream) : detail::forwarding<R>(upstream) {}

  // A move copies, so no handle is ever empty.
  checking(const checking&) = default;
  checking& operator=(const checking&) = default;

  [[nodiscard]] void* allocate(
      stream_ref stream, std::size_t bytes, std::size_t alignment = default_alignment,
      std::source_location caller = std::source_location::current()) const {
    return take(&stream, bytes, alignment, caller);
  }
  [[nodiscard]] void* allocate_sync(
      std::size_t bytes, std::size_t alignment = default_alignment,
      std::source_location caller = std::source_location::current()) const {
    return take(nullptr, bytes, alignment, caller);
  }

  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment = default_alignment,
                  std::source_location caller = std::source_location::current()) const noexcept {
    give(&stream, block, bytes, alignment, caller);
  }
  void deallocate_sync(
      void* block, std::size_t bytes, std::size_t alignment = default_alignment,
      std::source_location caller = std::source_location::current()) const noexcept {
    give(nullptr, block, bytes, alignment, caller);
  }

  void trim(std::size_t bytes_to_keep = 0) const
    requires requires(R& r) { r.trim(std::size_t{}); }
  {
    this->upstream().trim(bytes_to_keep);
  }

  bool operator==(const checking& other) const noexcept { return audit_ == other.audit_; }

 private:
  void* take(const stream_ref* stream, std::size_t bytes, std::size_t alignment,
             std::source_location caller) const {
    void* const block = this->allocate_upstream(stream, bytes, alignment, caller);
    if (block == nullptr) return block;
    try {
      accept(audit_->open(block, bytes, detail::label_or(caller)));
    } catch (...) {
      this->deallocate_upstream(stream, block, bytes, alignment, caller);
      throw;
    }
    return block;
  }

  // The record closes first: once upstream has the block, another thread may get its address.
  void give(const stream_ref* stream, void* block, std::size_t bytes, std::size_t alignment,
            std::source_location caller) const noexcept {
    bool right = block == nullptr;
    if (!right) {
      driver::guarded(
          [&] { right = accept(audit_->close(block, bytes, detail::label_or(caller))); });
    }
    if (right) this->deallocate_upstream(stream, block, bytes, alignment, caller);
  }

  static bool accept(const std::string& problem) noexcept {
    if (!problem.empty()) diagnose(severity::error, problem);
    return problem.empty();
  }

  std::shared_ptr<detail::audit> audit_ = std::make_shared<detail::audit>();
};

}  // namespace holdfast
