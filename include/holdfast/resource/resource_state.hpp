// The general path of every resource: checks, captures, frees and recorded uses. Pools and arenas
// put their hot paths in front of it, and fall back to it for everything unusual.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <stdexcept>
#include <string>

#include <holdfast/core/capturing_thread.hpp>
#include <holdfast/graph/graph.hpp>
#include <holdfast/resource/allocation_loop.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class resource_state : public allocation_loop {
 public:
  void record_use(stream_ref stream, const void* pointer, std::size_t bytes) override {
    if (pointer == nullptr) return;
    const auto active = driver::scope::current_or(device_.primary().get());
    const range block = live_block(pointer, bytes);
    const driver::capture capture = driver::capture_of(stream.get());
    if (capture.state == capturing) {
      if (graphs_.record_use_of_own(capture, block)) return;
      graphs_.attach(*graph_lifetime::of(capture), block);
    }
    graphs_.record_use(block, work_on(stream, capture));
  }

  void attach(stream_ref stream, const void* pointer, std::size_t bytes) final {
    const auto active = driver::scope::current_or(device_.primary().get());
    const driver::capture capture = driver::capture_of(stream.get());
    if (capture.state == eager || capture.state == driver::stream_state::blocked) {
      throw std::invalid_argument("holdfast: attach needs a graph, or a stream that is capturing");
    }
    if (pointer == nullptr || capture.state != capturing) return;
    const range block = live_block(pointer, bytes);
    hold(*graph_lifetime::of(capture), block);
  }

  void attach(CUgraph native, const void* pointer, std::size_t bytes) final {
    if (pointer == nullptr) return;
    const range block = live_block(pointer, bytes);
    const auto active = device_.activate();
    hold(*graph_lifetime::owned_by(native), block);
  }

  void attach(graph& owner, const void* pointer, std::size_t bytes) final {
    const auto active = owner.activate();
    if (pointer != nullptr) hold(*owner.lifetime_, live_block(pointer, bytes));
  }

 protected:
  static constexpr auto eager = driver::stream_state::eager;
  static constexpr auto capturing = driver::stream_state::capturing;
  /// How many unfinished batches a call looks at in passing.
  static constexpr std::size_t a_few_batches = 2;

  using allocation_loop::allocation_loop;

  static void* pointer_to(address block) noexcept { return reinterpret_cast<void*>(block); }
  static address address_of(const void* block) noexcept { return reinterpret_cast<address>(block); }

  /// Checks a request. False if it is for no bytes.
  bool accept(maybe_stream stream, std::size_t bytes, std::size_t alignment) {
    device_.require_alive();
    if (!std::has_single_bit(alignment) || alignment > max_alignment) {
      throw std::invalid_argument("holdfast: alignment " + std::to_string(alignment) +
                                  " is not a power of two of at most 2 MiB");
    }
    if (bytes > capacity_) throw out_of_memory(describe_shortage(stream, bytes));
    return bytes != 0;
  }

  /// For a request that `accept` has passed. The block is not yet in the table.
  [[gnu::noinline]] range find_block(maybe_stream stream, std::size_t bytes,
                                     std::size_t alignment) {
    const auto active = driver::scope::current_or(device_.primary().get());
    const placement::request wanted{block_size(bytes, alignment),
                                    std::max(alignment, placement::unit)};
    maybe_stream usable = stream;
    const auto attempt = [&](effort how) {
      // The callback and the waits may have changed what the stream is doing.
      const driver::capture now = usable ? driver::capture_of(usable->get()) : driver::capture{};
      if (now.state == capturing) return take_in_capture(*usable, now, wanted, how);
      try {
        if (usable && now.state == eager) pending_.fence_earlier_work(*usable);
        return take(now.state == eager ? usable : std::nullopt, wanted, how);
      } catch (const error& failure) {
        if (failure.code() != CUDA_ERROR_OUT_OF_MEMORY) throw;
        // The driver may lack memory even for an event. A block for no stream needs none.
        usable.reset();
        return nowhere;
      }
    };
    const bool is_captured = stream && !driver::is_eager(cuda_, stream->get());
    return {obtain(stream, wanted.size, is_captured, attempt), wanted.size};
  }

  /// Frees a block that is this resource's, as far as the resource can tell.
  [[gnu::noinline]] void free_generally(maybe_stream stream, range block) noexcept {
    if (!device_.primary().alive()) return;
    bool is_refused = !checks_frees();  // then the block is a stranger, and must go nowhere
    const bool freed = driver::guarded([&] {
      try {
        free_block(stream, block);
      } catch (const error& failure) {
        is_refused = is_refused && failure.code() == CUDA_ERROR_INVALID_VALUE;
        throw;
      } catch (const std::bad_alloc&) {
        is_refused = false;
        throw;
      }
    });
    // A passing failure must not lose the block, nor hide it from a capture.
    if (freed || is_refused || driver::guarded([&] { free_block(stream, block); })) return;
    driver::guarded([&] {
      graphs_.free_after(block,
                         prior_work::all_of(stream ? context_of(*stream) : device_.primary()));
    });
  }

  // Short cuts for the commonest calls in a capture. The general path serves what they do not.
  [[gnu::noinline]] address reuse_in_capture(stream_ref stream, const placement::request& wanted) {
    driver::capture now;
    if (!driver::is_capturing(cuda_, stream.get(), now)) return nowhere;
    capturing_thread::add_to(now);
    return graphs_.reuse_quickly(now, wanted);
  }

  [[gnu::noinline]] bool free_in_capture(stream_ref stream, range block) noexcept try {
    driver::capture now;
    return driver::is_capturing(cuda_, stream.get(), now) && graphs_.free_own(now, block);
  } catch (const std::exception&) {
    return false;  // the general path tries again, and reports
  }

  /// A pool with memory nodes replaces these two.
  virtual address take_in_capture(stream_ref, const driver::capture& now,
                                  const placement::request& wanted, effort how) {
    capturing_thread::add_to(now);
    graph_lifetime::of(
        now);  // making one may block, and so must not be left to a step under a lock
    if (how == effort::waiting) graphs_.work_of_returning(now).wait();
    const bool everywhere = how != effort::usual;
    if (const address block = graphs_.reuse(now, wanted, everywhere); block != nowhere)
      return block;
    if (const range next = graphs_.missing_for(now, wanted); next.size != 0 && extend(next, how)) {
      keep_or_release(next, [&] { graphs_.add_scratch(now, next, wanted.zone); });
      if (const address block = graphs_.reuse(now, wanted, true); block != nowhere) return block;
    }
    const range fresh{lend(wanted, how), wanted.size};
    if (fresh.begin != nowhere) keep_or_release(fresh, [&] { graphs_.admit(now, fresh); });
    return fresh.begin;
  }

  virtual void free_captured(stream_ref stream, const driver::capture& now, range block) {
    if (graphs_.free_own(now, block)) return;
    graphs_.attach(*graph_lifetime::of(now), block);
    graphs_.free_after(block, work_on(stream, now));
  }

  driver::context context_of(stream_ref stream) const {
    return driver::context::of_or(stream.get(), device_.primary());
  }

  virtual void hold(graph_lifetime& graph, range block) {
    collect(a_few_batches);
    graphs_.attach(graph, block);
  }

  /// What the stream has queued so far, outside any capture.
  prior_work work_on(stream_ref stream, const driver::capture& capture) {
    if (capture.state == eager) return prior_work(fence_on(stream));
    // Work from before a capture may be on this stream, or on the one on which the capture began.
    const driver::context context = context_of(stream);
    maybe_stream origin;
    if (capture.state == capturing) origin = graph_lifetime::of(capture)->origin();
    const bool is_outside = capture.state == driver::stream_state::blocked;
    if (is_outside || (!origin && pending_.awaited.is_sole(stream))) origin = stream;
    if (!origin || (*origin != stream && origin->get() == CU_STREAM_PER_THREAD)) {
      return prior_work::all_of(context);
    }
    prior_work work = pending_.awaited.work_on(stream, context, capture);
    if (*origin != stream) work.add(pending_.awaited.work_on(*origin, context, capture));
    return work;
  }

 private:
  template <class Step>
  void keep_or_release(range lent, const Step& step) {
    scope_guard give_back([&] { driver::guarded([&] { release(lent); }); });
    step();
    give_back.dismiss();
  }

  void free_block(maybe_stream stream, range block) {
    const bool is_listed = graphs_.lists(block.begin);
    if (!stream && !is_listed) return release(block);
    const auto active = driver::scope::current_or(device_.primary().get());
    const driver::capture capture = stream ? driver::capture_of(stream->get()) : driver::capture{};
    if (capture.state == capturing) return free_captured(*stream, capture, block);
    if (stream && capture.state == eager) {
      pending_.fence_earlier_work(*stream);
      if (!is_listed) return free_on(*stream, block);
    }
    collect(a_few_batches);  // so that events stay few, however rarely an allocation misses
    graphs_.free_after(block, stream ? work_on(*stream, capture) : prior_work());
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
