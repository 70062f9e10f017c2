// Reads PyTorch's tensors through DLPack and their Python attributes: nothing links to libtorch.
#include "bindings/plain.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <utility>

#include "bindings/storage.hpp"

namespace plait {
namespace {

// The start of DLPack's `DLPackExchangeAPI`, as every version 1 has it.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_version;
  std::array<void (*)(), 3> owning_conversions;
  int (*view_of)(void* tensor, nb::dlpack::dltensor* view);
};
const ExchangeApi* exchange_api;

// Python names the types and dtypes that it has met. They are never freed.
std::vector<PyObject*> tensor_types;
std::vector<std::pair<PyObject*, const DType*>> tensor_dtypes;

struct TensorWords {
  PyObject* dtype;
  PyObject* is_conj;
  PyObject* is_neg;
  PyObject* storage_offset;
  PyObject* untyped_storage;
} tensor_words;

nb::object attribute(PyObject* tensor, PyObject* name) {
  return checked(PyObject_GetAttr(tensor, name));
}

nb::object ask(PyObject* tensor, PyObject* method) {
  return checked(PyObject_CallMethodNoArgs(tensor, method));
}

void register_tensor(nb::handle type, const nb::capsule& exchange, nb::handle torch_dtype,
                     const DType& dtype) {
  exchange_api = static_cast<const ExchangeApi*>(exchange.data("dlpack_exchange_api"));
  if (exchange_api->major_version != 1 || exchange_api->view_of == nullptr) return;
  if (std::ranges::count(tensor_types, type.ptr()) == 0)
    tensor_types.push_back(type.inc_ref().ptr());
  tensor_dtypes.emplace_back(torch_dtype.inc_ref().ptr(), &dtype);
}

}  // namespace

void Plain::read_tensor(bool writable) {
  if (std::ranges::count(tensor_types, reinterpret_cast<PyObject*>(Py_TYPE(object))) == 0) return;
  nb::dlpack::dltensor view;
  if (exchange_api->view_of(object, &view) != 0) {  // it has no strides, or no storage
    PyErr_Clear();
    return;
  }
  const auto axes = static_cast<size_t>(view.ndim);
  if (view.device.device_type != nb::device::cpu::value || axes > tensor_extents_.size()) return;
  bool is_contiguous = true;
  for (size_t axis = axes; axis-- > 0;) {
    is_contiguous &= view.shape[axis] == 1 || std::cmp_equal(view.strides[axis], count);
    count *= tensor_extents_[axis] = view.shape[axis];
  }
  extents = std::span(tensor_extents_).first(axes);

  const auto known = std::ranges::find(tensor_dtypes, attribute(object, tensor_words.dtype).ptr(),
                                       &decltype(tensor_dtypes)::value_type::first);
  if (known == tensor_dtypes.end()) return;
  if (count == 0) {  // as a rank's share of an uneven call may be; it has no address
    dtype = known->second;
    return;
  }
  const bool may_be_conjugate = known->second->scalar >= Scalar::complex64;
  if (!is_contiguous || view.data == nullptr || ask(object, tensor_words.is_neg).is(Py_True) ||
      (may_be_conjugate && ask(object, tensor_words.is_conj).is(Py_True))) {
    return;
  }
  data = static_cast<std::byte*>(view.data) + view.byte_offset;
  const nb::object storage = ask(object, tensor_words.untyped_storage);
  const size_t end = nb::cast<size_t>(ask(object, tensor_words.storage_offset)) + count;
  if (storage_holds(storage, end * known->second->item_bytes) &&
      (!writable || storage_is_writable(storage, data))) {
    dtype = known->second;
  }
}

nb::object Plain::owner() const {
  return is_array() ? nb::borrow(object) : ask(object, tensor_words.untyped_storage);
}

void bind_plain(nb::module_& module) {
  const auto word = PyUnicode_InternFromString;
  tensor_words = {word("dtype"), word("is_conj"), word("is_neg"), word("storage_offset"),
                  word("untyped_storage")};
  module.def("register_tensor", register_tensor);
}

}  // namespace plait
