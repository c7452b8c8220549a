// The public calls of resources, buffers and graphs that the contract does not let wait.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "stalls/scene.hpp"

namespace holdfast::test {

struct public_call {
  const char* name;
  std::function<void()> make;
};

/// The calls run in the order of their lists, and some leave things for later ones.
template <class Resource>
class repertoire {
 public:
  /// The calls are made on the stream `on`.
  repertoire(const scene<Resource>& where, stream_ref on)
      : resource_(where.resource), on_(on), stalled_(where.stalled) {
    replayed_.launch(on_);
    for (const std::size_t bytes : {kib, large}) {
      resource_.deallocate(on_, resource_.allocate(on_, bytes), bytes);
    }
    synchronize(on_);
  }

  /// Calls that go on beside any obstacle.
  std::vector<public_call> never_blocked() {
    std::vector<public_call> calls = resource_calls();
    for (const auto& more : {special_calls(), buffer_calls()}) {
      calls.insert(calls.end(), more.begin(), more.end());
    }
    calls.push_back({"graph::launch", [&] { replayed_.launch(on_); }});
    calls.push_back({"attach to a graph", [&] { ints(on_, resource_, 9).attach(replayed_); }});
    if (Resource::kind != memory_kind::managed) calls.push_back({"growth", [&] { grow(); }});
    return calls;
  }

  /// Calls that the driver itself may block beside a full queue, and only there.
  std::vector<public_call> blocked_by_a_full_queue() {
    std::vector<public_call> calls = graph_calls();
    calls.push_back({"construction", [&] { second_.emplace(); }});
    calls.push_back({"streams and events", [&] { event().record(stream()); }});
    calls.push_back({"calls on the stalled stream", [&] { use_stalled_stream(); }});
    if constexpr (Resource::kind == memory_kind::managed) {
      calls.push_back({"growth", [&] { grow(); }});
      calls.push_back({"prefetch and advise", [&] { give_hints(); }});
    }
    return calls;
  }

 private:
  using ints = buffer<int>;
  static constexpr std::size_t large = 3 * mib;
  // The driver makes a copy with host memory at both ends wait for its stream, so there is none.
  static constexpr std::size_t kept = Resource::kind == memory_kind::device ? 64 : 0;

  std::vector<public_call> resource_calls() {
    return {{"allocate", [&] { block_ = resource_.allocate(on_, large); }},
            {"record_use", [&] { resource_.record_use(other_, block_, large); }},
            {"deallocate", [&] { resource_.deallocate(on_, block_, large); }},
            {"many small blocks", [&] { warm_up(resource_, on_); }},
            {"an aligned block",
             [&] { resource_.deallocate(on_, resource_.allocate(on_, kib, 4 * kib), kib); }},
            {"a new stream's first block", [&] { ints(other_, resource_, 9); }},
            {"allocate_sync", [&] { block_ = resource_.allocate_sync(kib); }},
            {"deallocate_sync", [&] { resource_.deallocate_sync(block_, kib); }},
            {"stats", [&] { EXPECT_GT(resource_.stats().reserved_bytes, 0U); }},
            {"reset_peaks", [&] { resource_.reset_peaks(); }},
            {"grant_access", [&] { resource_.grant_access(sim::active() ? 1 : 0); }},
            {"accessible_from", [&] { EXPECT_TRUE(resource_.accessible_from(0)); }},
            {"copying a handle", [&] { EXPECT_TRUE(Resource(resource_).alive()); }}};
  }

  std::vector<public_call> special_calls() {
    if constexpr (is_arena<Resource>) {
      std::vector<public_call> calls{
          {"a free by address", [&] { resource_.deallocate(on_, resource_.allocate(on_, kib)); }},
          {"flush", [&] { resource_.flush(on_); }},
          {"snapshot", [&] { EXPECT_FALSE(resource_.snapshot().empty()); }},
          {"a limit above what is reserved", [&] { resource_.set_limit(gib); }}};
      if constexpr (Resource::kind == memory_kind::device) {
        calls.push_back({"allocate_bound", [&] { block_ = resource_.allocate_bound(on_, mib); }});
        calls.push_back(
            {"a bound block's use", [&] { resource_.record_use(other_, block_, mib); }});
        calls.push_back({"deallocate_bound", [&] { resource_.deallocate_bound(block_); }});
        calls.push_back({"a growable buffer's life", [&] { grow_and_shrink(); }});
      }
      return calls;
    } else {
      using pool_attribute::release_threshold;
      return {{"attribute", [&] { EXPECT_GT(resource_.attribute(release_threshold), 0U); }},
              {"set_attribute", [&] { resource_.set_attribute(release_threshold, gib); }},
              {"reset_attribute", [&] { resource_.reset_attribute(pool_attribute::used_high); }}};
    }
  }

  std::vector<public_call> buffer_calls() {
    return {{"a buffer's construction", [&] { buffer_.emplace(on_, resource_, 64); }},
            {"buffer::fill", [&] { buffer_->fill(7); }},
            {"buffer::resize", [&] { buffer_->resize(kept), buffer_->resize(1024); }},
            {"buffer::shrink_to_fit",
             [&] { buffer_->resize(kept), buffer_->shrink_to_fit(), buffer_->resize(64); }},
            {"a copy from a span", [&] { buffer_->copy_from(std::span(peer_.data(), 64)); }},
            {"a copy to a span", [&] { buffer_->copy_to(std::span(peer_.data(), 64)); }},
            {"a copy from a buffer", [&] { buffer_->copy_from(peer_); }},
            {"a copy to a buffer", [&] { buffer_->copy_to(peer_); }},
            {"buffer::record_use", [&] { buffer_->record_use(other_); }},
            {"buffer::set_stream", [&] { buffer_->set_stream(other_); }},
            {"a buffer's destruction", [&] { buffer_.reset(); }}};
  }

  std::vector<public_call> graph_calls() {
    return {{"graph::capture", [&] { graph_ = capture(); }},
            {"graph::instantiate", [&] { graph_.instantiate(), graph_.launch(on_); }},
            {"graph::update", [&] { graph_.update(capture()), graph_.launch(on_); }},
            {"the update of nodes", [&] { update_nodes(); }},
            {"the native handles", [&] { EXPECT_TRUE(graph_.get() && graph_.executable()); }},
            {"a graph's destruction", [&] { graph_ = {}; }},
            {"a user's capture", [&] { native_graph(on_, [&] { queue_work(); }).launch(on_); }},
            {"graph_memory", [&] { capture_with_owner(); }}};
  }

  void queue_work() {
    ints scratch(on_, resource_, 64);
    launch_add(on_, scratch.data(), scratch.data(), 1, 64);
    copy(on_, peer_.data(), scratch.data(), scratch.size_bytes());
  }

  graph capture() {
    ints older(on_, resource_, 64);
    return graph::capture(on_, [&] {
      group_.join(on_);
      const ints consumed = std::move(older);
      queue_work();
    });
  }

  void update_nodes() {
    graph_.update(graph_.copy_nodes().at(0), {.bytes = 16});
    graph_.set_argument(graph_.kernel_nodes().at(0), 2, std::uint32_t{5});
    graph_.launch(on_);
  }

  void capture_with_owner() {
    std::optional<graph_memory> owner;
    native_graph captured(on_, [&] {
      owner.emplace(on_);
      queue_work();
    });
    captured.launch(on_);
    owner->release(on_);
  }

  void grow() {
    const std::size_t bytes = resource_.stats().reserved_bytes + mib;
    resource_.deallocate(on_, resource_.allocate(on_, bytes), bytes);
  }

  void grow_and_shrink() {
    growable_buffer<char> cache(on_, resource_, gib);
    for (const std::size_t bytes : {large, kib, 2 * large}) {
      cache.resize(bytes);
      cache.shrink_to_fit();
      cache.record_use(other_);
    }
  }

  void give_hints() {
    const ints hinted(on_, resource_, 64);
    resource_.prefetch(on_, hinted.data(), hinted.size_bytes(), location::device(0));
    resource_.advise(hinted.data(), hinted.size_bytes(), CU_MEM_ADVISE_SET_ACCESSED_BY,
                     location::device(0));
  }

  void use_stalled_stream() {
    ints(on_, resource_, 9).record_use(stalled_);
    resource_.deallocate(stalled_, resource_.allocate(stalled_, large), large);
    if constexpr (is_arena<Resource>) resource_.flush(stalled_);
  }

  const Resource& resource_;
  stream_ref on_;
  stream_ref stalled_;
  const stream other_;
  void* block_ = nullptr;
  std::optional<Resource> second_;
  std::optional<ints> buffer_;
  ints peer_{other_, device_arena(), 64};
  scratch_group group_;
  graph graph_;
  graph replayed_ = (other_.synchronize(), graph::capture(on_, [&] { queue_work(); }));
};

}  // namespace holdfast::test
