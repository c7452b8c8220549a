// Reading and changing the arguments of a graph's kernel nodes.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include <holdfast/graph/nodes.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Refers to a kernel node of a graph that someone else owns. A change that throws changes nothing.
class kernel_node {
 public:
  static constexpr CUgraphNodeType type = CU_GRAPH_NODE_TYPE_KERNEL;

  explicit kernel_node(CUgraphNode node) : node_(node) {
    if (detail::type_of(node) != type) {
      throw std::invalid_argument("holdfast: the node is not a kernel node");
    }
  }

  CUgraphNode get() const noexcept { return node_; }
  /// For telling the kernels apart; `cudaGetFuncBySymbol` gives a `__global__` function's.
  CUfunction function() const { return launch(node_).native.func; }
  std::size_t argument_count() const { return launch(node_).values.size(); }

  template <class T>
    requires std::is_trivially_copyable_v<T> && std::is_default_constructible_v<T>
  T argument(std::size_t index) const {
    T value;
    std::memcpy(&value, launch(node_).value(index, sizeof value).data(), sizeof value);
    return value;
  }

  /// Changes the node. Executables that exist already do not follow. `T` must have the size of the
  /// kernel's parameter.
  template <class T>
  void set_argument(std::size_t index, const T& value) const {
    update(index, bytes_of(value), [](const CUDA_KERNEL_NODE_PARAMS&) {});
  }

  /// Changes the node, and makes the executable's copy the same.
  template <class T>
  void set_argument(CUgraphExec executable, std::size_t index, const T& value) const {
    update(index, bytes_of(value), [&](const CUDA_KERNEL_NODE_PARAMS& changed) {
      driver::api().executable_write_kernel(executable, node_, &changed);
    });
  }

 private:
  friend class graph;

  /// A node's parameters, with copies of its arguments.
  struct launch {
    explicit launch(CUgraphNode node) {
      const relaxed_capture_scope relaxed;
      driver::api().kernel_node_read(node, &native);
      std::size_t offset = 0;
      std::size_t size = 0;
      while (describe_parameter(values.size(), offset, size)) {
        const std::byte* const from =
            native.kernelParams != nullptr
                ? static_cast<std::byte*>(native.kernelParams[values.size()])
                : packed_arguments() + offset;
        values.emplace_back(from, from + size);
      }
      for (std::vector<std::byte>& each : values) pointers.push_back(each.data());
      native.kernelParams = pointers.data();
      native.extra = nullptr;
    }
    launch(const launch&) = delete;
    launch& operator=(const launch&) = delete;

    std::span<std::byte> value(std::size_t index, std::size_t size) {
      if (index >= values.size()) {
        throw std::out_of_range("holdfast: there is no argument " + std::to_string(index) +
                                "; the kernel takes " + std::to_string(values.size()));
      }
      if (values[index].size() == size) return values[index];
      throw std::invalid_argument("holdfast: argument " + std::to_string(index) + " has " +
                                  std::to_string(values[index].size()) + " bytes, and not " +
                                  std::to_string(size));
    }

    bool describe_parameter(std::size_t index, std::size_t& offset, std::size_t& size) const {
      constexpr CUresult past_the_last = CUDA_ERROR_INVALID_VALUE;
      return native.func != nullptr ? driver::api().function_parameter.unless(
                                          past_the_last, native.func, index, &offset, &size)
                                    : driver::api().kernel_parameter.unless(
                                          past_the_last, native.kern, index, &offset, &size);
    }

    const std::byte* packed_arguments() const {
      for (void** at = native.extra; at != nullptr && at[0] != CU_LAUNCH_PARAM_END; at += 2) {
        if (at[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) return static_cast<std::byte*>(at[1]);
      }
      throw error(CUDA_ERROR_NOT_SUPPORTED, "the driver does not give the kernel node's arguments");
    }

    CUDA_KERNEL_NODE_PARAMS native{};
    std::vector<std::vector<std::byte>> values;
    std::vector<void*> pointers;
  };

  template <class T>
  static std::span<const std::byte> bytes_of(const T& value) noexcept {
    static_assert(std::is_trivially_copyable_v<T>, "a kernel's argument is copied as bytes");
    return std::as_bytes(std::span(&value, 1));
  }

  /// Writes the node, and takes that back if `then` throws.
  template <class Then>
  void update(std::size_t index, std::span<const std::byte> value, const Then& then) const {
    const relaxed_capture_scope relaxed;
    const launch before(node_);
    launch after(node_);
    std::memcpy(after.value(index, value.size()).data(), value.data(), value.size());
    driver::api().kernel_node_write(node_, &after.native);
    detail::scope_guard take_back(
        [&] { driver::api().kernel_node_write.or_report(node_, &before.native); });
    then(after.native);
    take_back.dismiss();
  }

  CUgraphNode node_;
};

/// In the driver's order, which for a capture is the order of the calls. Child graphs are not read.
inline std::vector<kernel_node> kernel_nodes(CUgraph graph) {
  return detail::nodes_of<kernel_node>(graph);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE
