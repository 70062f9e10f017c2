#include "bindings/shared_arrays.hpp"

#include <cstdlib>
#include <cstring>

#include "memory/shared_heap.hpp"

namespace plait {
namespace {

// No message of a shorter array would be sent zero-copy.
constexpr size_t least_shared_bytes = 4096;
// A shorter one would cost more in page faults than it gains.
constexpr size_t least_shared_result_bytes = size_t{4} << 20;

// `context` points at whether the array is scratch.
void* allocate_shared(void* context, size_t bytes) {
  if (bytes < least_shared_bytes) return nullptr;
  return SharedHeap::instance().allocate(bytes, *static_cast<bool*>(context));
}

void* heap_malloc(void* context, size_t bytes) {
  void* data = allocate_shared(context, bytes);
  return data != nullptr ? data : std::malloc(bytes);
}

void* heap_calloc(void* context, size_t count, size_t item_bytes) {
  size_t bytes = 0;
  void* data =
      __builtin_mul_overflow(count, item_bytes, &bytes) ? nullptr : allocate_shared(context, bytes);
  return data != nullptr ? data : std::calloc(count, item_bytes);
}

void heap_free(void* /*context*/, void* data, size_t /*bytes*/) {
  if (!SharedHeap::instance().free(data)) std::free(data);
}

void* heap_realloc(void* context, void* data, size_t bytes) {
  const size_t old_bytes = SharedHeap::instance().size_of(data);
  if (old_bytes == 0) return std::realloc(data, bytes);
  void* moved = heap_malloc(context, bytes);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, data, std::min(bytes, old_bytes));
  heap_free(context, data, old_bytes);
  return moved;
}

// Never freed.
template <bool IsScratch>
PyObject* shared_handler() {
  static bool is_scratch = IsScratch;
  static PyDataMem_Handler handler{
      "plait_shared", 1, {&is_scratch, heap_malloc, heap_calloc, heap_realloc, heap_free}};
  static Lazy<PyObject> capsule;
  return capsule.get([] { return PyCapsule_New(&handler, "mem_handler", nullptr); });
}

}  // namespace

SharedAllocation::SharedAllocation(bool is_scratch)
    : previous_(checked(
          PyDataMem_SetHandler(is_scratch ? shared_handler<true>() : shared_handler<false>()))) {}

SharedAllocation::~SharedAllocation() {
  const nb::error_scope pending_error;
  Py_XDECREF(PyDataMem_SetHandler(previous_.ptr()));
}

bool wants_shared_result(const void* input, size_t bytes) {
  return bytes >= least_shared_result_bytes &&
         SharedHeap::instance().offset_of(static_cast<const std::byte*>(input), 1).has_value();
}

void bind_shared_arrays(nb::module_& module) {
  module.def(
      "make_shared",
      [](const nb::callable& make, bool is_scratch) {
        const SharedAllocation allocation(is_scratch);
        return make();
      },
      nb::arg("make"), nb::arg("is_scratch") = false);
  module.def("wants_shared_result", [](nb::handle input, size_t bytes) {
    if (!PyArray_Check(input.ptr())) throw nb::type_error("expected a NumPy array");
    return wants_shared_result(PyArray_DATA(reinterpret_cast<PyArrayObject*>(input.ptr())), bytes);
  });
}

}  // namespace plait
