// Graphs, executables and user objects.
#include "graphs.hpp"

#include <algorithm>

#include "blocking.hpp"
#include "streams.hpp"

namespace holdfast::sim {
namespace {

struct executable {
  std::shared_ptr<graph> contents;
  ticket last_launch{};
};

// Graphs, executables and launches share `reference`; its deleter posts the callback.
struct user_object {
  std::weak_ptr<void> reference;
  std::shared_ptr<void> held;  // While the program has references of its own.
  std::size_t count = 0;
};

struct graph_state {
  handle_table<CUgraph, std::shared_ptr<graph>> graphs;
  handle_table<CUgraphExec, executable> executables;
  handle_table<CUuserObject, user_object> user_objects;
};

graph_state& all_graphs() { return the<graph_state>(); }

// A node's handle is its graph's handle followed by its index.
constexpr unsigned index_bits = 24;

CUgraphNode node_handle(CUgraph owner, std::size_t index) {
  return reinterpret_cast<CUgraphNode>(reinterpret_cast<std::uintptr_t>(owner) << index_bits |
                                       index);
}

CUgraph node_owner(CUgraphNode handle) {
  return reinterpret_cast<CUgraph>(reinterpret_cast<std::uintptr_t>(handle) >> index_bits);
}

node& find_node(CUgraphNode handle) {
  return find_graph(node_owner(handle)).nodes.at(node_index(handle));
}

node& find_node(CUgraphNode handle, CUgraphNodeType type) {
  node& found = find_node(handle);
  require(found.type == type);
  return found;
}

// The driver's way with lists: a null array asks for the count, and spare entries become null.
template <class Element>
void report(CUgraphNode* out, std::size_t& count, std::size_t size, Element element) {
  for (std::size_t i = 0; out != nullptr && i < count; ++i)
    out[i] = i < size ? element(i) : nullptr;
  count = out != nullptr ? std::min(count, size) : size;
}

CUgraph publish(const std::shared_ptr<graph>& contents) {
  return contents->handle = all_graphs().graphs.add(contents);
}

void unpublish(const graph& contents) {
  for (const node& n : contents.nodes) {
    if (n.child) unpublish(*n.child);
  }
  all_graphs().graphs.objects.erase(CUgraph{contents.handle});
}

bool has_memory_nodes(const graph& contents) {
  return std::ranges::any_of(contents.nodes, [](const node& n) {
    return n.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || n.type == CU_GRAPH_NODE_TYPE_MEM_FREE;
  });
}

std::shared_ptr<graph> deep_copy(const graph& source, bool keep_handles) {
  auto copy = std::make_shared<graph>(source);
  if (!keep_handles) copy->handle = nullptr;
  for (node& n : copy->nodes) {
    if (n.child) n.child = deep_copy(*n.child, keep_handles);
  }
  return copy;
}

std::shared_ptr<graph> clone(CUgraph handle, bool nested) {
  require(!has_memory_nodes(find_graph(handle)), CUDA_ERROR_NOT_SUPPORTED);
  auto copy = deep_copy(find_graph(handle), false);
  copy->nested = nested;
  return copy;
}

graph* find_copy_of(CUgraph source, graph& contents) {
  if (contents.handle == source) return &contents;
  for (const node& n : contents.nodes) {
    if (graph* found = n.child ? find_copy_of(source, *n.child) : nullptr) return found;
  }
  return nullptr;
}

bool can_replace(const copy_parameters& before, const copy_parameters& after) {
  const auto is_linear = [](const CUDA_MEMCPY3D& c) { return c.Height == 1 && c.Depth == 1; };
  return is_linear(before.shape) && is_linear(after.shape) &&
         before.shape.srcMemoryType == after.shape.srcMemoryType &&
         before.shape.dstMemoryType == after.shape.dstMemoryType && before.source == after.source &&
         before.destination == after.destination;
}

bool is_same(const CUDA_MEMCPY3D& a, const CUDA_MEMCPY3D& b) {
  const auto key = [](const CUDA_MEMCPY3D& c) {
    return std::tie(c.srcMemoryType, c.srcHost, c.srcDevice, c.srcPitch, c.dstMemoryType, c.dstHost,
                    c.dstDevice, c.dstPitch, c.WidthInBytes, c.Height, c.Depth);
  };
  return key(a) == key(b);
}

CUgraphExecUpdateResultInfo check_update(const graph& before, const graph& after) {
  if (before.nodes.size() != after.nodes.size()) {
    return {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, nullptr, nullptr};
  }
  for (std::size_t i = 0; i < after.nodes.size(); ++i) {
    const node& a = before.nodes[i];
    const node& b = after.nodes[i];
    auto result = CU_GRAPH_EXEC_UPDATE_SUCCESS;
    if (a.dependencies != b.dependencies) {
      result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    } else if (a.type != b.type) {
      result = CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
    } else if (a.child) {
      result = check_update(*a.child, *b.child).result;
    } else if (a.copy && !can_replace(*a.copy, *b.copy) && !is_same(a.copy->shape, b.copy->shape)) {
      result = CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED;
    }
    if (result != CU_GRAPH_EXEC_UPDATE_SUCCESS) {
      return {result, node_handle(after.handle, i), nullptr};
    }
  }
  return {};
}

void update(graph& contents, const graph& source) {
  contents.user_objects = source.user_objects;
  for (std::size_t i = 0; i < source.nodes.size(); ++i) {
    if (source.nodes[i].child) {
      update(*contents.nodes[i].child, *source.nodes[i].child);
    } else {
      contents.nodes[i] = source.nodes[i];
    }
  }
}

void replace_work(node& target, node replacement) {
  target.what = std::move(replacement.what);
  target.copy = std::move(replacement.copy);
  target.kernel = std::move(replacement.kernel);
}

// An executable knows only the nodes of the graph from which it was instantiated.
node& find_instance(CUgraphExec handle, CUgraphNode original, CUgraphNodeType type) {
  find_node(original, type);
  graph& contents =
      required(find_copy_of(node_owner(original), *all_graphs().executables[handle].contents));
  require(node_index(original) < contents.nodes.size());
  return contents.nodes[node_index(original)];
}

ticket launch(context& ctx, const graph& contents, const ticket& start) {
  std::vector<ticket> submitted;
  submitted.reserve(contents.nodes.size() + 1);
  for (const node& n : contents.nodes) {
    std::vector<ticket> after{start};
    for (const std::size_t earlier : n.dependencies) after.push_back(submitted[earlier]);
    if (n.awaited != nullptr) after.push_back(find_event(n.awaited).after);
    submitted.push_back(n.child ? launch(ctx, *n.child, join(ctx, std::move(after)))
                                : submit(ctx, n.what, std::move(after)));
  }
  submitted.push_back(start);
  const auto hold = [held = contents.user_objects](context&) { return CUDA_SUCCESS; };
  return submit(ctx, {.run = hold}, std::move(submitted));
}

std::shared_ptr<void> reference_to(CUuserObject handle) {
  std::shared_ptr<void> reference = all_graphs().user_objects[handle].reference.lock();
  if (!reference) die("the user object's last reference is gone");
  return reference;
}

void release(CUuserObject handle, unsigned count) {
  user_object& object = all_graphs().user_objects[handle];
  require(count > 0 && count <= object.count);
  object.count -= count;
  if (object.count == 0) object.held.reset();
}

}  // namespace

CUgraph create_graph() { return publish(std::make_shared<graph>()); }

graph& find_graph(CUgraph handle) {
  require(handle != nullptr);
  return *all_graphs().graphs[handle];
}

void destroy_graph(CUgraph handle) { unpublish(find_graph(handle)); }

std::size_t node_index(CUgraphNode handle) {
  return reinterpret_cast<std::uintptr_t>(handle) & ((1U << index_bits) - 1);
}

CUgraphNode add_node(CUgraph handle, node added, std::span<const CUgraphNode> dependencies) {
  std::vector<node>& nodes = find_graph(handle).nodes;
  for (CUgraphNode earlier : dependencies) {
    require(node_owner(earlier) == handle);
    added.dependencies.push_back(node_index(earlier));
  }
  nodes.push_back(std::move(added));
  return node_handle(handle, nodes.size() - 1);
}

void count_graphs(live_objects& live) {
  for (const auto& [handle, contents] : all_graphs().graphs.objects)
    live.graphs += !contents->nested;
  live.executables = all_graphs().executables.objects.size();
  live.user_objects = all_graphs().user_objects.objects.size();
}

extern "C" {

CUresult cuGraphCreate(CUgraph* out, unsigned flags) {
  return call(__func__, [&] {
    require(out != nullptr && flags == 0);
    *out = create_graph();
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  return call(__func__, [&] {
    require(!find_graph(handle).nested);
    destroy_graph(handle);
  });
}

CUresult cuGraphClone(CUgraph* out, CUgraph source) {
  return call(__func__, [&] { required(out) = publish(clone(source, false)); });
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode* out, size_t* count) {
  return call(__func__, [&] {
    report(out, required(count), find_graph(handle).nodes.size(),
           [&](std::size_t i) { return node_handle(handle, i); });
  });
}

CUresult cuGraphNodeGetType(CUgraphNode handle, CUgraphNodeType* type) {
  return call(__func__, [&] { required(type) = find_node(handle).type; });
}

CUresult cuGraphNodeGetDependencies(CUgraphNode handle, CUgraphNode* out, CUgraphEdgeData* edges,
                                    size_t* count) {
  return call(__func__, [&] {
    require(edges == nullptr || out != nullptr);
    const auto& earlier = find_node(handle).dependencies;
    report(out, required(count), earlier.size(),
           [&](std::size_t i) { return node_handle(node_owner(handle), earlier[i]); });
    if (edges != nullptr) std::fill_n(edges, *count, CUgraphEdgeData{});
  });
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* out, CUgraph parent, const CUgraphNode* dependencies,
                                  size_t count, CUgraph child) {
  return call(__func__, [&] {
    required(out) =
        add_node(parent, {.type = CU_GRAPH_NODE_TYPE_GRAPH, .child = clone(child, true)},
                 {dependencies, count});
  });
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode handle, CUgraph* out) {
  return call(__func__, [&] {
    const auto& child = find_node(handle, CU_GRAPH_NODE_TYPE_GRAPH).child;
    required(out) = child->handle != nullptr ? child->handle : publish(child);
  });
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* out, CUgraph parent, const CUgraphNode* dependencies,
                              size_t count, const CUDA_MEMCPY3D* shape, CUcontext ctx) {
  return call(__func__, [&] {
    usable(ctx);
    required(out) = add_node(parent, copy_node(required(shape)), {dependencies, count});
  });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode handle, CUDA_MEMCPY3D* shape) {
  return call(__func__,
              [&] { required(shape) = find_node(handle, CU_GRAPH_NODE_TYPE_MEMCPY).copy->shape; });
}

CUresult cuGraphMemcpyNodeSetParams(CUgraphNode handle, const CUDA_MEMCPY3D* shape) {
  return call(__func__, [&] {
    replace_work(find_node(handle, CU_GRAPH_NODE_TYPE_MEMCPY), copy_node(required(shape)));
  });
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS* out) {
  return call(__func__, [&] {
    required(out) = parameters_of(*find_node(handle, CU_GRAPH_NODE_TYPE_KERNEL).kernel);
  });
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode handle, const CUDA_KERNEL_NODE_PARAMS* changed) {
  return call(__func__, [&] {
    replace_work(find_node(handle, CU_GRAPH_NODE_TYPE_KERNEL), kernel_node(required(changed)));
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph handle,
                                     unsigned long long /*flags*/) {
  return call(__func__, [&] {
    require(out != nullptr);
    current_context();
    graph& source = find_graph(handle);
    require(source.instance.expired() || !has_memory_nodes(source), CUDA_ERROR_NOT_SUPPORTED);
    const auto contents = deep_copy(source, true);
    source.instance = contents;
    *out = all_graphs().executables.add({contents});
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  return call(__func__, [&] {
    potentially_unsafe();
    // A launch may now hold a user object's last reference.
    finish_unprompted(all_graphs().executables[handle].last_launch);
    all_graphs().executables.objects.erase(handle);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream target) {
  return call(__func__, [&] {
    stream& s = use_uncaptured_stream(target);
    wait_for_room(s);
    executable& exec = all_graphs().executables[handle];
    const ticket start = join(*s.ctx, {stream_position(s), exec.last_launch});
    exec.last_launch = launch(*s.ctx, *exec.contents, start);
    advance(s, exec.last_launch);
  });
}

CUresult cuGraphUpload(CUgraphExec handle, CUstream target) {
  return call(__func__, [&] {
    stream& s = use_uncaptured_stream(target);
    wait_for_room(s);
    executable& exec = all_graphs().executables[handle];
    exec.last_launch = join(*s.ctx, {stream_position(s), exec.last_launch});
    advance(s, exec.last_launch);
  });
}

CUresult cuGraphExecUpdate(CUgraphExec handle, CUgraph source, CUgraphExecUpdateResultInfo* info) {
  return call(__func__, [&] {
    const executable& exec = all_graphs().executables[handle];
    required(info) = check_update(*exec.contents, find_graph(source));
    require(info->result == CU_GRAPH_EXEC_UPDATE_SUCCESS, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    update(*exec.contents, find_graph(source));
    finish_unprompted(exec.last_launch);
  });
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec handle, CUgraphNode original,
                                        const CUDA_MEMCPY3D* shape, CUcontext ctx) {
  return call(__func__, [&] {
    usable(ctx);
    node& target = find_instance(handle, original, CU_GRAPH_NODE_TYPE_MEMCPY);
    node replacement = copy_node(required(shape));
    require(can_replace(*target.copy, *replacement.copy));
    replace_work(target, std::move(replacement));
  });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode original,
                                        const CUDA_KERNEL_NODE_PARAMS* changed) {
  return call(__func__, [&] {
    replace_work(find_instance(handle, original, CU_GRAPH_NODE_TYPE_KERNEL),
                 kernel_node(required(changed)));
  });
}

CUresult cuUserObjectCreate(CUuserObject* out, void* data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  return call(__func__, [&] {
    require(out != nullptr && destroy != nullptr && count > 0 &&
            flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    CUuserObject handle = all_graphs().user_objects.add({});
    const std::shared_ptr<void> reference(handle, [=](void*) {
      post([=] { destroy(data); }, [=] { all_graphs().user_objects.objects.erase(handle); });
    });
    all_graphs().user_objects[handle] = {reference, reference, count};
    *out = handle;
  });
}

CUresult cuUserObjectRetain(CUuserObject handle, unsigned count) {
  return call(__func__, [&] {
    require(count > 0);
    user_object& object = all_graphs().user_objects[handle];
    object.held = reference_to(handle);
    object.count += count;
  });
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  return call(__func__, [&] { release(handle, count); });
}

CUresult cuGraphRetainUserObject(CUgraph handle, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return call(__func__, [&] {
    require(count > 0);
    graph& owner = find_graph(handle);
    std::shared_ptr<void> reference = reference_to(object);
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) release(object, count);
    owner.user_objects.push_back(std::move(reference));
  });
}

CUresult cuGraphReleaseUserObject(CUgraph handle, CUuserObject object, unsigned count) {
  return call(__func__, [&] {
    require(count == 1 && std::erase(find_graph(handle).user_objects, reference_to(object)) == 1);
  });
}

}  // extern "C"
}  // namespace holdfast::sim
