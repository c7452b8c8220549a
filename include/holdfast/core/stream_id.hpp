// A stream's id, with no query where the reference knows it.
#pragma once

#include <holdfast/core/stream_ref.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The hot paths' test. The order matters: asking a capturing stream for its id invalidates the
/// capture.
[[gnu::always_inline]] inline bool is_eager(const driver::table& cuda, stream_ref stream,
                                            driver::stream_id& id) noexcept {
  id = stream.known_id();
  return driver::is_eager(cuda, stream.get()) &&
         (id != unknown_stream_id || cuda.stream_id.raw(stream.get(), &id) == CUDA_SUCCESS);
}

inline driver::stream_id id_of_eager(stream_ref stream) {
  return stream.known_id() != unknown_stream_id ? stream.known_id()
                                                : driver::id_of_eager(stream.get());
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
