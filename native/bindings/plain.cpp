// Reads PyTorch's tensors through their Python attributes, so that nothing links to libtorch.
#include "bindings/plain.hpp"

#include <algorithm>

namespace plait {
namespace {

// Python names the types and dtypes that it has met. They are kept for good.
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
  PyObject* numel;
  PyObject* shape;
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

void Plain::read_tensor() {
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
    count = nb::cast<size_t>(ask(object, tensor_words.numel));
    data = static_cast<std::byte*>(PyLong_AsVoidPtr(ask(object, tensor_words.data_ptr).ptr()));
    if (data != nullptr) dtype = known->second;
  } catch (const nb::python_error& error) {
    // A tensor without strides or storage refuses these questions.
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
}

npy_intp Plain::tensor_rows() const {
  const nb::object shape = attribute(object, tensor_words.shape);
  return nb::len(shape) > 0 ? nb::cast<npy_intp>(nb::handle(PyTuple_GetItem(shape.ptr(), 0))) : -1;
}

nb::object Plain::owner() const {
  return is_array() ? nb::borrow(object) : ask(object, tensor_words.untyped_storage);
}

void bind_plain(nb::module_& module) {
  const auto word = PyUnicode_InternFromString;
  tensor_words = {word("data_ptr"),       word("dtype"),  word("is_conj"),
                  word("is_contiguous"),  word("is_cpu"), word("is_neg"),
                  word("is_nested"),      word("numel"),  word("shape"),
                  word("untyped_storage")};
  module.def("register_tensor", register_tensor);
}

}  // namespace plait
