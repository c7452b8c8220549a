// The memory of a shareable pool: an anonymous file that other processes can map.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.hpp"

namespace holdfast::sim {

/// The pool's properties come first, and then every block that it has ever made.
class pool_file {
 public:
  explicit pool_file(const CUmemPoolProps& props)
      : descriptor_(memfd_create("holdfast-sim-pool", MFD_CLOEXEC)), props_(props) {
    require(write(descriptor_, &props, sizeof props) == sizeof props, CUDA_ERROR_OPERATING_SYSTEM);
  }

  explicit pool_file(int exported) {
    require(pread(exported, &props_, sizeof props_, 0) == sizeof props_ &&
            props_.handleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    descriptor_ = fcntl(exported, F_DUPFD_CLOEXEC, 0);
  }

  ~pool_file() { close(descriptor_); }
  pool_file(const pool_file&) = delete;
  pool_file& operator=(const pool_file&) = delete;

  int descriptor() const { return descriptor_; }
  const CUmemPoolProps& properties() const { return props_; }

  std::uint64_t identity() const {
    struct stat status{};
    fstat(descriptor_, &status);
    return status.st_ino;
  }

  /// Returns the new block's offset.
  std::size_t append(std::size_t bytes) {
    const std::size_t end = size_ + round_up(bytes, page);
    require(ftruncate(descriptor_, static_cast<off_t>(end)) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    return std::exchange(size_, end);
  }

 private:
  static constexpr std::size_t page = 64 << 10;  // A multiple of every host's.

  int descriptor_ = -1;
  CUmemPoolProps props_{};
  std::size_t size_ = page;
};

}  // namespace holdfast::sim
