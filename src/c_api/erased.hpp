// Any of the six resources, traced or not, behind `holdfast_resource`.
#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <memory>
#include <mutex>
#include <stdexcept>

#include <holdfast/adaptor/tracing.hpp>
#include <holdfast/arena/arena.hpp>

#include "borrowed_backing.hpp"
#include "resource.hpp"

namespace holdfast::c_api {

template <resource R>
struct traced : tracing<R> {
  using tracing<R>::tracing;
  using tracing<R>::write;
};

template <memory_kind Kind>
struct opened_arena : basic_arena<Kind> {
  explicit opened_arena(const basic_arena<Kind>& arena) : basic_arena<Kind>(arena) {}
  detail::arena_state& state() const noexcept {
    return static_cast<detail::arena_state&>(basic_arena<Kind>::state());
  }
};

/// Blocks go through `Front`, which is `R` or `traced<R>`.
template <resource R, class Front>
class erased final : public holdfast_resource {
 public:
  erased(const R& inner, const Front& front) : front_(front), inner_(inner) {}
  ~erased() override {
    if (owned_ahead_) detail::neighbours::all().remove(*owned_ahead_);
  }

  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) override {
    return front_.allocate(stream, bytes, alignment);
  }
  void deallocate(stream_ref stream, void* block, std::size_t bytes) noexcept override {
    front_.deallocate(stream, block, size_for_trace(block, bytes));
  }
  void* allocate_sync(std::size_t bytes, std::size_t alignment) override {
    return front_.allocate_sync(bytes, alignment);
  }
  void deallocate_sync(void* block, std::size_t bytes) noexcept override {
    front_.deallocate_sync(block, size_for_trace(block, bytes));
  }
  void record_use(stream_ref stream, const void* block, std::size_t bytes) override {
    detail::arena_state* const ahead = ahead_;
    const bool is_ahead = ahead != nullptr && ahead->bound().find(block).begin != 0;
    is_ahead ? ahead->record_use(stream, block, bytes) : inner_.record_use(stream, block, bytes);
  }

  std::size_t limit() const noexcept override { return inner_.limit(); }
  void set_limit([[maybe_unused]] std::size_t bytes) override {
    if constexpr (is_arena) {
      inner_.set_limit(bytes);
    } else {
      throw std::invalid_argument("holdfast: only an arena's limit can change");
    }
  }

  void trim(std::size_t keep) override {
    if (detail::arena_state* const ahead = ahead_) ahead->trim(keep);
    front_.trim(keep);
  }

  statistics stats() override {
    statistics now = inner_.stats();
    if (detail::arena_state* const ahead = ahead_) {
      const statistics its = ahead->stats();
      const std::size_t idle = std::min(
          now.used_bytes, its.reserved_bytes - std::min(its.reserved_bytes, its.used_bytes));
      now.used_bytes -= idle;
      now.cached_bytes += idle;
      now.graph_bytes += its.graph_bytes;
    }
    return now;
  }

  void reset_peaks() override { inner_.reset_peaks(); }
  void grant_access(int peer) override { inner_.grant_access(peer); }
  memory_kind kind() const noexcept override { return R::kind; }
  int device() const noexcept override { return inner_.device(); }
  bool alive() const noexcept override { return inner_.alive(); }
  bool is_pool() const noexcept override { return !is_arena; }
  any_device_resource shared() const override { return any_device_resource(inner_); }

  detail::arena_state& arena() override {
    if constexpr (is_arena) {
      return opened_arena(inner_).state();
    } else {
      std::call_once(made_ahead_, [&] { ahead_ = (owned_ahead_ = make_ahead()).get(); });
      return *ahead_;
    }
  }

  bool traces_bound_blocks() const noexcept override { return is_traced && is_arena; }
  void trace([[maybe_unused]] const detail::trace_row& row) noexcept override {
    if constexpr (is_traced) front_.write(row);
  }

 private:
  static constexpr bool is_arena = std::same_as<R, basic_arena<R::kind>>;
  static constexpr bool is_traced = !std::same_as<R, Front>;

  std::size_t size_for_trace([[maybe_unused]] const void* block, std::size_t bytes) noexcept {
    if constexpr (is_traced && is_arena) {
      if (bytes == detail::unknown_size) return opened_arena(inner_).state().live().bytes_at(block);
    }
    return bytes;
  }

  std::shared_ptr<detail::arena_state> make_ahead() {
    const auto borrow = [this](memory_kind, const driver::device& on, detail::region_map& regions,
                               std::size_t most, detail::observer*, const arena_options&) {
      return std::make_unique<borrowed_backing>(on, regions, most, *this);
    };
    auto made = std::make_shared<detail::arena_state>(
        R::kind, arena_options{.device = device(), .limit = limit()}, borrow);
    detail::neighbours::all().add(*made);
    return made;
  }

  Front front_;
  R inner_;
  std::once_flag made_ahead_;
  std::shared_ptr<detail::arena_state> owned_ahead_;  // see `borrowed_backing`
  std::atomic<detail::arena_state*> ahead_{nullptr};
};

}  // namespace holdfast::c_api
