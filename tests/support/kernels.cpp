// The tests' kernels, as PTX, so that the tests need no nvcc. The simulator has stand-ins for them.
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
}
.visible .entry count_up(.param .u64 words, .param .u64 wrong, .param .u32 first, .param .u32 count) {
  .reg .pred %p;
  .reg .b32 %block, %width, %lane, %index, %count, %wanted, %found;
  .reg .b64 %at, %wrong;
  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %lane, %tid.x;
  mad.lo.u32 %index, %block, %width, %lane;
  ld.param.u32 %count, [count];
  setp.ge.u32 %p, %index, %count;
  @%p ret;
  ld.param.u64 %at, [words];
  ld.param.u64 %wrong, [wrong];
  ld.param.u32 %wanted, [first];
  mad.wide.u32 %at, %index, 4, %at;
  add.u32 %wanted, %wanted, %index;
  setp.eq.u64 %p, %wrong, 0;
  @%p st.u32 [%at], %wanted;
  @%p ret;
  ld.u32 %found, [%at];
  setp.ne.u32 %p, %found, %wanted;
  @%p st.volatile.u32 [%wrong], 1;
  ret;
}
.visible .entry spin_until_set(.param .u64 flag) {
  .reg .pred %unset;
  .reg .b32 %word;
  .reg .b64 %flag;
  ld.param.u64 %flag, [flag];
again:
  ld.volatile.u32 %word, [%flag];
  setp.eq.u32 %unset, %word, 0;
  @%unset bra again;
  ret;
})";

struct kernels {
  CUfunction add_words = nullptr;
  CUfunction count_up = nullptr;
  CUfunction spin_until_set = nullptr;
};

const kernels& loaded() {
  static const kernels functions = [] {
    CUmodule module = nullptr;
    kernels found;
    CU(cuModuleLoadData(&module, ptx));
    CU(cuModuleGetFunction(&found.add_words, module, "add_words"));
    CU(cuModuleGetFunction(&found.count_up, module, "count_up"));
    CU(cuModuleGetFunction(&found.spin_until_set, module, "spin_until_set"));
    return found;
  }();
  return functions;
}

void launch_over_words(CUfunction kernel, stream_ref stream, const void* first, const void* second,
                       std::uint32_t value, std::uint32_t count) {
  std::array<void*, 4> arguments{&first, &second, &value, &count};
  CU(cuLaunchKernel(kernel, (count + 255) / 256, 1, 1, 256, 1, 1, 0, stream.get(), arguments.data(),
                    nullptr));
}

}  // namespace

void load_kernels() { loaded(); }

void launch_spin(stream_ref stream, const std::uint32_t* flag) {
  void* argument = static_cast<void*>(&flag);
  CU(cuLaunchKernel(loaded().spin_until_set, 1, 1, 1, 1, 1, 1, 0, stream.get(), &argument,
                    nullptr));
}

void launch_add(stream_ref stream, void* to, const void* from, std::uint32_t addend,
                std::uint32_t count) {
  launch_over_words(loaded().add_words, stream, to, from, addend, count);
}

void launch_count(stream_ref stream, void* words, std::uint32_t first, std::uint32_t count) {
  launch_over_words(loaded().count_up, stream, words, nullptr, first, count);
}

void launch_check_count(stream_ref stream, const void* words, std::uint32_t first,
                        std::uint32_t count, std::uint32_t* wrong) {
  launch_over_words(loaded().count_up, stream, words, wrong, first, count);
}

}  // namespace holdfast::test
