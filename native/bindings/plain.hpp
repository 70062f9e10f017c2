// An argument that the fast path can take as it is: a contiguous NumPy array or CPU tensor.
#pragma once

#include "bindings/python.hpp"

namespace plait {

struct Plain {
  PyObject* object;
  const DType* dtype = nullptr;  // null if the object is not plain
  std::byte* data = nullptr;
  size_t count = 1;
  std::span<const npy_intp> extents;

  [[gnu::always_inline]] Plain(PyObject* given, bool writable) : object(given) {
    if (!is_array()) {
      read_tensor(writable);
      return;
    }
    if (!PyArray_CHKFLAGS(array(), NPY_ARRAY_C_CONTIGUOUS | (writable ? NPY_ARRAY_WRITEABLE : 0))) {
      return;
    }
    dtype = known_dtype(array());
    data = static_cast<std::byte*>(PyArray_DATA(array()));
    extents = {PyArray_DIMS(array()), static_cast<size_t>(PyArray_NDIM(array()))};
    for (const npy_intp extent : extents) count *= extent;
  }
  Plain(const Plain&) = delete;
  Plain& operator=(const Plain&) = delete;

  [[nodiscard]] bool is_array() const { return PyArray_CheckExact(object); }
  [[nodiscard]] PyArrayObject* array() const { return reinterpret_cast<PyArrayObject*>(object); }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data, count * dtype->item_bytes}; }
  [[nodiscard]] bool overlaps(const Plain& other) const {
    return data < other.data + other.bytes().size() && other.data < data + bytes().size();
  }
  // The length of axis 0. A scalar is one row.
  [[nodiscard]] size_t rows() const { return extents.empty() ? 1 : extents.front(); }
  [[nodiscard]] std::span<const npy_intp> row_extents() const {
    return extents.empty() ? extents : extents.subspan(1);
  }
  [[nodiscard]] size_t row_count() const {
    size_t elements = 1;
    for (const npy_intp extent : row_extents()) elements *= extent;
    return elements;
  }
  [[nodiscard]] ArrayShape shape() const { return ArrayShape(extents); }
  // What keeps `data` alive. A tensor can be pointed at another storage while a call runs.
  [[nodiscard]] nb::object owner() const;

 private:
  void read_tensor(bool writable);

  std::array<npy_intp, 8> tensor_extents_;
};

}  // namespace plait
