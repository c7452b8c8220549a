#include "device_allocator.hpp"

#include <array>
#include <cstdint>

#include "request.hpp"

namespace holdfast::cupy {
namespace {

struct device_state {
  framework::device_memory* memory = nullptr;
  bool is_ready = false;  // It is open, and the first-use handler has seen it.
};

// None of these is ever released, because arrays may be made and freed during shutdown.
std::array<device_state, 256> devices;
PyObject* first_use_handler = nullptr;
PyObject* unowned_memory_type = nullptr;
PyObject* memory_pointer_type = nullptr;
std::intptr_t (*current_stream)(int device) = nullptr;

device_state& state_of(int device) { return devices.at(static_cast<std::size_t>(device)); }

void free_block(framework::device_memory& memory, void* begin) {
  framework::block freed;
  memory.free(begin, freed);
}

// The collector never finalizes a capsule, so the block outlasts every finalizer of a dead cycle.
reference owner_of(framework::device_memory& memory, void* begin) {
  PyObject* const owner = PyCapsule_New(begin, nullptr, [](PyObject* self) {
    free_block(*static_cast<framework::device_memory*>(PyCapsule_GetContext(self)),
               PyCapsule_GetPointer(self, nullptr));
  });
  if (owner == nullptr) {
    free_block(memory, begin);
    throw python_error();
  }
  PyCapsule_SetContext(owner, &memory);
  return reference(owner);
}

void* take_block(framework::device_memory& memory, int device, std::size_t size) {
  const std::intptr_t handle = current_stream(device);
  if (handle == -1 && PyErr_Occurred() != nullptr) throw python_error();
  auto* const stream = reinterpret_cast<holdfast_stream>(handle);
  if (void* const reused = memory.reuse(stream, size, framework::no_pool)) return reused;
  return allocate_or_raise(
      size, [&] { return memory.allocate(stream, size, framework::no_pool); },
      [&] { return memory.stats().used_bytes; });
}

}  // namespace

void load_device_allocator() {
  unowned_memory_type = import_from("cupy.cuda", "UnownedMemory").release();
  memory_pointer_type = import_from("cupy.cuda", "MemoryPointer").release();
  // Cython names the capsule of an exported function after its signature.
  constexpr const char* signature = "intptr_t (int)";
  const reference exported = import_from("cupy_backends.cuda.stream", "__pyx_capi__");
  PyObject* const capsule = PyDict_GetItemString(exported.get(), "get_stream_ptr");
  if (PyCapsule_IsValid(capsule, signature) == 0) {
    PyErr_SetString(
        PyExc_ImportError,
        "holdfast: this release of CuPy does not export `intptr_t get_stream_ptr(int)`; "
        "CuPy 14.2 is known to work");
    throw python_error();
  }
  current_stream =
      reinterpret_cast<decltype(current_stream)>(PyCapsule_GetPointer(capsule, signature));
}

reference allocate_on_device(std::size_t size) {
  const int device = library().current_device();
  void* begin = nullptr;
  reference owner;
  if (size == 0) {
    owner = none();
  } else {
    framework::device_memory& memory = open_device(device);
    begin = take_block(memory, device, size);
    owner = owner_of(memory, begin);
  }
  const reference wrapped =
      call(unowned_memory_type, checked(PyLong_FromVoidPtr(begin)),
           checked(PyLong_FromSize_t(size)), owner, checked(PyLong_FromLong(device)));
  return call(memory_pointer_type, wrapped, checked(PyLong_FromLong(0)));
}

framework::device_memory& open_device(int device) {
  device_state& state = state_of(device);
  if (!state.is_ready) [[unlikely]] {
    framework::device_memory* opened = nullptr;
    without_gil([&] {
      library().expect_plain_peer_copies();
      opened = &library().open(device);
    });
    state.memory = opened;
    if (first_use_handler != nullptr) call(first_use_handler, checked(PyLong_FromLong(device)));
    state.is_ready = true;
  }
  return *state.memory;
}

void set_first_use_handler(PyObject* function) {
  const reference earlier(first_use_handler);
  first_use_handler = Py_NewRef(function);
  for (device_state& state : devices) state.is_ready = false;
}

void end_stream(int device, holdfast_stream stream) {
  if (framework::device_memory* const memory = state_of(device).memory) {
    without_gil([&] { memory->end_stream(stream); });
  }
}

}  // namespace holdfast::cupy
