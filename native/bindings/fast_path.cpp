// A method of Group that runs the plain case without any Python: contiguous arrays, and a program
// that has been routed. Any other call, and every mistake, goes to the Python function that it
// wraps, which defines the behaviour.
#include "bindings/class_slot.hpp"
#include "bindings/fast_calls.hpp"
#include "bindings/fast_messages.hpp"
#include "bindings/native_method.hpp"
#include "bindings/objects.hpp"

namespace plait {
namespace {

enum class Form : uint8_t { arrays, objects, sendrecv };

struct FastPath {
  MethodHead head;
  Kind kind;
  Form form;
  ClassSlot communicator;

  [[nodiscard]] nb::object attempt(std::span<PyObject* const> positional, PyObject* keywords) const;
  static void raise(PyObject* /*group*/, nb::python_error& error) { error.restore(); }
};

nb::object FastPath::attempt(std::span<PyObject* const> positional, PyObject* keywords) const {
  PyObject* handle = communicator.borrow_from(positional[0]);
  if (handle == nullptr) return {};
  const ObjectLock lock(handle);
  const Callee callee{positional[0], handle, *nb::inst_ptr<PythonCommunicator>(handle)};
  const Arguments arguments{positional.subspan(1), keywords};
  if (form == Form::sendrecv) return try_sendrecv(callee, arguments);
  if (is_point_to_point(kind)) return try_message(callee, kind, form == Form::objects, arguments);
  if (form == Form::objects) return try_objects(callee, kind, arguments);

  Options options{.timeout = callee.owner.timeout()};
  const auto read = [&](PyObject* name, PyObject* value) {
    return read_option(kind, callee.communicator(), name, value, options);
  };
  if (arguments.positional.size() != (kind == Kind::barrier ? 0 : 1) ||
      !arguments.read_keywords(read)) {
    return {};
  }
  if (kind == Kind::barrier) return try_barrier(callee, options);
  return try_collective(callee, kind, positional[1], options);
}

PyObject* set_name(PyObject* self, PyObject* arguments) {
  PyObject* owner = nullptr;
  PyObject* name = nullptr;
  if (PyArg_ParseTuple(arguments, "O!O", &PyType_Type, &owner, &name) == 0) return nullptr;
  try {
    reinterpret_cast<FastPath*>(self)->communicator = {owner, "_communicator"};
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_TypeError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

}  // namespace

void bind_fast_path(nb::module_& module) {
  intern_words();
  static std::array methods{PyMethodDef{"__set_name__", set_name, METH_VARARGS, nullptr},
                            PyMethodDef{}};
  PyTypeObject* type = make_method_type("plait._engine.FastPath", sizeof(FastPath), methods.data());
  module.def(
      "fast_path",
      [type](uint8_t kind, nb::handle general, uint8_t form) {
        return make_method(type, general, FastPath{.kind = Kind{kind}, .form = Form{form}});
      },
      nb::arg("kind"), nb::arg("general"), nb::arg("form") = 0);
}

}  // namespace plait
