#include "status.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <new>
#include <string>
#include <string_view>

#include <holdfast/driver/error.hpp>

namespace holdfast::c_api {
namespace {

// No destructors, so that calls stay legal while a thread or the process is ending.
constinit thread_local std::array<char, 512> last_message{};
constinit thread_local CUresult last_code = CUDA_SUCCESS;
constinit std::atomic<holdfast_diagnostic_handler> c_handler{nullptr};

holdfast_status note(holdfast_status status, const char* message, CUresult code = CUDA_SUCCESS) {
  std::snprintf(last_message.data(), last_message.size(), "%s", message);
  last_code = code;
  return status;
}

void pass_to_c_handler(severity level, std::string_view message) {
  c_handler.load()(level == severity::error ? 1 : 0, message.data(), message.size());
}

}  // namespace

holdfast_status note_failure() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc& failure) {
    return note(HOLDFAST_OUT_OF_MEMORY, failure.what());
  } catch (const std::invalid_argument& failure) {
    return note(HOLDFAST_INVALID_ARGUMENT, failure.what());
  } catch (const std::length_error& failure) {
    return note(HOLDFAST_INVALID_ARGUMENT, failure.what());
  } catch (const error& failure) {
    return note(HOLDFAST_DRIVER_ERROR, failure.what(), failure.code());
  } catch (const in_use& failure) {
    return note(HOLDFAST_IN_USE, failure.what());
  } catch (const std::exception& failure) {
    return note(HOLDFAST_OTHER_ERROR, failure.what());
  }
}

void refuse_null(const char* name) {
  throw std::invalid_argument(std::string("holdfast: `") + name + "` is null");
}

}  // namespace holdfast::c_api

const char* holdfast_last_error() { return holdfast::c_api::last_message.data(); }

int holdfast_last_driver_error() { return holdfast::c_api::last_code; }

void holdfast_set_diagnostic_handler(holdfast_diagnostic_handler handler) {
  // The last C handler stays in place for a diagnostic that is already on its way.
  if (handler != nullptr) holdfast::c_api::c_handler = handler;
  holdfast::set_diagnostic_handler(handler != nullptr ? holdfast::c_api::pass_to_c_handler
                                                      : nullptr);
}
