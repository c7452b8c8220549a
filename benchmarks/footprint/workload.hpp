// A workload is a list of operations, so every contender gets exactly the same calls.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace bench::footprint {

struct allocate_block {
  std::size_t slot;
  std::size_t bytes;
  std::size_t stream = 0;
  std::size_t tenant = 0;
};

struct free_block {
  std::size_t slot;
  std::size_t stream = 0;
};

/// Makes `later` wait for what `earlier` has queued.
struct order_streams {
  std::size_t earlier;
  std::size_t later;
};

/// Makes the host wait for the stream.
struct wait_for_stream {
  std::size_t stream;
};

/// Keeps the stream busy while the host goes on.
struct delay_stream {
  std::size_t stream;
  std::chrono::microseconds time;
};

using operation =
    std::variant<allocate_block, free_block, order_streams, wait_for_stream, delay_stream>;

/// The memory that a workload is meant for.
enum class memory { device, pinned, either };

struct workload {
  std::string name;  ///< Starts with its family, as in `growing/buffer`.
  std::uint64_t seed = 0;
  memory kind = memory::device;
  std::vector<operation> operations;  ///< The blocks that these leave live are the survivors.
  std::size_t slots = 0;
  std::size_t streams = 1;
  std::size_t tenants = 1;
  std::size_t peak_live_bytes = 0;
  std::size_t passes = 1;       ///< The survivors are freed between passes.
  std::size_t limit = 0;        ///< On each tenant's reserved bytes, or 0.
  std::size_t device_room = 0;  ///< All of the device but this much is taken first, or 0.
};

}  // namespace bench::footprint
