// What every adaptor passes on to its upstream resource unchanged.
#pragma once

#include <cstddef>
#include <source_location>

#include <holdfast/core/resource.hpp>

namespace holdfast::detail {

/// An adaptor has each optional member exactly if its upstream has it.
template <resource R>
class forwarding {
 public:
  static constexpr memory_kind kind = R::kind;

  /// For the members that are particular to `R`. The adaptor sees nothing that is done through it.
  R& upstream() const noexcept { return upstream_; }

  auto stats() const
    requires requires(R& r) { r.stats(); }
  {
    return upstream_.stats();
  }

  int device() const
    requires requires(R& r) { r.device(); }
  {
    return upstream_.device();
  }

  bool alive() const noexcept
    requires requires(R& r) { r.alive(); }
  {
    return upstream_.alive();
  }

  template <class Owner>
  void attach(Owner&& owner, const void* block, std::size_t bytes) const
    requires requires(R& r) { r.attach(owner, block, bytes); }
  {
    upstream_.attach(owner, block, bytes);
  }

  void record_use(stream_ref stream, const void* block, std::size_t bytes) const
    requires requires(R& r) { r.record_use(stream, block, bytes); }
  {
    upstream_.record_use(stream, block, bytes);
  }

 protected:
  explicit forwarding(const R& upstream) : upstream_(upstream) {}

  // A null `stream` means the synchronous call. Stacked adaptors all learn the same caller.
  void* allocate_upstream(const stream_ref* stream, std::size_t bytes, std::size_t alignment,
                          std::source_location caller) const {
    if constexpr (takes_caller) {
      return stream ? upstream_.allocate(*stream, bytes, alignment, caller)
                    : upstream_.allocate_sync(bytes, alignment, caller);
    } else {
      return stream ? upstream_.allocate(*stream, bytes, alignment)
                    : upstream_.allocate_sync(bytes, alignment);
    }
  }

  void deallocate_upstream(const stream_ref* stream, void* block, std::size_t bytes,
                           std::size_t alignment, std::source_location caller) const noexcept {
    if constexpr (takes_caller) {
      stream ? upstream_.deallocate(*stream, block, bytes, alignment, caller)
             : upstream_.deallocate_sync(block, bytes, alignment, caller);
    } else {
      stream ? upstream_.deallocate(*stream, block, bytes, alignment)
             : upstream_.deallocate_sync(block, bytes, alignment);
    }
  }

 private:
  static constexpr bool takes_caller = requires(R& r, std::size_t n, std::source_location caller) {
    r.allocate_sync(n, n, caller);
    r.deallocate_sync(nullptr, n, n, caller);
  };

  mutable R upstream_;  // a handle: its constness says nothing about the resource
};

}  // namespace holdfast::detail
