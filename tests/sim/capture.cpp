// Stream capture, and the rules on what may be called beside one.
#include <algorithm>

#include "streams.hpp"

namespace holdfast::sim {
namespace {

std::vector<capture*>& under_way() { return the<std::vector<capture*>>(); }

template <class Predicate>
void invalidate_where(Predicate offended, CUresult error) {
  bool any = false;
  for (capture* c : under_way()) {
    if (offended(*c)) any = c->invalidated = true;
  }
  require(!any, error);
}

bool has_blocking_stream(const capture& c, const context& ctx) {
  return std::ranges::any_of(c.members, [&](stream* s) { return s->blocking && s->ctx == &ctx; });
}

CUstreamCaptureStatus status_of(const stream& s) {
  if (s.legacy) {
    for (const capture* c : under_way()) {
      require(!has_blocking_stream(*c, *s.ctx), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
  }
  if (!s.capturing()) return CU_STREAM_CAPTURE_STATUS_NONE;
  return s.captured.owner->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                       : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

// Whether all that the forked streams did comes before the origin's position.
bool is_joined(const capture& c) {
  const std::vector<node>& nodes = find_graph(c.graph).nodes;
  std::vector<bool> reached(nodes.size());
  for (CUgraphNode last : c.members.front()->captured.frontier) reached[node_index(last)] = true;
  for (std::size_t i = nodes.size(); i-- > 0;) {
    if (!reached[i]) continue;
    for (const std::size_t earlier : nodes[i].dependencies) reached[earlier] = true;
  }
  return std::ranges::all_of(c.members, [&](const stream* s) {
    return std::ranges::all_of(s->captured.frontier,
                               [&](CUgraphNode last) -> bool { return reached[node_index(last)]; });
  });
}

// The frontier stays sorted, and loses the added node's own dependencies so that it stays short.
void extend_frontier(capture_point& point, CUgraphNode added) {
  auto& frontier = point.frontier;
  const auto find = [&](std::size_t index) {
    return std::ranges::equal_range(frontier, index, {}, node_index);
  };
  const auto place = find(node_index(added));
  if (!place.empty()) return;
  frontier.insert(place.begin(), added);
  const node& contents = find_graph(point.owner->graph).nodes[node_index(added)];
  for (const std::size_t earlier : contents.dependencies) {
    const auto implied = find(earlier);
    frontier.erase(implied.begin(), implied.end());
  }
}

void end(capture& c) {
  std::erase(under_way(), &c);
  for (stream* member : std::exchange(c.members, {})) member->captured = {};
}

}  // namespace

void potentially_unsafe() {
  const thread_state& thread = this_thread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  const auto offended = [&](const capture& c) {
    if (c.thread == thread.id) return c.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return c.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread.capture_mode == c.mode;
  };
  invalidate_where(offended, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void involves_all_streams(context& ctx) {
  invalidate_where([&](const capture& c) { return c.members.front()->ctx == &ctx; },
                   CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void involves_blocking_streams(context& ctx) {
  invalidate_where([&](const capture& c) { return has_blocking_stream(c, ctx); },
                   CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

void invalidate(capture& victim, CUresult error) {
  victim.invalidated = true;
  refuse(error);
}

void capture_node(stream& s, node operation) {
  auto& [owner, frontier] = s.captured;
  frontier = {add_node(owner->graph, std::move(operation), frontier)};
}

void capture_wait(stream& s, const event& e) {
  if (!e.recorded) return;
  const auto& [source, nodes] = e.captured;
  if (!source) invalidate(*s.captured.owner, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  require(!source->members.empty());
  require(!source->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (s.legacy) invalidate(*source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!s.capturing()) {
    s.captured.owner = source;
    source->members.push_back(&s);
  } else if (s.captured.owner != source) {
    source->invalidated = true;
    invalidate(*s.captured.owner, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  for (CUgraphNode added : nodes) extend_frontier(s.captured, added);
}

void abandon_capture(stream& s) {
  const std::shared_ptr<capture> c = std::exchange(s.captured, {}).owner;
  if (!c) return;
  if (c->members.front() == &s) {
    destroy_graph(c->graph);
    end(*c);
  } else {
    std::erase(c->members, &s);
  }
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(required(mode), this_thread().capture_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    stream& s = find_stream(handle);
    require(!s.legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!s.capturing(), CUDA_ERROR_ILLEGAL_STATE);
    s.captured.owner = std::make_shared<capture>(
        capture{unique_id(), this_thread().id, mode, create_graph(), {&s}});
    under_way().push_back(s.captured.owner.get());
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* out) {
  return call(__func__, [&] {
    stream& s = find_stream(handle);
    if (out != nullptr) *out = nullptr;
    require(s.capturing(), CUDA_ERROR_ILLEGAL_STATE);
    const std::shared_ptr<capture> c = s.captured.owner;
    if (c->members.front() != &s) invalidate(*c, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    CUresult result = CUDA_SUCCESS;
    if (c->mode != CU_STREAM_CAPTURE_MODE_RELAXED && c->thread != this_thread().id) {
      result = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    } else if (c->invalidated) {
      result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    } else if (!is_joined(*c)) {
      result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    }
    end(*c);
    if (result == CUDA_SUCCESS && out != nullptr) {
      *out = c->graph;
    } else {
      destroy_graph(c->graph);
    }
    return result;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call(__func__, [&] { required(status) = status_of(find_stream(handle)); });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph_out, const CUgraphNode** dependencies,
                                const CUgraphEdgeData** edges, size_t* count) {
  return call(__func__, [&] {
    const stream& s = find_stream(handle);
    required(status) = status_of(s);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    const auto& [owner, frontier] = s.captured;
    if (id != nullptr) *id = owner->id;
    if (graph_out != nullptr) *graph_out = owner->graph;
    if (dependencies != nullptr) *dependencies = frontier.data();
    if (count != nullptr) *count = frontier.size();
    if (edges != nullptr) {
      auto& default_edges = the<std::map<std::size_t, std::vector<CUgraphEdgeData>>>();
      *edges = default_edges.try_emplace(frontier.size(), frontier.size()).first->second.data();
    }
  });
}

}  // extern "C"
}  // namespace holdfast::sim
