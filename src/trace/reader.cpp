// Turns rows into a recording by pairing each free with its allocation.
#include <algorithm>
#include <map>
#include <sstream>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "csv_rows.hpp"
#include "row_format.hpp"
#include "trace.hpp"

namespace holdfast::trace {
namespace {

/// No machine has this much memory, and sums below it are exact in the page's JavaScript.
constexpr std::uint64_t most_live_bytes = std::uint64_t{1} << 48;

/// An oddity that a correct log of a real program can hold, so it gets a note and not an error.
struct oddity {
  std::size_t count = 0, first_line = 0;

  void add(std::size_t line) {
    if (count++ == 0) first_line = line;
  }
  void report(recording& to, const std::string& what) const {
    if (count == 0) return;
    to.notes.push_back(what + ": " + std::to_string(count) + ", the first on line " +
                       std::to_string(first_line) + ".");
  }
};

class builder {
 public:
  explicit builder(format source) : by_id_(source == format::three_column) {
    result_.source = source;
  }

  void add(const entry& e, const csv_row& row) {
    if (result_.calls.size() == none - 1)
      throw parse_error(row.line, "the trace has too many rows");
    call c{.op = e.op, .captured = e.captured, .bytes = e.bytes};
    if (e.op == operation::allocate || e.op == operation::free) {
      if (by_id_ ? e.bytes == 0 && !live_.contains(e.key) : e.key == 0) return;
      c.block = e.op == operation::allocate ? open_block(e, row.line) : close_block(e, row);
      if (c.block == none) return;
      c.bytes = result_.blocks[c.block].bytes;
    }
    if (e.stream) c.stream = stream_index(*e.stream, e.thread);
    if (e.nanoseconds) {
      auto& times = result_.nanoseconds;
      times.push_back(std::max(*e.nanoseconds, times.empty() ? 0 : times.back()));
    }
    if (auto& reserved = result_.reserved; e.reserved || !reserved.empty()) {
      reserved.resize(result_.calls.size());
      reserved.push_back(e.reserved ? *e.reserved : reserved.back());
    }
    result_.calls.push_back(c);
  }

  recording finish() && {
    unknown_frees_.report(result_, "Frees left out because the trace lacks their allocation");
    wrong_sizes_.report(result_, "Frees whose size differs from the allocation's");
    return std::move(result_);
  }

 private:
  std::uint32_t open_block(const entry& e, std::size_t line) {
    if (e.bytes == 0 && !by_id_) {
      empty_blocks_.insert(e.key);
      return none;
    }
    if (e.bytes > most_live_bytes - live_bytes_) {
      throw parse_error(line, "more than 256 TiB would be live");
    }
    if (!by_id_ && e.key + e.bytes < e.key) {
      throw parse_error(line, "the block ends beyond the address space");
    }
    const auto index = static_cast<std::uint32_t>(result_.blocks.size());
    if (!live_.emplace(e.key, index).second) {
      throw parse_error(line, name(e.key) + " is allocated again before it is freed");
    }
    result_.blocks.push_back({.address = by_id_ ? 0 : e.key,
                              .bytes = e.bytes,
                              .alignment = e.alignment,
                              .label = label_index(e.label),
                              .allocated = next_call()});
    live_bytes_ += e.bytes;
    if (live_bytes_ > result_.peak_live_bytes) {
      result_.peak_live_bytes = live_bytes_;
      result_.peak_call = next_call();
    }
    return index;
  }

  std::uint32_t close_block(const entry& e, const csv_row& row) {
    const std::size_t line = row.line;
    if (e.bytes == 0 && empty_blocks_.erase(e.key) != 0) return none;
    const auto found = live_.find(e.key);
    if (found == live_.end()) {
      if (by_id_) throw parse_error(line, name(e.key) + " is freed, but is not allocated");
      unknown_frees_.add(line);  // A log may start while the program already holds memory.
      return none;
    }
    const std::uint32_t index = found->second;
    block& b = result_.blocks[index];
    if (e.bytes != b.bytes) {
      if (by_id_ && row.ended) {  // else the file may stop inside the size
        throw parse_error(line, name(e.key) + " has " + std::to_string(b.bytes) + " bytes, not " +
                                    std::to_string(e.bytes));
      }
      wrong_sizes_.add(line);
    }
    b.freed = next_call();
    live_bytes_ -= b.bytes;
    live_.erase(found);
    return index;
  }

  std::uint32_t stream_index(std::uint64_t handle, std::uint64_t thread) {
    constexpr std::uint64_t legacy = 1, per_thread = 2;  // CU_STREAM_LEGACY, CU_STREAM_PER_THREAD
    const auto [place, added] =
        streams_.try_emplace({std::max(handle, legacy), handle == per_thread ? thread : 0},
                             static_cast<std::uint32_t>(result_.streams.size()));
    if (added) {
      result_.streams.push_back(handle <= legacy       ? "default"
                                : handle == per_thread ? "thread " + std::to_string(thread)
                                                       : hex(handle));
    }
    return place->second;
  }

  std::uint32_t label_index(std::string_view text) {
    if (text.empty()) return 0;
    const auto [place, added] =
        labels_.try_emplace(std::string(text), static_cast<std::uint32_t>(result_.labels.size()));
    if (added) result_.labels.emplace_back(text);
    return place->second;
  }

  static std::string hex(std::uint64_t value) {
    std::ostringstream text;
    text << "0x" << std::hex << value;
    return text.str();
  }
  std::string name(std::uint64_t key) const {
    return "block " + (by_id_ ? std::to_string(key) : hex(key));
  }
  std::uint32_t next_call() const { return static_cast<std::uint32_t>(result_.calls.size()); }

  bool by_id_;
  recording result_;
  std::uint64_t live_bytes_ = 0;
  std::unordered_map<std::uint64_t, std::uint32_t> live_;
  std::unordered_set<std::uint64_t> empty_blocks_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::uint32_t> streams_;
  std::unordered_map<std::string, std::uint32_t> labels_;
  oddity unknown_frees_, wrong_sizes_;
};

}  // namespace

recording read(std::istream& input) {
  csv_rows rows(input);
  row_format layout(rows);
  builder calls(layout.source());
  std::size_t cut_line = 0;
  while (const csv_row* row = rows.next()) {
    entry decoded;
    try {
      decoded = layout.decode(*row);
    } catch (const parse_error&) {
      if (!layout.cut_off(*row)) throw;
      cut_line = row->line;
      break;
    }
    calls.add(decoded, *row);
  }
  recording result = std::move(calls).finish();
  if (layout.titles() != 0) {
    result.notes.push_back("Rows left out before the header: " + std::to_string(layout.titles()) +
                           ".");
  }
  if (cut_line != 0) {
    result.notes.push_back("The file stops inside the row on line " + std::to_string(cut_line) +
                           ", which is left out.");
  }
  return result;
}

}  // namespace holdfast::trace
