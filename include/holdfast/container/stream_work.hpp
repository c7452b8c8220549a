// The work that a buffer queues. None of it needs a kernel, and all of it can be captured.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>

#include <holdfast/container/kept_stream.hpp>
#include <holdfast/core/capturing_thread.hpp>
#include <holdfast/core/fence.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

template <class Word>
Word word_at(std::span<const std::byte> pattern, std::size_t offset) noexcept {
  Word word;
  std::memcpy(&word, pattern.data() + offset, sizeof word);
  return word;
}

/// Call before queueing a buffer's work.
inline void note_if_captured(stream_ref stream) {
  driver::capture now;
  if (driver::is_capturing(driver::api(), stream.get(), now)) capturing_thread::add_to(now);
}

HOLDFAST_SLOW void queue_copy(stream_ref stream, void* to, const void* from, std::size_t bytes);

/// The driver repeats at most four bytes, so a longer pattern is written a column at a time. That
/// is some 400 times slower than a plain fill, so it only seeds the block, and copies double it.
inline void queue_long_fill(stream_ref stream, CUdeviceptr to, std::size_t count,
                            std::span<const std::byte> pattern) {
  constexpr std::size_t seed_bytes = 64 << 10;
  const driver::table& cuda = driver::api();
  const std::size_t size = pattern.size();
  const std::size_t rows = count * size <= seed_bytes ? count : (seed_bytes + size - 1) / size;
  for (std::size_t at = 0; at < size; at += size % 4 == 0 ? 4 : 1) {
    if (size % 4 == 0) {
      cuda.fill_rows_32(to + at, size, word_at<unsigned>(pattern, at), 1, rows, stream.get());
    } else {
      cuda.fill_rows_8(to + at, size, word_at<unsigned char>(pattern, at), 1, rows, stream.get());
    }
  }
  for (std::size_t done = rows; done < count; done *= 2) {
    const std::size_t more = count - done < done ? count - done : done;
    cuda.memory_copy(to + done * size, to, more * size, stream.get());
  }
}

HOLDFAST_SLOW void queue_fill(stream_ref stream, void* block, std::size_t count,
                              std::span<const std::byte> pattern);

/// Refuses a wait that would invalidate a capture. An eager stream may join one, but only a capture
/// that this thread works in: a stranger's would swallow the stream's work, and could not end.
HOLDFAST_SLOW void require_orderable(const kept_stream& earlier, const kept_stream& later);

HOLDFAST_SLOW void queue_wait(const kept_stream& earlier, const kept_stream& later);

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

HOLDFAST_SLOW void queue_copy(stream_ref stream, void* to, const void* from, std::size_t bytes) {
  note_if_captured(stream);
  driver::api().memory_copy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from),
                            bytes, stream.get());
}

HOLDFAST_SLOW void queue_fill(stream_ref stream, void* block, std::size_t count,
                              std::span<const std::byte> pattern) {
  const driver::table& cuda = driver::api();
  note_if_captured(stream);
  const auto to = reinterpret_cast<CUdeviceptr>(block);
  const std::size_t size = pattern.size();
  const auto repeats_every = [&](std::size_t period) {
    return size % period == 0 &&
           std::memcmp(pattern.data(), pattern.data() + period, size - period) == 0;
  };
  if (repeats_every(1)) {
    cuda.fill_8(to, word_at<unsigned char>(pattern, 0), count * size, stream.get());
  } else if (repeats_every(2)) {
    cuda.fill_16(to, word_at<unsigned short>(pattern, 0), count * size / 2, stream.get());
  } else if (repeats_every(4)) {
    cuda.fill_32(to, word_at<unsigned>(pattern, 0), count * size / 4, stream.get());
  } else {
    queue_long_fill(stream, to, count, pattern);
  }
}

HOLDFAST_SLOW void require_orderable(const kept_stream& earlier, const kept_stream& later) {
  using enum driver::stream_state;
  const driver::capture from = earlier.with([&] { return driver::capture_of(earlier.get()); });
  const driver::capture to = later.with([&] { return driver::capture_of(later.get()); });
  const bool joins = from.state == capturing && to.state == eager &&
                     later.get() != CU_STREAM_LEGACY && capturing_thread::own().works_in == from.id;
  const bool same = from.state == to.state &&
                    (from.state == eager || (from.state == capturing && from.id == to.id));
  if (joins || same) return;
  throw error(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
              "a buffer's work cannot be ordered across the edge of a capture; put the buffers on "
              "the stream before it begins to capture");
}

HOLDFAST_SLOW void queue_wait(const kept_stream& earlier, const kept_stream& later) {
  const fence point = earlier.with([&] { return fence_on(earlier.get()); });
  later.with([&] { point->precede(later.get()); });
}

#endif

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
