#include "bindings/results.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <optional>

#include "bindings/shared_arrays.hpp"
#include "system/system.hpp"

namespace plait {
namespace {

constexpr size_t least_advised_bytes = 2 * huge_page_bytes;

size_t bytes_of(const Plain& model, std::span<const npy_intp> extents) {
  size_t bytes = model.dtype->item_bytes;
  for (const npy_intp extent : extents) bytes *= extent;
  return bytes;
}

PyObject* new_array(const Plain& model, std::span<npy_intp> extents) {
  std::optional<SharedAllocation> shared;
  if (wants_shared_result(model.data, bytes_of(model, extents))) shared.emplace();
  PyArray_Descr* dtype = PyArray_DESCR(model.array());
  Py_INCREF(dtype);
  return PyArray_Empty(static_cast<int>(extents.size()), extents.data(), dtype, 0);
}

PyObject* new_tensor(const Plain& model, std::span<npy_intp> extents) {
  static Lazy<PyObject> word;
  PyObject* new_empty = word.get([] { return PyUnicode_InternFromString("new_empty"); });
  const nb::object shape =
      nb::steal(PyArray_IntTupleFromIntp(static_cast<int>(extents.size()), extents.data()));
  if (!shape.is_valid()) return nullptr;
  nb::object made = nb::steal(PyObject_CallMethodOneArg(model.object, new_empty, shape.ptr()));
  if (!made.is_valid()) return nullptr;

  if (bytes_of(model, extents) >= least_advised_bytes) {
    const Plain tensor(made.ptr(), false);
    if (tensor.dtype != nullptr) advise_huge_pages_for(tensor.bytes());
  }
  return made.release().ptr();
}

}  // namespace

void advise_huge_pages_for(std::span<std::byte> result) {
  if (result.size() < least_advised_bytes) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(result.data()) % huge_page_bytes;
  madvise(result.data() + skipped, (result.size() - skipped) / huge_page_bytes * huge_page_bytes,
          MADV_HUGEPAGE);
}

nb::object new_result(const Plain& input, ResultShape shape) {
  const auto row = shape.is_stack ? input.extents : input.row_extents();
  std::array<npy_intp, NPY_MAXDIMS + 1> all;  // NumPy refuses one axis too many
  all[0] = static_cast<npy_intp>(shape.rows);
  std::ranges::copy(row, all.begin() + 1);
  const auto extents = std::span(all).first(row.size() + 1);
  PyObject* made = input.is_array() ? new_array(input, extents) : new_tensor(input, extents);
  if (made == nullptr) PyErr_Clear();
  return nb::steal(made);
}

}  // namespace plait
