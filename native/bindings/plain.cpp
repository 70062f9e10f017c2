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

// The types and dtypes that Python has met. A new one replaces the whole, and none is ever freed,
// so a reader needs no lock.
struct KnownTensors {
  const ExchangeApi* exchange_api = nullptr;
  std::vector<PyObject*> types;
  std::vector<std::pair<PyObject*, const DType*>> dtypes;
};
std::atomic<const KnownTensors*> known_tensors = nullptr;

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

void register_tensor(nb::handle type, const nb::capsule& exchange, nb::handle torch_dtype,
                     const DType& dtype) {
  const auto* api = static_cast<const ExchangeApi*>(exchange.data("dlpack_exchange_api"));
  if (api->major_version != 1 || api->view_of == nullptr) return;
  static nb::ft_mutex mutex;
  const nb::ft_lock_guard lock(mutex);
  const KnownTensors* before = known_tensors;
  auto known = std::make_unique<KnownTensors>(before != nullptr ? *before : KnownTensors{api});
  if (std::ranges::count(known->types, type.ptr()) == 0)
    known->types.push_back(type.inc_ref().ptr());
  known->dtypes.emplace_back(torch_dtype.inc_ref().ptr(), &dtype);
  known_tensors = known.release();
}

}  // namespace

void Plain::read_tensor(bool writable) {
  const KnownTensors* tensors = known_tensors.load(std::memory_order_acquire);
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (tensors == nullptr || std::ranges::count(tensors->types, type) == 0) return;
  nb::dlpack::dltensor view;
  if (tensors->exchange_api->view_of(object, &view) != 0) {  // it has no strides, or no storage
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

  const auto known = std::ranges::find(tensors->dtypes, attribute(object, tensor_words.dtype).ptr(),
                                       &decltype(KnownTensors::dtypes)::value_type::first);
  if (known == tensors->dtypes.end()) return;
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
