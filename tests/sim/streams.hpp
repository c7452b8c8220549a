// Streams and events, and the captures that turn their work into graphs.
#pragma once

#include "graphs.hpp"
#include "scheduler.hpp"

namespace holdfast::sim {

struct stream;

struct capture {
  std::uint64_t id = 0;
  std::uint64_t thread = 0;
  CUstreamCaptureMode mode{};
  CUgraph graph = nullptr;
  std::vector<stream*> members;  // The origin comes first. Empty once the capture has ended.
  bool invalidated = false;
};

/// A place in a capture: the nodes on which the next one depends.
struct capture_point {
  std::shared_ptr<capture> owner;
  std::vector<CUgraphNode> frontier;
};

struct stream {
  context* ctx = nullptr;
  bool blocking = true;
  bool legacy = false;
  std::uint64_t id = unique_id();
  ticket tail{};
  capture_point captured{};

  bool capturing() const { return captured.owner != nullptr; }
};

struct event {
  context* ctx = nullptr;
  bool recorded = false;
  ticket after{};
  capture_point captured{};
};

/// Looks a stream up and does no harm to any capture.
stream& find_stream(CUstream handle);
/// For calls that can be captured.
stream& use_stream(CUstream handle);
/// For calls that cannot: on a capturing stream they invalidate the capture.
stream& use_uncaptured_stream(CUstream handle);
event& find_event(CUevent handle);

/// What the stream's next work has to wait for, the legacy stream's rules included.
ticket stream_position(stream& s);
void advance(stream& s, ticket tail);
/// Adds `operation` to the stream's capture, or else queues its task.
void enqueue(stream& s, node operation);
/// Waits as the synchronizing calls do: pools shrink, and a fault is reported.
void synchronize(context& ctx, const ticket& target);

void destroy_streams_and_events(context& ctx);
void count_streams_and_events(live_objects& live);

/// Marks a call that the capture modes restrict: it fails, and invalidates what it offends.
void potentially_unsafe();
/// Marks a call that involves every stream of the context, and so no capture survives.
void involves_all_streams(context& ctx);
/// Marks a use of the legacy stream, which involves every blocking stream.
void involves_blocking_streams(context& ctx);
[[noreturn]] void invalidate(capture& victim, CUresult error);
void capture_node(stream& s, node operation);
void capture_wait(stream& s, const event& e);
/// Takes a dying stream out of its capture, if it has one.
void abandon_capture(stream& s);

}  // namespace holdfast::sim
