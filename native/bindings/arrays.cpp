// NumPy's arrays and dtypes as the engine sees them.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python.hpp"
#include "bindings/results.hpp"
#include "bindings/routes.hpp"

namespace plait {
namespace {

const DType& register_dtype(nb::handle dtype, const std::string& name,
                            std::vector<std::pair<size_t, size_t>> field_ranges) {
  const PyArray_Descr* descr = as_descr(dtype);
  const DType& interned = intern_dtype(name, PyDataType_ELSIZE(descr), std::move(field_ranges));
  const auto number = static_cast<size_t>(descr->type_num);
  // Not every slice holds whole elements of a wider type, which the general path checks.
  if (interned.scalar <= Scalar::complex128 && number < known_dtypes.size()) {
    known_dtypes[number] = &interned;
  }
  return interned;
}

nb::object array_at(uintptr_t address, nb::handle dtype, const std::vector<npy_intp>& shape,
                    std::vector<npy_intp> strides, nb::handle owner) {
  PyArray_Descr* descr = as_descr(dtype);
  if (strides.size() != shape.size()) throw nb::value_error("expected a stride for each axis");
  for (npy_intp& stride : strides) stride *= PyDataType_ELSIZE(descr);
  dtype.inc_ref();
  return based_on(
      owner, PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(shape.size()),
                                  shape.data(), strides.data(), reinterpret_cast<void*>(address),
                                  NPY_ARRAY_WRITEABLE, nullptr));
}

// For a new contiguous array, whose first writes then take one fault for each 2 MiB.
void advise_huge_pages(nb::handle item) {
  if (!PyArray_Check(item.ptr())) throw nb::type_error("expected a NumPy array");
  auto* array = reinterpret_cast<PyArrayObject*>(item.ptr());
  advise_huge_pages_for(
      {static_cast<std::byte*>(PyArray_DATA(array)), static_cast<size_t>(PyArray_NBYTES(array))});
}

// Whether no two arrays reach into the same range of addresses.
bool lie_apart(const nb::tuple& arrays) {
  std::vector<std::pair<const char*, const char*>> ranges;
  for (const nb::handle item : arrays) {
    if (!PyArray_Check(item.ptr())) throw nb::type_error("expected NumPy arrays");
    auto* array = reinterpret_cast<PyArrayObject*>(item.ptr());
    if (PyArray_SIZE(array) == 0) continue;
    auto& [low, high] = ranges.emplace_back(PyArray_BYTES(array), PyArray_BYTES(array));
    for (int i = 0; i < PyArray_NDIM(array); ++i) {
      const npy_intp reach = (PyArray_DIM(array, i) - 1) * PyArray_STRIDE(array, i);
      (reach < 0 ? low : high) += reach;
    }
    high += PyArray_ITEMSIZE(array);
  }
  std::ranges::sort(ranges);
  const auto meet = [](const auto& a, const auto& b) { return a.second > b.first; };
  return std::ranges::adjacent_find(ranges, meet) == ranges.end();
}

}  // namespace

View view_of(nb::handle arrays, const DType& dtype) {
  View view(dtype.fields);
  std::vector<View::Axis> axes;
  for (const nb::handle item : arrays) {
    if (!PyArray_Check(item.ptr())) throw nb::type_error("expected NumPy arrays");
    auto* array = reinterpret_cast<PyArrayObject*>(item.ptr());
    axes.clear();
    for (int i = 0; i < PyArray_NDIM(array); ++i) {
      axes.push_back({static_cast<size_t>(PyArray_DIM(array, i)), PyArray_STRIDE(array, i)});
    }
    view.append(static_cast<std::byte*>(PyArray_DATA(array)), PyArray_ITEMSIZE(array), axes);
  }
  return view;
}

void bind_arrays(nb::module_& module) {
  nb::class_<DType>(module, "DType")
      .def_prop_ro("precision",
                   [](const DType& dtype) { return static_cast<int>(precision_of(dtype)); })
      .def("reduces_with",
           [](const DType& dtype, uint8_t op) { return dtype.reducers.at(op) != nullptr; });
  module.def("register_dtype", register_dtype, nb::rv_policy::reference);
  module.def("array_at", array_at);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("lie_apart", lie_apart);
}

}  // namespace plait
