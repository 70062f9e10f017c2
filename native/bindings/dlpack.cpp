// Opens DLPack capsules. NumPy's own reader refuses bfloat16, and in 2.0 is always read-only.
#include <nanobind/ndarray.h>

#include "bindings/python.hpp"

namespace plait {
namespace {

template <class Array>
nb::tuple describe_capsule(const Array& array, bool writable) {
  nb::list shape;
  nb::list strides;
  for (size_t axis = 0; axis < array.ndim(); ++axis) {
    shape.append(array.shape(axis));
    strides.append(array.stride(axis));
  }
  const nb::capsule owner(new Array(array),
                          [](void* held) noexcept { delete static_cast<Array*>(held); });
  const nb::dlpack::dtype type = array.dtype();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(array.data()),
                        nb::make_tuple(type.code, type.bits, type.lanes), shape, strides, writable,
                        owner);
}

nb::tuple open_capsule(nb::handle capsule) {
  if (nb::ndarray<nb::device::cpu> array; nb::try_cast(capsule, array, false)) {
    return describe_capsule(array, true);
  }
  if (nb::ndarray<nb::device::cpu, nb::ro> array; nb::try_cast(capsule, array, false)) {
    return describe_capsule(array, false);
  }
  throw nb::value_error("its memory is not the CPU's");
}

}  // namespace

void bind_dlpack(nb::module_& module) { module.def("open_capsule", open_capsule); }

}  // namespace plait
