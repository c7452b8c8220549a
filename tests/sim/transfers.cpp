// The work that a stream can do besides kernels: fills, copies, gates and host functions.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "memory.hpp"
#include "streams.hpp"

namespace holdfast::sim {
namespace {

// One side of a copy.
struct operand {
  CUdeviceptr start;
  std::size_t row_pitch;
  std::size_t slice_pitch;
  std::size_t extent;
  family kind;

  void* row(std::size_t y, std::size_t z) const {
    return host_pointer(start + y * row_pitch + z * slice_pitch);
  }
  bool is_intact() const { return kind == family::pageable || is_backed(start, extent); }
};

family family_of(const region& r) {
  if (r.type == region::kind::plain || r.type == region::kind::registered) return family::classic;
  if (r.where.type == placement::kind::managed) return family::classic;
  return r.owner && r.where.type == placement::kind::pinned ? family::pinned_pool : family::mapped;
}

operand locate(const CUDA_MEMCPY3D& shape, CUmemorytype type, const void* host, CUdeviceptr device,
               std::size_t pitch, std::size_t height, std::array<std::size_t, 3> offset) {
  const CUdeviceptr base = type == CU_MEMORYTYPE_HOST ? address_of(host) : device;
  require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE ||
          type == CU_MEMORYTYPE_UNIFIED);
  require(base != 0 && (shape.Height == 1 || pitch >= shape.WidthInBytes));
  const std::size_t slice = pitch * height;
  operand side{base + offset[0] + offset[1] * pitch + offset[2] * slice, pitch, slice,
               (shape.Depth - 1) * slice + (shape.Height - 1) * pitch + shape.WidthInBytes,
               family::pageable};
  if (const auto* found = find_region(side.start)) {
    side.kind = family_of(found->second);
    require(side.is_intact());
    require(type != CU_MEMORYTYPE_HOST || found->second.where.type != placement::kind::device);
  } else {
    require(type != CU_MEMORYTYPE_DEVICE && !is_reserved(side.start, 1));
  }
  return side;
}

std::pair<operand, operand> operands(const CUDA_MEMCPY3D& c) {
  require(c.WidthInBytes > 0 && c.Height > 0 && c.Depth > 0);
  return {locate(c, c.srcMemoryType, c.srcHost, c.srcDevice, c.srcPitch, c.srcHeight,
                 {c.srcXInBytes, c.srcY, c.srcZ}),
          locate(c, c.dstMemoryType, c.dstHost, c.dstDevice, c.dstPitch, c.dstHeight,
                 {c.dstXInBytes, c.dstY, c.dstZ})};
}

CUresult run_copy(const CUDA_MEMCPY3D& shape, const operand& from, const operand& to) {
  if (!from.is_intact() || !to.is_intact()) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (std::size_t z = 0; z < shape.Depth; ++z) {
    for (std::size_t y = 0; y < shape.Height; ++y) {
      std::memmove(to.row(y, z), from.row(y, z), shape.WidthInBytes);
    }
  }
  return CUDA_SUCCESS;
}

CUDA_MEMCPY3D linear_copy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  CUDA_MEMCPY3D shape{};
  shape.srcMemoryType = shape.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  shape.srcDevice = from;
  shape.dstDevice = to;
  shape.WidthInBytes = size;
  shape.Height = shape.Depth = 1;
  return shape;
}

// Outside a capture, pageable memory is read or written before the call returns.
void copy(const CUDA_MEMCPY3D& shape, stream& s) {
  if (shape.WidthInBytes == 0 || shape.Height == 0) return;
  if (s.capturing()) return capture_node(s, copy_node(shape));
  auto [from, to] = operands(shape);
  std::shared_ptr<std::vector<char>> staged;
  if (from.kind == family::pageable) {
    const auto* bytes = static_cast<const char*>(host_pointer(from.start));
    staged = std::make_shared<std::vector<char>>(bytes, bytes + from.extent);
    from.start = address_of(staged->data());
  }
  enqueue(s, {.what = {[shape, from, to, staged](context&) { return run_copy(shape, from, to); }}});
  if (to.kind == family::pageable) synchronize(*s.ctx, s.tail);
}

void copy_and_wait(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  stream& s = use_stream(CU_STREAM_LEGACY);
  potentially_unsafe();
  copy(linear_copy(to, from, size), s);
  synchronize(*s.ctx, s.tail);
}

template <class T>
void fill(CUdeviceptr address, T value, std::size_t count, CUstream handle, std::size_t rows = 1,
          std::size_t pitch = 0) {
  stream& s = use_stream(handle);
  if (count == 0 || rows == 0) return;
  require(address != 0 && address % sizeof(T) == 0 && count <= SIZE_MAX / sizeof(T));
  require(rows == 1 || (pitch % sizeof(T) == 0 && pitch >= count * sizeof(T)));
  const auto run = [=](context& ctx) {
    const std::size_t extent = (rows - 1) * pitch + count * sizeof(T);
    if (!is_backed(address, extent, &ctx)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    for (std::size_t row = 0; row < rows; ++row) {
      std::fill_n(static_cast<T*>(host_pointer(address + row * pitch)), count, value);
    }
    return CUDA_SUCCESS;
  };
  enqueue(s, {.type = CU_GRAPH_NODE_TYPE_MEMSET, .what = {run}});
}

}  // namespace

node copy_node(const CUDA_MEMCPY3D& shape) {
  const auto [from, to] = operands(shape);
  return {.type = CU_GRAPH_NODE_TYPE_MEMCPY,
          .what = {[shape, from, to](context&) { return run_copy(shape, from, to); }},
          .copy = std::make_shared<copy_parameters>(copy_parameters{shape, from.kind, to.kind})};
}

extern "C" {

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream handle) {
  return call(__func__, [&] { fill(address, value, count, handle); });
}

CUresult cuMemsetD16Async(CUdeviceptr address, unsigned short value, size_t count,
                          CUstream handle) {
  return call(__func__, [&] { fill(address, value, count, handle); });
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream handle) {
  return call(__func__, [&] { fill(address, value, count, handle); });
}

CUresult cuMemsetD2D8Async(CUdeviceptr address, size_t pitch, unsigned char value, size_t count,
                           size_t rows, CUstream handle) {
  return call(__func__, [&] { fill(address, value, count, handle, rows, pitch); });
}

CUresult cuMemsetD2D32Async(CUdeviceptr address, size_t pitch, unsigned value, size_t count,
                            size_t rows, CUstream handle) {
  return call(__func__, [&] { fill(address, value, count, handle, rows, pitch); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  return call(__func__, [&] { copy(linear_copy(to, from, size), use_stream(handle)); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* plane, CUstream handle) {
  return call(__func__, [&] {
    const CUDA_MEMCPY2D& c = required(plane);
    CUDA_MEMCPY3D shape = linear_copy(c.dstDevice, c.srcDevice, c.WidthInBytes);
    std::tie(shape.srcMemoryType, shape.srcHost, shape.srcPitch, shape.srcXInBytes, shape.srcY) =
        std::tie(c.srcMemoryType, c.srcHost, c.srcPitch, c.srcXInBytes, c.srcY);
    std::tie(shape.dstMemoryType, shape.dstHost, shape.dstPitch, shape.dstXInBytes, shape.dstY) =
        std::tie(c.dstMemoryType, c.dstHost, c.dstPitch, c.dstXInBytes, c.dstY);
    shape.Height = c.Height;
    copy(shape, use_stream(handle));
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return call(__func__, [&] { copy_and_wait(to, from, size); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return call(__func__, [&] { copy_and_wait(address_of(to), from, size); });
}

CUresult cuStreamWaitValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  return call(__func__, [&] {
    stream& s = use_stream(handle);
    require(address % sizeof value == 0 && is_backed(address, sizeof value));
    require(flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ,
            CUDA_ERROR_NOT_SUPPORTED);
    const auto is_open = [=] {
      if (!is_backed(address, sizeof value)) die("a stream is waiting on freed memory");
      const auto now = std::atomic_ref(*static_cast<cuuint32_t*>(host_pointer(address))).load();
      return flags == CU_STREAM_WAIT_VALUE_EQ ? now == value
                                              : static_cast<std::int32_t>(now - value) >= 0;
    };
    enqueue(s, {.type = CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, .what = {.gate = is_open}});
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  return call(__func__, [&] {
    require(function != nullptr);
    enqueue(use_stream(handle),
            {.type = CU_GRAPH_NODE_TYPE_HOST, .what = {.callback = [=] { function(data); }}});
  });
}

}  // extern "C"
}  // namespace holdfast::sim
