#include "stalls/obstacle.hpp"

#include <chrono>

namespace holdfast::test {

using namespace std::chrono_literals;

const char* name_of(hindrance kind) {
  if (kind == hindrance::stalled_stream) return "beside a stalled stream";
  return kind == hindrance::full_queue ? "beside a full queue" : "beside a persistent kernel";
}

std::uint32_t* spare_words() {
  static auto* const words = [] {
    CUdeviceptr block = 0;
    CU(cuMemAlloc(&block, kib));
    return reinterpret_cast<std::uint32_t*>(block);
  }();
  return words;
}

obstacle::obstacle(hindrance kind, stream_ref stream, const std::function<void()>& behind)
    : gate_(stream, kind == hindrance::stalled_stream ? gate::kind::stream_wait
                                                      : gate::kind::persistent_kernel) {
  if (behind) behind();
  if (kind != hindrance::full_queue) return;
  sim::fill_queue(stream.get());
  launcher_ = std::thread([this, stream] { launch_until_lifted(stream); });
  await_full_queue();
}

void obstacle::lift() {
  lifted_ = true;
  gate_.open();
  if (launcher_.joinable()) launcher_.join();
}

void obstacle::launch_until_lifted(stream_ref stream) {
  const auto is_over = [&] { return lifted_ || gate_.is_open(); };
  if (sim::active()) {
    while (!is_over()) std::this_thread::sleep_for(200us);
    return sim::unblock();
  }
  EXPECT_NO_THROW({
    use_device();
    for (; !is_over() && launches_ < 50'000; ++launches_) {
      launch_add(stream, spare_words(), spare_words(), 0, 1);
    }
  });
  EXPECT_TRUE(is_over()) << "the queue never filled";
}

// A queue holds about a thousand launches, and each takes microseconds until it is full.
void obstacle::await_full_queue() const {
  if (sim::active()) return;
  for (int seen = 0; !gate_.is_open();) {
    std::this_thread::sleep_for(10ms);
    const int now = launches_;
    if (now > 100 && now == seen) return;
    seen = now;
  }
}

}  // namespace holdfast::test
