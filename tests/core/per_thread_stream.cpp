// Compiled as with `nvcc --default-stream per-thread`, and linked with files that are not.
#include <holdfast/core/stream_ref.hpp>

namespace holdfast::test {

stream_ref null_stream_of_a_per_thread_file() { return CUstream{}; }

}  // namespace holdfast::test
