// An adaptor that writes each call to a file that holdfast-trace can plot and replay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <string_view>

#include <holdfast/adaptor/forwarding.hpp>
#include <holdfast/adaptor/label.hpp>
#include <holdfast/adaptor/trace_file.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Note [Order of rows]
/// An allocation's row is written after the upstream call and a free's row before it. No other
/// thread can get the address in between, so its rows are in order with no lock around upstream.
template <resource R>
class tracing : public detail::intercepting<tracing<R>, R> {
  using base = detail::intercepting<tracing, R>;
  friend base;

 public:
  /// Replaces the file, or throws `std::system_error`. Copies of the adaptor share the file.
  tracing(const R& upstream, const std::string& path)
      : base(upstream), file_(std::make_shared<detail::trace_file<tracing>>(path)) {}

  // A move copies, so no handle is ever empty.
  tracing(const tracing&) = default;
  tracing& operator=(const tracing&) = default;

  void trim(std::size_t bytes_to_keep = 0) const
    requires requires(R& r) { r.trim(std::size_t{}); }
  {
    this->upstream().trim(bytes_to_keep);
    record("trim", nullptr, {.bytes = bytes_to_keep});
  }

  bool operator==(const tracing& other) const noexcept { return file_ == other.file_; }

 protected:
  /// A trace that cannot be written must not fail the program that it watches.
  void write(detail::trace_row row) const noexcept {
    if (driver::forked()) return;
    row.reserved = reserved_bytes();
    driver::guarded([&] { file_->append(row); });
  }

 private:
  void* take(const detail::call_arguments& call) const {
    const std::string name = detail::label_or(call.caller);
    try {
      void* const block = this->allocate_upstream(call);
      record("alloc", block, call, name);
      return block;
    } catch (const std::bad_alloc&) {
      record("fail", nullptr, call, name);
      throw;
    }
  }

  void give(void* block, const detail::call_arguments& call) const noexcept {
    record("free", block, call);
    this->deallocate_upstream(block, call);
  }

  void record(const char* op, const void* block, const detail::call_arguments& call,
              std::string_view name = {}) const noexcept {
    detail::trace_row row{.op = op,
                          .address = block,
                          .bytes = call.bytes,
                          .alignment = call.alignment,
                          .label = name};
    if (call.stream != nullptr) {
      row.stream = call.stream->get();
      row.capture = capture_id(*call.stream);
    }
    write(row);
  }

  std::optional<std::size_t> reserved_bytes() const noexcept {
    try {
      if constexpr (requires { this->stats().reserved_bytes; }) return this->stats().reserved_bytes;
      return std::nullopt;
    } catch (const std::exception&) {
      return std::nullopt;  // An `any_resource` says only at run time that it has no statistics.
    }
  }

  static std::uint64_t capture_id(stream_ref stream) noexcept {
    try {
      const driver::capture found = driver::capture_of(stream.get());
      return found.state == driver::stream_state::capturing ? found.id : 0;
    } catch (const std::exception&) {
      return 0;  // A default stream cannot be asked without a context. Upstream reports the rest.
    }
  }

  std::shared_ptr<detail::trace_file<tracing>> file_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
