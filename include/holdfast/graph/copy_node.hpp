// Reading and changing the copy nodes of a graph.
#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <holdfast/graph/nodes.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

struct copy_operand {
  CUmemorytype type{};  // a captured copy's operands are CU_MEMORYTYPE_UNIFIED
  const void* address = nullptr;
  CUarray array = nullptr;  // in place of the address, for CU_MEMORYTYPE_ARRAY
};

struct copy_description {
  copy_operand destination;
  copy_operand source;
  std::size_t bytes = 0;  // of one row
  std::size_t rows = 1;
  std::size_t layers = 1;
};

/// What is left out stays as it was.
struct copy_change {
  std::optional<void*> destination{};
  std::optional<const void*> source{};
  std::optional<std::size_t> bytes{};
};

/// Refers to a copy node of a graph that someone else owns. An update that throws changes nothing.
class copy_node {
 public:
  static constexpr CUgraphNodeType type = CU_GRAPH_NODE_TYPE_MEMCPY;

  explicit copy_node(CUgraphNode node) : node_(node) {
    if (!is_copy(node)) throw std::invalid_argument("holdfast: the node is not a copy node");
  }

  static bool is_copy(CUgraphNode node) { return detail::type_of(node) == type; }

  CUgraphNode get() const noexcept { return node_; }

  copy_description describe() const {
    const CUDA_MEMCPY3D copy = read();
    return {operand(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstArray),
            operand(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcArray),
            copy.WidthInBytes, copy.Height, copy.Depth};
  }

  /// Changes the node. Executables that exist already do not follow.
  void update(const copy_change& change) const {
    update(change, [](const CUDA_MEMCPY3D&) {});
  }

  /// Changes the node, and makes the executable's copy the same. Needs a current context.
  void update(CUgraphExec executable, const copy_change& change) const {
    update(change, [&](const CUDA_MEMCPY3D& copy) {
      if (offer(executable, copy)) return;
      throw error(CUDA_ERROR_INVALID_VALUE,
                  "an executable graph refuses a copy operand from another memory family (plain "
                  "allocations; device pools and mapped pages; pinned pools). Update the node "
                  "alone, and instantiate again");
    });
  }

 private:
  friend class graph;

  /// Writes the node, which checks the operands, and takes that back if `then` throws.
  template <class Then>
  void update(const copy_change& change, const Then& then) const {
    const relaxed_capture_scope relaxed;
    const CUDA_MEMCPY3D before = read();
    const CUDA_MEMCPY3D after = changed(before, change);
    driver::api().copy_node_write(node_, &after);
    detail::scope_guard take_back([&] { driver::api().copy_node_write.or_report(node_, &before); });
    then(after);
    take_back.dismiss();
  }

  bool offer(CUgraphExec executable, const CUDA_MEMCPY3D& copy) const {
    CUdevice device = 0;
    driver::api().context_device(&device);  // fails clearly if there is no context
    return driver::api().executable_write_copy.unless(CUDA_ERROR_INVALID_VALUE, executable, node_,
                                                      &copy, driver::current_context());
  }

  CUDA_MEMCPY3D read() const {
    CUDA_MEMCPY3D copy{};
    driver::api().copy_node_read(node_, &copy);
    return copy;
  }

  static copy_operand operand(CUmemorytype kind, const void* host, CUdeviceptr device,
                              CUarray array) noexcept {
    if (kind == CU_MEMORYTYPE_ARRAY) return {kind, nullptr, array};
    return {kind, kind == CU_MEMORYTYPE_HOST ? host : reinterpret_cast<const void*>(device)};
  }

  static const char* unsupported_shape(const CUDA_MEMCPY3D& c) noexcept {
    const auto pitched = [&](std::size_t pitch) { return pitch != 0 && pitch != c.WidthInBytes; };
    if (c.srcMemoryType == CU_MEMORYTYPE_ARRAY || c.dstMemoryType == CU_MEMORYTYPE_ARRAY) {
      return "an array copy";
    }
    if (c.Height > 1 || c.Depth > 1) return "a multidimensional copy";
    if (pitched(c.srcPitch) || pitched(c.dstPitch)) return "a pitched copy";
    const bool offset = (c.srcXInBytes | c.srcY | c.srcZ | c.dstXInBytes | c.dstY | c.dstZ) != 0;
    return offset ? "a copy with an offset" : nullptr;
  }

  // An operand keeps its type: an executable refuses any other.
  static CUDA_MEMCPY3D changed(CUDA_MEMCPY3D copy, const copy_change& change) {
    if (const char* shape = unsupported_shape(copy)) {
      throw std::invalid_argument(std::string("holdfast: this is ") + shape +
                                  "; only a plain one-dimensional copy can be updated");
    }
    if (change.destination == nullptr || change.source == nullptr || change.bytes == 0U) {
      throw std::invalid_argument("holdfast: a copy node takes no null operand and no zero size");
    }
    if (change.destination && copy.dstMemoryType == CU_MEMORYTYPE_HOST) {
      copy.dstHost = *change.destination;
    } else if (change.destination) {
      copy.dstDevice = reinterpret_cast<CUdeviceptr>(*change.destination);
    }
    if (change.source && copy.srcMemoryType == CU_MEMORYTYPE_HOST) {
      copy.srcHost = *change.source;
    } else if (change.source) {
      copy.srcDevice = reinterpret_cast<CUdeviceptr>(*change.source);
    }
    copy.WidthInBytes = change.bytes.value_or(copy.WidthInBytes);
    if (copy.srcPitch != 0) copy.srcPitch = copy.WidthInBytes;
    if (copy.dstPitch != 0) copy.dstPitch = copy.WidthInBytes;
    return copy;
  }

  CUgraphNode node_;
};

/// In the driver's order, which for a capture is the order of the calls. Child graphs are not read.
inline std::vector<copy_node> copy_nodes(CUgraph graph) {
  return detail::nodes_of<copy_node>(graph);
}

inline std::string to_string(const copy_operand& operand) {
  const char* type = operand.type == CU_MEMORYTYPE_HOST     ? "host"
                     : operand.type == CU_MEMORYTYPE_DEVICE ? "device"
                     : operand.type == CU_MEMORYTYPE_ARRAY  ? "array"
                                                            : "unified";
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%s %p", type,
                operand.array != nullptr ? operand.array : operand.address);
  return text.data();
}

/// For example "copy 64 bytes from unified 0x7f00 to unified 0x7f80".
inline std::string to_string(const copy_node& node) {
  const copy_description copy = node.describe();
  std::string shape = std::to_string(copy.bytes);
  if (copy.rows > 1 || copy.layers > 1) {
    shape += " x " + std::to_string(copy.rows) + " x " + std::to_string(copy.layers);
  }
  return "copy " + shape + " bytes from " + to_string(copy.source) + " to " +
         to_string(copy.destination);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE
