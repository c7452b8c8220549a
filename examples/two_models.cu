// Two models take turns on a budget that fits only one. Each keeps its captured graph and its
// growing cache across the pauses, and says just what it says when it runs alone.
#include <holdfast/holdfast.hpp>

#include <chrono>
#include <cstdio>
#include <vector>

namespace {

constexpr int width = 4096;
constexpr int layers = 16;  // with 1 GiB of weights in all
constexpr int threads = 256;
constexpr int tokens_per_turn = 64;
constexpr int turns = 6;

__global__ void randomize(float* values, unsigned seed) {
  const unsigned index = blockIdx.x * threads + threadIdx.x;
  unsigned bits = (index + seed) * 2654435761U;
  bits = (bits ^ bits >> 15) * 2246822519U;
  values[index] = (static_cast<float>(bits >> 8) / (1 << 23) - 1) / 16;
}

// A warp for each row.
__global__ void project(float* out, const float* matrix, const float* in) {
  const unsigned row = (blockIdx.x * threads + threadIdx.x) / 32;
  float sum = 0;
  for (unsigned i = threadIdx.x % 32; i < width; i += 32) sum += matrix[row * width + i] * in[i];
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
  out[row] = tanhf(sum);
}

// Appends to a layer's history, and mixes in all of it.
__global__ void attend(float* out, const float* in, float* history, const int* position) {
  const unsigned i = blockIdx.x * threads + threadIdx.x;
  float sum = 0;
  for (int token = 0; token < *position; ++token) sum += history[token * layers * width + i];
  history[*position * layers * width + i] = in[i];
  out[i] = in[i] + sum / static_cast<float>(*position + 1);
}

__global__ void emit(float* said, const float* state, int* position) {
  said[(*position)++] = *state;
}

class model {
 public:
  model(const holdfast::budget& budget, unsigned seed) : arena_({.budget = budget}) {
    randomize<<<layers * width * width / threads, threads, 0, stream_.get()>>>(weights_.data(),
                                                                               seed);
    randomize<<<width / threads, threads, 0, stream_.get()>>>(state_.data(), seed);
    position_.fill(0);
    next_token_ = holdfast::graph::capture(stream_, [&] {
      for (int layer = 0; layer < layers; ++layer) queue_layer(layer);
      emit<<<1, 1, 0, stream_.get()>>>(said_.data(), state_.data(), position_.data());
    });
  }

  void generate(int tokens) {
    for (; tokens > 0; --tokens) {
      cache_.resize(cache_.size() + layers * width);  // in place, so the graph stays valid
      next_token_.launch(stream_);
    }
  }

  void sleep() { arena_.pause(); }  // waits for the launches
  void wake() { arena_.resume(holdfast::host_copy::retain); }

  std::vector<float> transcript() const {
    stream_.synchronize();
    return {said_.begin(), said_.end()};
  }

 private:
  void queue_layer(int layer) {
    holdfast::buffer<float> projected(stream_, arena_, width);  // the graph keeps it
    project<<<width * 32 / threads, threads, 0, stream_.get()>>>(
        projected.data(), weights_.data() + layer * width * width, state_.data());
    attend<<<width / threads, threads, 0, stream_.get()>>>(
        state_.data(), projected.data(), cache_.data() + layer * width, position_.data());
  }

  holdfast::device_arena arena_;
  holdfast::stream stream_;
  holdfast::buffer<float> weights_{stream_, arena_, layers* width* width};
  holdfast::buffer<float> state_{stream_, arena_, width};
  holdfast::buffer<int> position_{stream_, arena_, 1};
  holdfast::growable_buffer<float> cache_{stream_, arena_, 1U << 31};  // addresses only
  holdfast::pinned_buffer<float> said_{stream_, holdfast::pinned_arena(), turns* tokens_per_turn};
  holdfast::graph next_token_;
};

std::vector<float> run_alone(const holdfast::budget& budget, unsigned seed) {
  model only(budget, seed);
  only.generate(turns * tokens_per_turn);
  return only.transcript();
}

}  // namespace

int main() {
  const holdfast::budget budget(1280 << 20);
  model first(budget, 1);
  first.sleep();
  model second(budget, 2);
  second.sleep();

  for (int turn = 0; turn < turns; ++turn) {
    for (model* each : {&first, &second}) {
      const auto start = std::chrono::steady_clock::now();
      each->wake();
      each->generate(tokens_per_turn);
      const std::size_t reserved = budget.reserved_bytes();
      each->sleep();
      const std::chrono::duration<double, std::milli> took =
          std::chrono::steady_clock::now() - start;
      std::printf("model %d wakes, says %d tokens with %zu MiB, and sleeps in %.0f ms\n",
                  each == &first ? 1 : 2, tokens_per_turn, reserved >> 20, took.count());
    }
  }

  const bool same =
      first.transcript() == run_alone(budget, 1) && second.transcript() == run_alone(budget, 2);
  const bool distinct = first.transcript() != second.transcript();
  std::puts(same && distinct ? "Each said what it says alone." : "The outputs are wrong.");
  return same && distinct ? 0 : 1;
}
