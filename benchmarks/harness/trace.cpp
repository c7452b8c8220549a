#include "harness/trace.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace bench {
namespace {

/// Turns the file's ids into slots, reusing them so that the replay's own table stays in cache.
class trace_builder {
 public:
  void allocate(std::string_view id, std::size_t bytes) {
    const auto [entry, fresh] = live_.try_emplace(std::string(id), trace::operation{bytes, 0});
    if (!fresh) throw std::runtime_error("this id is already live");
    if (bytes == 0) return;
    if (spare_slots_.empty()) spare_slots_.push_back(trace_.slots++);
    entry->second.slot = spare_slots_.back();
    spare_slots_.pop_back();
    trace_.operations.push_back(entry->second);
    live_bytes_ += bytes;
    trace_.peak_live_bytes = std::max(trace_.peak_live_bytes, live_bytes_);
  }

  void free(std::string_view id) {
    const auto entry = live_.find(id);
    if (entry == live_.end()) throw std::runtime_error("this id is not live");
    const auto [bytes, slot] = entry->second;
    live_.erase(entry);
    if (bytes == 0) return;
    trace_.operations.push_back({0, slot});
    spare_slots_.push_back(slot);
    live_bytes_ -= bytes;
  }

  trace finish(std::string name) && {
    while (!live_.empty()) free(live_.begin()->first);
    if (trace_.operations.empty()) throw std::runtime_error("the trace allocates nothing");
    trace_.name = std::move(name);
    return std::move(trace_);
  }

 private:
  trace trace_;
  std::map<std::string, trace::operation, std::less<>> live_;
  std::vector<std::uint32_t> spare_slots_;
  std::size_t live_bytes_ = 0;
};

void add_row(trace_builder& builder, std::string_view row) {
  if (std::ranges::count(row, ',') != 2) throw std::runtime_error("expected op,id,bytes");
  const std::size_t id_start = row.find(',') + 1;
  const std::size_t bytes_start = row.rfind(',') + 1;
  const std::string_view id = row.substr(id_start, bytes_start - 1 - id_start);
  if (row.starts_with("free,")) return builder.free(id);
  if (!row.starts_with("alloc,")) throw std::runtime_error("expected alloc or free");

  std::size_t bytes = 0;
  const char* const end = row.data() + row.size();
  const auto parsed = std::from_chars(row.data() + bytes_start, end, bytes);
  if (parsed.ec != std::errc{} || parsed.ptr != end) throw std::runtime_error("expected a size");
  builder.allocate(id, bytes);
}

}  // namespace

trace read_trace(const std::filesystem::path& file) {
  std::ifstream input(file);
  if (!input) throw std::runtime_error("cannot read " + file.string());
  trace_builder builder;
  std::size_t line = 0;
  try {
    for (std::string row; std::getline(input, row);) {
      ++line;
      if (row.ends_with('\r')) row.pop_back();
      if (!row.empty() && row != "op,id,bytes") add_row(builder, row);
    }
    return std::move(builder).finish(file.stem().string());
  } catch (const std::runtime_error& problem) {
    throw std::runtime_error(file.string() + ":" + std::to_string(line) + ": " + problem.what());
  }
}

}  // namespace bench
