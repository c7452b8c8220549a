#pragma once

namespace holdfast::c_api {

/// Throws c10::OutOfMemoryError if the process has it, and otherwise std::runtime_error.
[[noreturn]] void throw_torch_out_of_memory(const char* details);

}  // namespace holdfast::c_api
