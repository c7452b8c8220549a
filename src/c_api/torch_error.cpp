// PyTorch recovers only from its own exception type: cuDNN then tries a plan with less workspace,
// and Python sees torch.OutOfMemoryError. Linking PyTorch would tie each build to one release, so
// the exception is put together from the symbols of whichever release the process has loaded.
#include "torch_error.hpp"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <utility>

namespace holdfast::c_api {
namespace {

struct c10_source_location {
  const char* function;
  const char* file;
  std::uint32_t line;
};

// c10::OutOfMemoryError adds no member to c10::Error, which takes about 130 bytes.
constexpr std::size_t room_for_error = 1024;

template <class Pointer>
Pointer find_in_torch(const char* symbol) {
  void* const library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* const address = dlsym(library, symbol);
  dlclose(library);
  return reinterpret_cast<Pointer>(address);
}

}  // namespace

void throw_torch_out_of_memory(const char* details) {
  // Libraries that shrink a batch and retry look for these first words.
  std::string message = std::string("CUDA out of memory. ") + details;

  // The constructor's name spells out its parameters, so a changed one is not found.
  const auto construct = find_in_torch<void (*)(void*, c10_source_location, std::string)>(
      "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  auto* const type = find_in_torch<std::type_info*>("_ZTIN3c1016OutOfMemoryErrorE");
#if _GLIBCXX_USE_CXX11_ABI
  if (construct != nullptr && type != nullptr) {
    void* const exception = abi::__cxa_allocate_exception(room_for_error);
    try {
      construct(exception, {"allocate", "holdfast", 0}, std::move(message));
    } catch (...) {
      abi::__cxa_free_exception(exception);
      throw;
    }
    const auto destroy = [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); };
    abi::__cxa_throw(exception, type, destroy);
  }
#endif
  throw std::runtime_error(message);
}

}  // namespace holdfast::c_api
