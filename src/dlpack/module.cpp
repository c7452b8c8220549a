// holdfast._dlpack makes DLPack capsules. Their consumers call back from any thread, with or
// without the GIL and even after the interpreter's end, which ctypes could not survive.
#include <Python.h>

#include <array>
#include <cstdint>
#include <new>

namespace {

constexpr const char* unconsumed = "dltensor";

/// DLPack's `DLManagedTensor` for a row of bytes on a CUDA device, and then its one extent.
struct managed_bytes {
  void* data = nullptr;
  std::int32_t device_type = 2;  // kDLCUDA
  std::int32_t device = 0;
  std::int32_t dimensions = 1;
  std::uint8_t type_code = 1;  // kDLUInt
  std::uint8_t bits = 8;
  std::uint16_t lanes = 1;
  std::int64_t* shape = &size;
  std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
  PyObject* owner = nullptr;
  void (*deleter)(managed_bytes*) = release;
  std::int64_t size = 0;

  static void release(managed_bytes* self) {
    if (Py_IsInitialized() != 0) {
      const PyGILState_STATE before = PyGILState_Ensure();
      Py_DECREF(self->owner);
      PyGILState_Release(before);
    }
    delete self;
  }
};

// A consumer renames the capsule, and calls the deleter itself.
void release_if_unconsumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, unconsumed) == 0) return;
  managed_bytes::release(static_cast<managed_bytes*>(PyCapsule_GetPointer(capsule, unconsumed)));
}

PyObject* capsule(PyObject* /*module*/, PyObject* arguments) {
  PyObject* owner = nullptr;
  unsigned long long address = 0;
  long long size = 0;
  int device = 0;
  if (PyArg_ParseTuple(arguments, "OKLi", &owner, &address, &size, &device) == 0) return nullptr;
  auto* const tensor = new (std::nothrow) managed_bytes{
      .data = reinterpret_cast<void*>(address), .device = device, .owner = owner, .size = size};
  if (tensor == nullptr) return PyErr_NoMemory();
  Py_INCREF(owner);
  PyObject* const made = PyCapsule_New(tensor, unconsumed, release_if_unconsumed);
  if (made == nullptr) managed_bytes::release(tensor);
  return made;
}

std::array<PyMethodDef, 2> functions{{{"capsule", capsule, METH_VARARGS, nullptr}, {}}};

PyModuleDef definition{PyModuleDef_HEAD_INIT,
                       "holdfast._dlpack",
                       nullptr,
                       -1,
                       functions.data(),
                       nullptr,
                       nullptr,
                       nullptr,
                       nullptr};

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python chooses the name
PyMODINIT_FUNC PyInit__dlpack() { return PyModule_Create(&definition); }
