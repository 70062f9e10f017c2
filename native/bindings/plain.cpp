// Reads PyTorch's tensors through their Python attributes, so that nothing links to libtorch.
#include "bindings/plain.hpp"

#include <algorithm>

#include "bindings/storage.hpp"

namespace plait {
namespace {

// Python names the types and dtypes that it has met. They are never freed.
std::vector<PyObject*> tensor_types;
std::vector<std::pair<PyObject*, const DType*>> tensor_dtypes;

struct TensorWords {
  PyObject* data_ptr;
  PyObject* dtype;
  PyObject* is_conj;
  PyObject* is_contiguous;
  PyObject* is_cpu;
  PyObject* is_neg;
  PyObject* is_nested;
  PyObject* shape;
  PyObject* storage_offset;
  PyObject* untyped_storage;
} tensor_words;

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object attribute(PyObject* tensor, PyObject* name) {
  return checked(PyObject_GetAttr(tensor, name));
}

nb::object ask(PyObject* tensor, PyObject* method) {
  return checked(PyObject_CallMethodNoArgs(tensor, method));
}

void register_tensor(nb::handle type, nb::handle torch_dtype, const DType& dtype) {
  if (std::ranges::count(tensor_types, type.ptr()) == 0)
    tensor_types.push_back(type.inc_ref().ptr());
  tensor_dtypes.emplace_back(torch_dtype.inc_ref().ptr(), &dtype);
}

}  // namespace

void Plain::read_tensor(bool writable) {
  if (std::ranges::count(tensor_types, reinterpret_cast<PyObject*>(Py_TYPE(object))) == 0) return;
  try {
    const auto known = std::ranges::find(tensor_dtypes, attribute(object, tensor_words.dtype).ptr(),
                                         &decltype(tensor_dtypes)::value_type::first);
    if (known == tensor_dtypes.end()) return;
    const Scalar scalar = known->second->scalar;
    const bool may_be_conjugate = scalar >= Scalar::complex64;
    if (!attribute(object, tensor_words.is_cpu).is(Py_True) ||
        attribute(object, tensor_words.is_nested).is(Py_True) ||
        !ask(object, tensor_words.is_contiguous).is(Py_True) ||
        ask(object, tensor_words.is_neg).is(Py_True) ||
        (may_be_conjugate && ask(object, tensor_words.is_conj).is(Py_True))) {
      return;
    }
    const nb::object sizes = attribute(object, tensor_words.shape);
    const auto axes = static_cast<size_t>(PyTuple_GET_SIZE(sizes.ptr()));
    if (axes > tensor_extents_.size()) return;
    for (size_t axis = 0; axis < axes; ++axis) {
      count *= tensor_extents_[axis] =
          nb::cast<npy_intp>(nb::handle(PyTuple_GET_ITEM(sizes.ptr(), axis)));
    }
    extents = std::span(tensor_extents_).first(axes);
    if (count == 0) {  // as a rank's share of an uneven call may be; it has no address
      dtype = known->second;
      return;
    }
    data = static_cast<std::byte*>(PyLong_AsVoidPtr(ask(object, tensor_words.data_ptr).ptr()));
    const nb::object storage = ask(object, tensor_words.untyped_storage);
    const size_t end = nb::cast<size_t>(ask(object, tensor_words.storage_offset)) + count;
    if (data != nullptr && storage_holds(storage, end * known->second->item_bytes) &&
        (!writable || storage_is_writable(storage, data))) {
      dtype = known->second;
    }
  } catch (const nb::python_error& error) {
    // A tensor without strides or storage refuses these questions.
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
}

nb::object Plain::owner() const {
  return is_array() ? nb::borrow(object) : ask(object, tensor_words.untyped_storage);
}

void bind_plain(nb::module_& module) {
  const auto word = PyUnicode_InternFromString;
  tensor_words = {word("data_ptr"),       word("dtype"),  word("is_conj"),
                  word("is_contiguous"),  word("is_cpu"), word("is_neg"),
                  word("is_nested"),      word("shape"),  word("storage_offset"),
                  word("untyped_storage")};
  module.def("register_tensor", register_tensor);
}

}  // namespace plait
