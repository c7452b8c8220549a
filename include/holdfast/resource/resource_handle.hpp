// The public face that all six resources share.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <utility>

#include <holdfast/core/managed.hpp>
#include <holdfast/resource/resource_core.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A cheap, thread-safe handle that is equal to its copies. A move copies, so none is ever empty.
template <class State, memory_kind Kind>
class resource_handle {
 public:
  static constexpr memory_kind kind = Kind;

  resource_handle(const resource_handle& other) noexcept : state_(other.state_) {
    state_->handles.add_copy();
  }
  // NOLINTNEXTLINE(performance-move-constructor-init)
  resource_handle(resource_handle&& other) noexcept : resource_handle(std::as_const(other)) {
    std::swap(is_first_, other.is_first_);
  }
  resource_handle& operator=(const resource_handle& other) noexcept {
    return *this = resource_handle(other);
  }
  resource_handle& operator=(resource_handle&& other) noexcept {
    resource_handle taken(std::move(other));
    std::swap(state_, taken.state_);
    std::swap(is_first_, taken.is_first_);
    return *this;
  }
  bool operator==(const resource_handle& other) const noexcept { return state_ == other.state_; }

  /// Device memory is for work on `stream` from here on. The CPU may use other kinds at once.
  [[nodiscard]] void* allocate(stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return state_->allocate(stream, bytes, alignment);
  }

  /// See Note [Calls from CCCL].
  [[nodiscard]] void* allocate(cccl_stream auto stream, std::size_t bytes,
                               std::size_t alignment) const {
    return for_cccl([&] { return allocate(stream_ref(stream), bytes, alignment); });
  }

  /// The allocation, and all work on the block, must be ordered before this point of `stream`.
  /// `bytes` is as allocated.
  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t /*alignment*/ = default_alignment) const noexcept {
    state_->deallocate(stream, block, bytes);
  }

  /// For any stream at once. The block belongs to no capture, even if one is under way.
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return state_->allocate_sync(bytes, alignment);
  }

  /// All work on the block must have finished. A stream-ordered allocation counts as work.
  void deallocate_sync(void* block, std::size_t bytes,
                       std::size_t /*alignment*/ = default_alignment) const noexcept {
    state_->deallocate_sync(block, bytes);
  }

  /// The block's free will also wait for the work that `stream` has queued so far.
  void record_use(stream_ref stream, const void* block, std::size_t bytes) const {
    driver::refuse_if_forked();
    state_->record_use(stream, block, bytes);
  }

  /// The graph keeps the block from then on, freed or not. A native graph passes this on only to
  /// later clones and executables.
  void attach(stream_ref capturing, const void* block, std::size_t bytes) const {
    state_->attach(capturing, block, bytes);
  }
  void attach(graph& owner, const void* block, std::size_t bytes) const {
    state_->attach(owner, block, bytes);
  }
  void attach(CUgraph owner, const void* block, std::size_t bytes) const {
    state_->attach(owner, block, bytes);
  }

  /// Returns unused memory to the driver, down to `keep` reserved bytes. May wait for the device.
  void trim(std::size_t keep = 0) const { state_->trim(keep); }

  statistics stats() const {
    driver::refuse_if_forked();
    return state_->stats();
  }

  /// Both peaks start again from the present figures.
  void reset_peaks() const {
    driver::refuse_if_forked();
    state_->reset_peaks();
  }

  std::size_t limit() const noexcept { return state_->limit(); }

  int device() const noexcept { return state_->device().ordinal(); }

  /// False after a reset of the device, after CUDA has shut down, and in a forked child. The
  /// device's streams are then gone too, and must not be given to any call.
  bool alive() const noexcept { return state_->device().primary().alive(); }

  /// Lets kernels on other devices use every block, later ones too.
  void grant_access(int peer) const { set_access({&peer, 1}, true); }
  void grant_access(std::span<const int> peers) const { set_access(peers, true); }
  void grant_access(std::initializer_list<int> peers) const { set_access(peers, true); }
  void revoke_access(int peer) const { set_access({&peer, 1}, false); }
  void revoke_access(std::span<const int> peers) const { set_access(peers, false); }
  void revoke_access(std::initializer_list<int> peers) const { set_access(peers, false); }

  bool accessible_from(int ordinal) const {
    const auto active = state_->device().activate();
    return state_->accessible_from(driver::existing_device(ordinal));
  }

  bool concurrent_access() const
    requires(Kind == memory_kind::managed)
  {
    return has_concurrent_managed_access(device());
  }

  /// Does nothing in a capture, or without concurrent access.
  void prefetch(stream_ref stream, const void* block, std::size_t bytes, location to) const
    requires(Kind == memory_kind::managed)
  {
    detail::prefetch(state_->device(), stream, block, bytes, to);
  }

  /// Does nothing without concurrent access.
  void advise(const void* block, std::size_t bytes, CUmem_advise advice, location where) const
    requires(Kind == memory_kind::managed)
  {
    detail::advise(state_->device(), block, bytes, advice, where);
  }

 protected:
  explicit resource_handle(State* made) noexcept : state_(made), is_first_(true) {}
  ~resource_handle() {
    if (is_first_ ? state_->handles.remove_first() : state_->handles.remove_copy())
      state_->end_handles();
  }

  State& state() const noexcept { return *state_; }

 private:
  void set_access(std::span<const int> peers, bool granted) const {
    const auto active = state_->device().activate();
    for (const int peer : peers) {
      if (driver::existing_device(peer) == device() && !granted) {
        throw std::invalid_argument("holdfast: a resource's own device always has access");
      }
      int possible = 1;
      if (Kind == memory_kind::device && granted && peer != device()) {
        driver::api().device_can_access_peer(&possible, peer, device());
      }
      if (possible == 0) {
        throw error(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "device " + std::to_string(peer) +
                                                            " has no peer access to device " +
                                                            std::to_string(device()));
      }
    }
    for (const int peer : peers) {
      if (peer != device()) state_->set_access(peer, granted);
    }
  }

  State* state_;
  bool is_first_ = false;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
