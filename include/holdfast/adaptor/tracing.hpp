// An adaptor that writes each call to a file that holdfast-trace can plot and replay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <source_location>
#include <string>
#include <utility>

#include <holdfast/adaptor/forwarding.hpp>
#include <holdfast/adaptor/label.hpp>
#include <holdfast/adaptor/trace_file.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast {

/// Note [Order of rows]
/// An allocation's row is written after the upstream call and a free's row before it. No other
/// thread can get the address in between, so its rows are in order with no lock around upstream.
template <resource R>
class tracing : public detail::forwarding<R> {
 public:
  /// Replaces the file, or throws `std::system_error`. Copies of the adaptor share the file.
  tracing(const R& upstream, const std::string& path)
      : detail::forwarding<R>(upstream), file_(std::make_shared<detail::trace_file>(path)) {}

  // A move copies, so no handle is ever empty.
  tracing(const tracing&) = default;
  tracing& operator=(const tracing&) = default;

  [[nodiscard]] void* allocate(
      stream_ref stream, std::size_t bytes, std::size_t alignment = default_alignment,
      std::source_location caller = std::source_location::current()) const {
    return take(&stream, bytes, alignment, caller);
  }
  [[nodiscard]] void* allocate_sync(
      std::size_t bytes, std::size_t alignment = default_alignment,
      std::source_location caller = std::source_location::current()) const {
    return take(nullptr, bytes, alignment, caller);
  }

  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment = default_alignment,
                  std::source_location caller = std::source_location::current()) const noexcept {
    record(&stream, {.op = "free", .address = block, .bytes = bytes, .alignment = alignment});
    this->deallocate_upstream(&stream, block, bytes, alignment, caller);
  }
  void deallocate_sync(
      void* block, std::size_t bytes, std::size_t alignment = default_alignment,
      std::source_location caller = std::source_location::current()) const noexcept {
    record(nullptr, {.op = "free", .address = block, .bytes = bytes, .alignment = alignment});
    this->deallocate_upstream(nullptr, block, bytes, alignment, caller);
  }

  void trim(std::size_t bytes_to_keep = 0) const
    requires requires(R& r) { r.trim(std::size_t{}); }
  {
    this->upstream().trim(bytes_to_keep);
    record(nullptr, {.op = "trim", .bytes = bytes_to_keep});
  }

  bool operator==(const tracing& other) const noexcept { return file_ == other.file_; }

 private:
  void* take(const stream_ref* stream, std::size_t bytes, std::size_t alignment,
             std::source_location caller) const {
    detail::trace_row row{
        .op = "alloc", .bytes = bytes, .alignment = alignment, .label = detail::label_or(caller)};
    void* block = nullptr;
    try {
      block = this->allocate_upstream(stream, bytes, alignment, caller);
    } catch (const std::bad_alloc&) {
      row.op = "fail";
      record(stream, std::move(row));
      throw;
    }
    row.address = block;
    record(stream, std::move(row));
    return block;
  }

  // A trace that cannot be written must not fail the program that it watches.
  void record(const stream_ref* stream, detail::trace_row row) const noexcept {
    if (stream != nullptr) {
      row.stream = stream->get();
      row.capture = capture_id(*stream);
    }
    if constexpr (requires { this->stats().reserved_bytes; }) {
      driver::guarded([&] { row.reserved = this->stats().reserved_bytes; });
    }
    driver::guarded([&] { file_->append(row); });
  }

  static std::uint64_t capture_id(stream_ref stream) noexcept {
    try {
      const driver::capture found = driver::capture_of(stream.get());
      return found.state == driver::stream_state::capturing ? found.id : 0;
    } catch (const std::exception&) {
      return 0;  // A default stream cannot be asked without a context. Upstream reports the rest.
    }
  }

  std::shared_ptr<detail::trace_file> file_;
};

}  // namespace holdfast
