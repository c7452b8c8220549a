// An allocation trace, prepared so that replaying it needs no look-up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace bench {

struct trace {
  struct operation {
    std::size_t bytes;  ///< 0 frees the block in `slot`.
    std::uint32_t slot;
  };

  std::string name;
  std::vector<operation> operations;  ///< Ends with every block freed.
  std::uint32_t slots = 0;
  std::size_t peak_live_bytes = 0;
};

/// Reads CSV with the columns `op,id,bytes`, where `op` is `alloc` or `free`. Blocks of zero bytes
/// are left out. Throws `std::runtime_error`, naming the line, if the file is malformed.
trace read_trace(const std::filesystem::path& file);

}  // namespace bench
