// Writes version 1 of the trace format, which docs/traces.md describes.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include <holdfast/adaptor/label.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

struct trace_row {
  const char* op = "";
  const void* stream = nullptr;  // null for a synchronous call
  std::uint64_t capture = 0;
  const void* address = nullptr;
  std::size_t bytes = 0;
  std::size_t alignment = 0;
  std::optional<std::size_t> reserved{};
  std::string_view label{};
};

/// A template only so that files which use no adaptor do not pay to compile it.
template <class Adaptor>
class trace_file {
 public:
  explicit trace_file(const std::string& path)
      : path_(path), file_(std::fopen(path.c_str(), "we")) {
    // A forked child would write a second time what it inherits in a buffer.
    if (!file_ || std::setvbuf(file_.get(), nullptr, _IONBF, 0) != 0) fail();
    write(
        "holdfast-trace,1\ntime,thread,stream,capture,op,address,bytes,alignment,reserved,label\n");
  }

  /// The row is with the operating system on return, so it survives a kill. The first failure
  /// throws and ends the trace: rows after a gap would misstate what is live.
  void append(const trace_row& row) {
    std::string fields = row.stream != nullptr ? hex(row.stream) : "";
    const auto add = [&](std::string_view field) { fields.append(",").append(field); };
    add(std::to_string(row.capture));
    add(row.op);
    add(hex(row.address));
    add(std::to_string(row.bytes));
    add(std::to_string(row.alignment));
    add(row.reserved ? std::to_string(*row.reserved) : "");
    add(quoted(row.label));

    const std::lock_guard lock(mutex_);
    if (!file_) return;
    const std::int64_t time = now() - start_;
    const auto thread = threads_.try_emplace(pthread_self(), threads_.size() + 1).first;
    write(std::to_string(time) + ',' + std::to_string(thread->second) + ',' + fields + '\n');
  }

 private:
  struct closer {
    void operator()(std::FILE* file) const noexcept { std::fclose(file); }
  };

  static std::string quoted(std::string_view text) {
    if (text.empty()) return "";
    std::string field = "\"";
    for (const char c : text) field.append(c == '"' ? 2 : 1, c);
    return field + '"';
  }

  void write(std::string_view text) {
    if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size()) fail();
  }

  [[noreturn]] void fail() {
    const int cause = errno;
    file_.reset();
    throw std::system_error(cause, std::generic_category(), "holdfast: cannot write " + path_);
  }

  // In nanoseconds. <chrono> would add much to the time that holdfast.hpp takes to compile.
  static std::int64_t now() noexcept {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return std::int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  }

  std::string path_;
  std::int64_t start_ = now();
  std::mutex mutex_;
  std::map<pthread_t, std::size_t> threads_;
  std::unique_ptr<std::FILE, closer> file_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
