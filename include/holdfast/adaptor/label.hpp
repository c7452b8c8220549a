// Names for allocations, which the tracing and checking adaptors record.
#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>

#include <holdfast/adaptor/call_site.hpp>
#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

namespace detail {

// Default visibility lets a label in one shared object name an allocation made in another.
[[gnu::visibility("default")]] inline thread_local const std::string* innermost_label = nullptr;

}  // namespace detail

/// Names what this thread allocates while it lives. Nested labels join, as in "encoder/attention".
class label {
 public:
  [[nodiscard]] explicit label(std::string_view name)
      : text_(current().empty() ? std::string(name)
                                : std::string(current()).append("/").append(name)),
        outer_(std::exchange(detail::innermost_label, &text_)) {}
  ~label() { detail::innermost_label = outer_; }
  label(const label&) = delete;
  label& operator=(const label&) = delete;

  /// Empty outside every label.
  static std::string_view current() noexcept {
    return detail::innermost_label != nullptr ? *detail::innermost_label : std::string_view();
  }

 private:
  std::string text_;
  const std::string* outer_;
};

namespace detail {

inline std::string hex(const void* pointer) {
  std::array<char, 20> text{};
  std::snprintf(text.data(), text.size(), "0x%zx", reinterpret_cast<std::size_t>(pointer));
  return text.data();
}

inline std::string label_or(call_site caller) {
  if (!label::current().empty()) return std::string(label::current());
  return std::string(caller.file).append(":").append(std::to_string(caller.line));
}

}  // namespace detail
}  // namespace holdfast::inline HOLDFAST_RELEASE
