// The tests' kernel, as PTX, so that the tests need no nvcc.
#include <array>

#include "support/support.hpp"

namespace holdfast::test {
namespace {

constexpr const char* ptx = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry add_words(.param .u64 to, .param .u64 from, .param .u32 addend, .param .u32 count) {
  .reg .pred %done;
  .reg .b32 %block, %width, %lane, %index, %count, %addend, %word;
  .reg .b64 %to, %from;
  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %lane, %tid.x;
  mad.lo.u32 %index, %block, %width, %lane;
  ld.param.u32 %count, [count];
  setp.ge.u32 %done, %index, %count;
  @%done ret;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [from];
  ld.param.u32 %addend, [addend];
  mad.wide.u32 %to, %index, 4, %to;
  mad.wide.u32 %from, %index, 4, %from;
  ld.u32 %word, [%from];
  add.u32 %word, %word, %addend;
  st.u32 [%to], %word;
  ret;
})";

CUfunction add_words() {
  static CUfunction function = [] {
    CUmodule module = nullptr;
    CUfunction found = nullptr;
    CU(cuModuleLoadData(&module, ptx));
    CU(cuModuleGetFunction(&found, module, "add_words"));
    return found;
  }();
  return function;
}

}  // namespace

void load_kernels() { add_words(); }

void launch_add(stream_ref stream, void* to, const void* from, std::uint32_t addend,
                std::uint32_t count) {
  std::array<void*, 4> arguments{&to, &from, &addend, &count};
  CU(cuLaunchKernel(add_words(), (count + 255) / 256, 1, 1, 256, 1, 1, 0, stream.get(),
                    arguments.data(), nullptr));
}

}  // namespace holdfast::test
