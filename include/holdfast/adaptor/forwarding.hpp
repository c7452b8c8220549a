// What every adaptor passes on to its upstream resource, and where it can step in.
#pragma once

#include <concepts>
#include <cstddef>

#include <holdfast/adaptor/call_site.hpp>
#include <holdfast/core/resource.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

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

  void trim(std::size_t bytes_to_keep = 0) const
    requires requires(R& r) { r.trim(std::size_t{}); }
  {
    upstream_.trim(bytes_to_keep);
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

  [[nodiscard]] void* allocate_growable(stream_ref stream, std::size_t max_bytes) const
    requires grows_in_place<R>
  {
    return upstream_.allocate_growable(stream, max_bytes);
  }

  std::size_t resize_growable(stream_ref stream, void* block, std::size_t bytes) const
    requires grows_in_place<R>
  {
    return upstream_.resize_growable(stream, block, bytes);
  }

  void deallocate_growable(stream_ref stream, void* block) const noexcept
    requires grows_in_place<R>
  {
    upstream_.deallocate_growable(stream, block);
  }

 protected:
  // Note [Copying an adaptor]
  // With a plain `const R&`, a copy would ask whether the adaptor converts to `R`. For an
  // `any_resource` the answer depends on whether the adaptor can be copied.
  explicit forwarding(const std::same_as<R> auto& upstream) : upstream_(upstream) {}

 private:
  mutable R upstream_;  // a handle: its constness says nothing about the resource
};

/// The arguments that an allocation and a free have in common.
struct call_arguments {
  const stream_ref* stream = nullptr;  // null for a synchronous call
  std::size_t bytes = 0, alignment = 0;
  call_site caller{};
};

/// Sends both kinds of allocation to `Adaptor::take`, and both kinds of free to `Adaptor::give`.
template <class Adaptor, resource R>
class intercepting : public forwarding<R> {
 public:
  [[nodiscard]] void* allocate(stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment,
                               call_site caller = call_site::current()) const {
    return self().take({&stream, bytes, alignment, caller});
  }
  [[nodiscard]] void* allocate(cccl_stream auto stream, std::size_t bytes, std::size_t alignment,
                               call_site caller = call_site::current()) const {
    return for_cccl([&] { return allocate(stream_ref(stream), bytes, alignment, caller); });
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment,
                                    call_site caller = call_site::current()) const {
    return self().take({nullptr, bytes, alignment, caller});
  }

  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment = default_alignment,
                  call_site caller = call_site::current()) const noexcept {
    self().give(block, {&stream, bytes, alignment, caller});
  }
  void deallocate_sync(void* block, std::size_t bytes, std::size_t alignment = default_alignment,
                       call_site caller = call_site::current()) const noexcept {
    self().give(block, {nullptr, bytes, alignment, caller});
  }

 private:
  friend Adaptor;
  explicit intercepting(const std::same_as<R> auto& upstream) : forwarding<R>(upstream) {}

  const Adaptor& self() const noexcept { return static_cast<const Adaptor&>(*this); }

  // Stacked adaptors all learn the same caller.
  static constexpr bool takes_caller = requires(R& r, std::size_t n, call_site caller) {
    r.allocate_sync(n, n, caller);
    r.deallocate_sync(nullptr, n, n, caller);
  };

  void* allocate_upstream(const call_arguments& c) const {
    R& r = this->upstream();
    if constexpr (takes_caller) {
      return c.stream ? r.allocate(*c.stream, c.bytes, c.alignment, c.caller)
                      : r.allocate_sync(c.bytes, c.alignment, c.caller);
    } else {
      return c.stream ? r.allocate(*c.stream, c.bytes, c.alignment)
                      : r.allocate_sync(c.bytes, c.alignment);
    }
  }

  void deallocate_upstream(void* block, const call_arguments& c) const noexcept {
    R& r = this->upstream();
    if constexpr (takes_caller) {
      c.stream ? r.deallocate(*c.stream, block, c.bytes, c.alignment, c.caller)
               : r.deallocate_sync(block, c.bytes, c.alignment, c.caller);
    } else {
      c.stream ? r.deallocate(*c.stream, block, c.bytes, c.alignment)
               : r.deallocate_sync(block, c.bytes, c.alignment);
    }
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
