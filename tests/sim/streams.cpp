#include "streams.hpp"

#include "blocking.hpp"
#include "memory.hpp"

namespace holdfast::sim {
namespace {

struct default_streams {
  stream legacy{.legacy = true};
  std::unordered_map<std::uint64_t, stream> per_thread;
  // By stream id, the blocking streams' last work that the legacy stream has yet to wait for.
  std::map<std::uint64_t, ticket> blocking_tails;
};

struct stream_state {
  handle_table<CUstream, stream> streams;
  std::vector<CUstream> recycled;
  handle_table<CUevent, event> events;
  std::map<const context*, default_streams> defaults;
};

stream_state& all_streams() { return the<stream_state>(); }
default_streams& defaults(const context& ctx) { return all_streams().defaults[&ctx]; }

// An event recorded in a capture stands for no work that the host could observe.
event& observable_event(CUevent handle) {
  event& e = find_event(handle);
  if (e.captured.owner) invalidate(*e.captured.owner, CUDA_ERROR_CAPTURED_EVENT);
  potentially_unsafe();
  return e;
}

CUresult query(context& ctx, const ticket& target) {
  const bool finished = poll(target);
  usable(ctx);
  return finished ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // namespace

stream& find_stream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    context& ctx = current_context();
    stream& s = handle == CU_STREAM_PER_THREAD ? defaults(ctx).per_thread[this_thread().id]
                                               : defaults(ctx).legacy;
    s.ctx = &ctx;
    return s;
  }
  stream& s = all_streams().streams[handle];
  usable(*s.ctx);
  return s;
}

stream& use_stream(CUstream handle) {
  stream& s = find_stream(handle);
  if (s.legacy) involves_blocking_streams(*s.ctx);
  require(!s.capturing() || !s.captured.owner->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return s;
}

stream& use_uncaptured_stream(CUstream handle) {
  stream& s = use_stream(handle);
  if (s.capturing()) invalidate(*s.captured.owner, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return s;
}

event& find_event(CUevent handle) {
  event& e = all_streams().events[handle];
  usable(*e.ctx);
  return e;
}

ticket stream_position(stream& s) {
  default_streams& shared = defaults(*s.ctx);
  if (s.legacy && !shared.blocking_tails.empty()) {
    std::vector<ticket> after{s.tail};
    for (const auto& [id, tail] : std::exchange(shared.blocking_tails, {})) after.push_back(tail);
    s.tail = join(*s.ctx, std::move(after));
  }
  if (s.legacy || !s.blocking || done(shared.legacy.tail)) return s.tail;
  return join(*s.ctx, {s.tail, shared.legacy.tail});
}

void advance(stream& s, ticket tail) {
  s.tail = std::move(tail);
  if (s.blocking && !s.legacy) defaults(*s.ctx).blocking_tails[s.id] = s.tail;
}

void enqueue(stream& s, node operation) {
  if (s.capturing()) {
    capture_node(s, std::move(operation));
  } else {
    wait_for_room(s);
    advance(s, submit(*s.ctx, std::move(operation.what), {stream_position(s)}));
  }
}

void synchronize(context& ctx, const ticket& target) {
  wait(ticket(target));  // A copy: another thread may move the stream or event on meanwhile.
  shrink_pools();
  usable(ctx);
}

void destroy_streams_and_events(context& ctx) {
  for (auto& [handle, s] : all_streams().streams.objects) {
    if (s.ctx == &ctx) abandon_capture(s);
  }
  for (auto& [thread, s] : defaults(ctx).per_thread) abandon_capture(s);
  const auto belongs = [&](const auto& entry) { return entry.second.ctx == &ctx; };
  std::erase_if(all_streams().streams.objects, belongs);
  std::erase_if(all_streams().events.objects, belongs);
  defaults(ctx) = default_streams();
}

void count_streams_and_events(live_objects& live) {
  live.streams = all_streams().streams.objects.size();
  live.events = all_streams().events.objects.size();
}

extern "C" {

// Work runs in a seeded order, whatever its priority.
CUresult cuStreamCreateWithPriority(CUstream* out, unsigned flags, int) {
  return cuStreamCreate(out, flags);
}

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  return call(__func__, [&] {
    require(out != nullptr && flags <= CU_STREAM_NON_BLOCKING);
    stream created{.ctx = &current_context(), .blocking = flags == CU_STREAM_DEFAULT};
    if (all_streams().recycled.empty()) {
      *out = all_streams().streams.add(std::move(created));
    } else {
      *out = all_streams().recycled.back();
      all_streams().recycled.pop_back();
      all_streams().streams.objects.emplace(*out, std::move(created));
    }
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return call(__func__, [&] {
    require(handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD,
            CUDA_ERROR_INVALID_HANDLE);
    stream& s = find_stream(handle);
    abandon_capture(s);
    if (done(s.tail)) defaults(*s.ctx).blocking_tails.erase(s.id);
    all_streams().streams.objects.erase(handle);
    all_streams().recycled.push_back(handle);
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return call(__func__, [&] { required(id) = use_uncaptured_stream(handle).id; });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* out) {
  return call(__func__, [&] { required(out) = find_stream(handle).ctx->handle(); });
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext* out, CUgreenCtx* green) {
  return call(__func__, [&] {
    required(out) = find_stream(handle).ctx->handle();
    required(green) = nullptr;
  });
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice* device) {
  return call(__func__, [&] { required(device) = use_uncaptured_stream(handle).ctx->device; });
}

CUresult cuStreamQuery(CUstream handle) {
  return call(__func__, [&] {
    stream& s = use_uncaptured_stream(handle);
    potentially_unsafe();
    return query(*s.ctx, s.legacy ? stream_position(s) : s.tail);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call(__func__, [&] {
    stream& s = use_uncaptured_stream(handle);
    potentially_unsafe();
    synchronize(*s.ctx, s.legacy ? stream_position(s) : s.tail);
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent awaited, unsigned flags) {
  return call(__func__, [&] {
    stream& s = use_stream(handle);
    wait_for_room(s);
    const event& e = find_event(awaited);
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
      require(s.capturing(), CUDA_ERROR_ILLEGAL_STATE);
      capture_node(s, {.type = CU_GRAPH_NODE_TYPE_WAIT_EVENT, .awaited = awaited});
    } else if (s.capturing() || e.captured.owner) {
      capture_wait(s, e);
    } else {
      advance(s, join(*s.ctx, {stream_position(s), e.after}));
    }
  });
}

CUresult cuEventCreate(CUevent* out, unsigned /*flags*/) {
  return call(__func__, [&] {
    require(out != nullptr);
    *out = all_streams().events.add({.ctx = &current_context()});
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return call(__func__, [&] {
    find_event(handle);
    all_streams().events.objects.erase(handle);
  });
}

CUresult cuEventRecord(CUevent recorded, CUstream handle) {
  return call(__func__, [&] {
    stream& s = use_stream(handle);
    wait_for_room(s);
    event& e = find_event(recorded);
    require(e.ctx == s.ctx, CUDA_ERROR_INVALID_HANDLE);
    if (!s.capturing()) advance(s, stream_position(s));
    e = {e.ctx, true, s.capturing() ? nullptr : s.tail, s.captured};
  });
}

CUresult cuCtxRecordEvent(CUcontext handle, CUevent recorded) {
  return call(__func__, [&] {
    context& ctx = usable(handle);
    event& e = find_event(recorded);
    require(e.ctx == &ctx, CUDA_ERROR_INVALID_HANDLE);
    involves_all_streams(ctx);
    e = {e.ctx, true, all_work(ctx)};
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call(__func__, [&] {
    const event& e = observable_event(handle);
    return query(*e.ctx, e.after);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call(__func__, [&] {
    const event& e = observable_event(handle);
    synchronize(*e.ctx, e.after);
  });
}

}  // extern "C"
}  // namespace holdfast::sim
