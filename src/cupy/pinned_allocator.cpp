#include "pinned_allocator.hpp"

#include <structmember.h>

#include <array>
#include <new>
#include <stdexcept>

#include <holdfast/driver/error.hpp>

#include "request.hpp"

namespace holdfast::cupy {
namespace {

constexpr std::size_t alignment = 512;

/// Owns a block, and has the two attributes that CuPy reads from a `PinnedMemory`.
struct pinned_block {
  PyObject head;
  holdfast_resource* resource;
  std::size_t ptr;
  std::size_t size;
};

PyObject* pinned_block_type = nullptr;
PyObject* pinned_pointer_type = nullptr;

void destroy_pinned_block(PyObject* self) {
  const pinned_block block = *reinterpret_cast<pinned_block*>(self);
  PyObject_Free(self);
  Py_DECREF(pinned_block_type);
  if (block.ptr == 0) return;
  without_gil([&] {
    holdfast_deallocate_sync(block.resource, reinterpret_cast<void*>(block.ptr), block.size);
  });
}

class no_pinned_memory : public std::bad_alloc {
 public:
  const char* what() const noexcept override { return holdfast_last_error(); }
};

void throw_on_failure(holdfast_status status) {
  if (status == HOLDFAST_OK) return;
  if (status == HOLDFAST_OUT_OF_MEMORY) throw no_pinned_memory();
  if (status != HOLDFAST_DRIVER_ERROR) throw std::runtime_error(holdfast_last_error());
  constexpr std::string_view prefix = "holdfast: ";  // `error` adds it again.
  std::string message = holdfast_last_error();
  if (message.starts_with(prefix)) message.erase(0, prefix.size());
  throw error(static_cast<CUresult>(holdfast_last_driver_error()), message);
}

void* take_pinned(holdfast_resource*& resource, std::size_t size) {
  return allocate_or_raise(
      size,
      [&] {
        resource = library().pinned(library().current_device());
        void* begin = nullptr;
        throw_on_failure(holdfast_allocate_sync(resource, size, alignment, &begin));
        return begin;
      },
      [&] {
        holdfast_statistics now{};
        holdfast_stats(resource, &now);
        return now.used_bytes;
      });
}

}  // namespace

void load_pinned_allocator() {
  static std::array<PyMemberDef, 3> members{{
      {"ptr", T_ULONG, offsetof(pinned_block, ptr), READONLY, nullptr},
      {"size", T_ULONG, offsetof(pinned_block, size), READONLY, nullptr},
      {},
  }};
  std::array<PyType_Slot, 3> slots{{
      {Py_tp_dealloc, reinterpret_cast<void*>(destroy_pinned_block)},
      {Py_tp_members, members.data()},
      {},
  }};
  PyType_Spec spec{"holdfast._cupy.PinnedBlock", sizeof(pinned_block), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  pinned_block_type = checked(PyType_FromSpec(&spec)).release();
  pinned_pointer_type = import_from("cupy.cuda", "PinnedMemoryPointer").release();
}

reference allocate_pinned(std::size_t size) {
  const reference owner =
      checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(pinned_block_type), 0));
  auto& block = *reinterpret_cast<pinned_block*>(owner.get());
  block.size = size;
  if (size != 0) block.ptr = reinterpret_cast<std::size_t>(take_pinned(block.resource, size));
  return call(pinned_pointer_type, owner, checked(PyLong_FromLong(0)));
}

}  // namespace holdfast::cupy
