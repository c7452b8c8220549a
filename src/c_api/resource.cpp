#include "resource.hpp"

#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <system_error>

#include <holdfast/pool/pool.hpp>

#include "erased.hpp"

namespace holdfast::c_api {
namespace {

/// A file holds one resource's trace: "run.csv", then "run.2.csv" and so on.
std::string next_trace_path(std::string pattern) {
  static constinit std::atomic<unsigned> traced{0};
  if (const std::size_t at = pattern.find("%p"); at != std::string::npos) {
    pattern.replace(at, 2, std::to_string(getpid()));
  }
  const unsigned number = ++traced;
  if (number == 1) return pattern;
  const std::size_t name = pattern.rfind('/') + 1;
  const std::size_t dot = pattern.rfind('.');
  const bool has_extension = dot != std::string::npos && dot > name;
  return pattern.insert(has_extension ? dot : pattern.size(), '.' + std::to_string(number));
}

template <resource R>
std::unique_ptr<holdfast_resource> erase(const R& made) {
  if (const char* pattern = secure_getenv("HOLDFAST_TRACE"); pattern != nullptr && *pattern != 0) {
    try {
      return std::make_unique<erased<R, traced<R>>>(made,
                                                    traced<R>(made, next_trace_path(pattern)));
    } catch (const std::system_error& failure) {
      diagnose(severity::warning, failure.what());
    }
  }
  return std::make_unique<erased<R, R>>(made, made);
}

template <memory_kind Kind>
std::unique_ptr<holdfast_resource> make(const holdfast_options& given) {
  const auto convert = [&](auto options) {
    if (given.device != HOLDFAST_CURRENT_DEVICE) options.device = given.device;
    if (given.limit != 0) options.limit = given.limit;
    options.initial_size = given.initial_size;
    if constexpr (requires { options.budget; }) {
      if (given.budget != nullptr) options.budget = given.budget->shared;
    } else {
      detail::refuse_option(given.budget != nullptr, "budget", "is for arenas");
    }
    return options;
  };
  switch (given.strategy) {
    case HOLDFAST_ARENA:
      return erase(basic_arena<Kind>(convert(arena_options{})));
    case HOLDFAST_CLASSIC_ARENA:
      return erase(basic_arena<Kind>(convert(arena_options{.backing = arena_backing::classic})));
    case HOLDFAST_POOL:
      return erase(basic_pool<Kind>(convert(pool_options{})));
    default:
      throw std::invalid_argument("holdfast: unknown `strategy` " + std::to_string(given.strategy));
  }
}

}  // namespace

std::unique_ptr<holdfast_resource> make_resource(const holdfast_options& options) {
  switch (options.memory) {
    case HOLDFAST_DEVICE:
      return make<memory_kind::device>(options);
    case HOLDFAST_PINNED:
      return make<memory_kind::pinned>(options);
    case HOLDFAST_MANAGED:
      return make<memory_kind::managed>(options);
    default:
      throw std::invalid_argument("holdfast: unknown `memory` " + std::to_string(options.memory));
  }
}

std::unique_ptr<holdfast_resource> adopt(const any_device_resource& source) {
  if (const auto* held = source.target<device_arena>()) return erase(*held);
  if (const auto* held = source.target<pinned_arena>()) return erase(*held);
  if (const auto* held = source.target<managed_arena>()) return erase(*held);
  if (const auto* held = source.target<device_pool>()) return erase(*held);
  if (const auto* held = source.target<managed_pool>()) return erase(*held);
  throw std::invalid_argument(
      "holdfast: C and Python cannot use the default that C++ has set; it must be a plain arena or "
      "pool");
}

}  // namespace holdfast::c_api
