#include "bindings/delivery.hpp"

#include <nanobind/stl/optional.h>

#include "bindings/pickles.hpp"

namespace plait {
namespace {

PyTypeObject* status_type;

// None for a hash of no scalar's name. These are never freed.
nb::handle numpy_dtype(uint32_t hash) {
  static std::array<Lazy<PyObject>, static_cast<size_t>(Scalar::complex256) + 1> known;
  const auto index = static_cast<size_t>(scalar_with_hash(hash));
  if (index >= known.size()) return Py_None;
  return known[index].get([&] {
    const std::string name(scalar_names[index]);
    return nb::module_::import_("plait.calls.dtypes")
        .attr("named_dtype")(name.c_str(), 0)
        .release()
        .ptr();
  });
}

nb::object new_status() {
  static Lazy<PyObject> type;
  return nb::inst_alloc_zero(type.get([] {
    return nb::getattr(nb::module_::import_("plait.runtime.request"), "Status").release().ptr();
  }));
}

// Another thread that waits for the same call may have come first, while Python made `value`.
const nb::object& keep_first(nb::object& kept, nb::object value) {
  if (!kept.is_valid()) kept = std::move(value);
  return kept;
}

uint32_t source_of(const MessageOp& operation) {
  const uint32_t named = operation.call().root;
  return named != any_rank ? named : operation.communicator().rank_of(*operation.peer());
}

bool is_object(const MessageStatus& status) {
  return status.dtype == static_cast<uint32_t>(pickle_dtype().name.hash);
}

std::optional<uint64_t> count_of(const MessageStatus& status) {
  if (is_object(status)) return std::nullopt;
  if (status.item_bytes > 0) return status.nbytes / status.item_bytes;
  const nb::handle dtype = numpy_dtype(status.dtype);
  if (dtype.is_none()) return std::nullopt;
  return status.nbytes / PyDataType_ELSIZE(as_descr(dtype));
}

}  // namespace

MessageStatus* as_status(PyObject* object) {
  return PyObject_TypeCheck(object, status_type) && nb::inst_ready(object)
             ? nb::inst_ptr<MessageStatus>(object)
             : nullptr;
}

nb::object Delivery::status(const MessageOp& operation) {
  if (!status_.is_valid()) keep_first(status_, new_status());
  const Envelope& envelope = operation.envelope();
  const DType* dtype = operation.call().dtype;
  *nb::inst_ptr<MessageStatus>(status_) = {
      source_of(operation),
      envelope.tag,
      envelope.message_bytes,
      envelope.dtype,
      dtype != &any_dtype() ? dtype->item_bytes : 0,
      operation.request().claims ? std::optional(envelope.number) : std::nullopt};
  return status_;
}

nb::object Delivery::array(MessageOp& operation) {
  if (array_.is_valid()) return array_;
  if (!dtype_.is_valid()) {
    keep_first(dtype_,
               operation.call().dtype == &any_dtype()
                   ? nb::borrow(numpy_dtype(operation.envelope().dtype))
                   : nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8))));
  }
  const npy_intp count = static_cast<npy_intp>(operation.envelope().message_bytes) /
                         std::max<npy_intp>(PyDataType_ELSIZE(as_descr(dtype_)), 1);
  auto memory = std::make_unique<Workspace>();
  const nb::capsule owner(memory.get(),
                          [](void* held) noexcept { delete static_cast<Workspace*>(held); });
  Workspace& held = *memory.release();
  nb::object made = based_on(
      owner, PyArray_NewFromDescr(&PyArray_Type, as_descr(dtype_.inc_ref()), 1, &count, nullptr,
                                  operation.allocated().data(), NPY_ARRAY_WRITEABLE, nullptr));
  held = std::move(operation.allocated());
  return keep_first(array_, std::move(made));
}

nb::object Delivery::result(MessageOp& operation) {
  if (result_.is_valid()) return result_;
  if (operation.call().kind == Kind::probe) return result_ = status(operation);
  if (status_.is_valid()) status(operation);
  if (!operation.request().allocates) return result_ = nb::int_(source_of(operation));
  if (operation.call().dtype != &pickle_dtype()) return result_ = array(operation);
  const size_t bytes = operation.envelope().message_bytes;
  if (bytes == 0) return result_ = nb::none();  // only a loose receive takes such a message
  if (!array_.is_valid()) {
    const std::span<const std::byte> message(operation.allocated().data(), bytes);
    if (is_short_pickle(message)) return keep_first(result_, unpickle(message));
  }
  return keep_first(result_, decode_object(array(operation)));
}

void bind_delivery(nb::module_& module) {
  using Self = MessageStatus;
  const auto type =
      nb::class_<Self>(module, "Status")
          .def(nb::init<>())
          .def_rw("source", &Self::source)
          .def_rw("tag", &Self::tag)
          .def_rw("nbytes", &Self::nbytes)
          .def_prop_ro("count", count_of)
          .def_prop_ro("dtype", [](const Self& self) { return numpy_dtype(self.dtype); })
          .def_prop_ro("is_object", is_object)
          .def_ro("_claimed", &Self::claimed)
          .def("__repr__", [](const Self& self) {
            return nb::str("<plait.Status: {} bytes from rank {}, tag {}>")
                .format(self.nbytes, self.source, self.tag);
          });
  status_type = reinterpret_cast<PyTypeObject*>(type.ptr());
}

}  // namespace plait
