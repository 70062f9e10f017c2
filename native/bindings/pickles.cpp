#include "bindings/pickles.hpp"

namespace plait {
namespace {

// A shorter buffer is copied into the pickle, which costs less than keeping track of it.
constexpr Py_ssize_t out_of_band_from_bytes = Py_ssize_t{32} << 10;

// None of it is ever freed.
struct Pickle {
  nb::handle dumps;
  nb::handle loads;
  nb::handle protocol;
  nb::handle keywords;
} pickle;

// Pickle's `buffer_callback`: true keeps the buffer in band.
PyObject* set_aside(PyObject* buffers, PyObject* buffer) {
  const Py_buffer* view = PyPickleBuffer_GetBuffer(buffer);
  if (view == nullptr) return nullptr;
  if (view->len < out_of_band_from_bytes) Py_RETURN_TRUE;
  if (PyList_Append(buffers, buffer) != 0) return nullptr;
  Py_RETURN_FALSE;
}

}  // namespace

nb::object encode_object(nb::handle object) {
  static PyMethodDef definition{"set_aside", set_aside, METH_O, nullptr};
  // It is taken out while in use, since pickling may run Python, and so come back here.
  // Without a GIL none is kept: threads would fight over it.
  static PyObject* spare = nullptr;
  nb::object callback = spare != nullptr ? nb::steal(std::exchange(spare, nullptr))
                                         : checked(PyCFunction_New(&definition, nb::list().ptr()));
  const std::array arguments{object.ptr(), pickle.protocol.ptr(), callback.ptr()};
  nb::object pickled =
      checked(PyObject_Vectorcall(pickle.dumps.ptr(), arguments.data(), 2, pickle.keywords.ptr()));
  const nb::handle buffers = PyCFunction_GET_SELF(callback.ptr());
  if (PyList_GET_SIZE(buffers.ptr()) > 0)
    return nb::module_::import_("plait.calls.pickles").attr("lay_out")(pickled, buffers);
  if (has_gil && spare == nullptr) spare = callback.release().ptr();
  return pickled;
}

nb::object try_encoding(nb::handle object) {
  try {
    return encode_object(object);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

nb::object unpickle(std::span<const std::byte> bare) {
  const nb::bytes copy(bare.data(), bare.size());
  return checked(PyObject_CallOneArg(pickle.loads.ptr(), copy.ptr()));
}

nb::object decode_object(nb::handle array) {
  return nb::module_::import_("plait.calls.pickles").attr("decode")(array);
}

void bind_pickles(nb::module_& module) {
  const nb::module_ python = nb::module_::import_("_pickle");
  pickle = {nb::getattr(python, "dumps").release(), nb::getattr(python, "loads").release(),
            nb::int_(5).release(),
            nb::make_tuple(nb::steal(PyUnicode_InternFromString("buffer_callback"))).release()};
  module.def("encode_object", encode_object, nb::arg("object").none());
  module.attr("PICKLE") = nb::cast(&pickle_dtype(), nb::rv_policy::reference);
  module.attr("ANY_DTYPE") = nb::cast(&any_dtype(), nb::rv_policy::reference);
}

}  // namespace plait
