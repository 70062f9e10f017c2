// A method of Group that runs the plain case without any Python: contiguous arrays, and a program
// that has been routed. Any other call, and every mistake, goes to the Python function that it
// wraps, which defines the behaviour.
#include "bindings/fast_calls.hpp"
#include "bindings/fast_messages.hpp"
#include "bindings/objects.hpp"

// After Python.h.
#include <structmember.h>

namespace plait {
namespace {

enum class Form : uint8_t { arrays, objects, sendrecv };

struct FastPath {
  PyObject base;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* general;
  Kind kind;
  Form form;
  PyTypeObject* owner;
  Py_ssize_t communicator_offset;  // of the owner's `_communicator` slot
};

nb::object attempt(const FastPath& method, std::span<PyObject* const> positional,
                   PyObject* keywords) {
  if (positional.empty() || !PyObject_TypeCheck(positional[0], method.owner)) return {};
  PyObject* handle = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(positional[0]) +
                                                   method.communicator_offset);
  if (handle == nullptr) return {};
  const Callee callee{positional[0], handle, *nb::inst_ptr<PythonCommunicator>(handle)};
  const Arguments arguments{positional.subspan(1), keywords};
  const Kind kind = method.kind;
  if (method.form == Form::sendrecv) return try_sendrecv(callee, arguments);
  if (is_point_to_point(kind))
    return try_message(callee, kind, method.form == Form::objects, arguments);
  if (method.form == Form::objects) return try_objects(callee, kind, arguments);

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

PyObject* call(PyObject* self, PyObject* const* arguments, size_t flagged_count,
               PyObject* keywords) {
  const auto& method = *reinterpret_cast<FastPath*>(self);
  try {
    const auto count = static_cast<size_t>(PyVectorcall_NARGS(flagged_count));
    if (nb::object result = attempt(method, {arguments, count}, keywords); result.is_valid()) {
      return result.release().ptr();
    }
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return PyObject_Vectorcall(method.general, arguments, flagged_count, keywords);
}

PyObject* bind_to(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr || instance == Py_None ? Py_NewRef(self)
                                                    : PyMethod_New(self, instance);
}

PyObject* set_name(PyObject* self, PyObject* arguments) {
  PyObject* owner = nullptr;
  PyObject* name = nullptr;
  if (PyArg_ParseTuple(arguments, "O!O", &PyType_Type, &owner, &name) == 0) return nullptr;
  const nb::object slot = nb::getattr(owner, "_communicator", nb::none());
  if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type)) {
    return PyErr_Format(PyExc_TypeError,
                        "a class with a fast path needs a slot named _communicator");
  }
  auto& method = *reinterpret_cast<FastPath*>(self);
  method.owner = reinterpret_cast<PyTypeObject*>(Py_NewRef(owner));
  method.communicator_offset = reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset;
  Py_RETURN_NONE;
}

// Its instances live as long as their class, which is never freed, so it has no destructor.
PyTypeObject* make_type() {
  static std::array members{
      PyMemberDef{"__vectorcalloffset__", T_PYSSIZET, offsetof(FastPath, call), READONLY, nullptr},
      PyMemberDef{"__dictoffset__", T_PYSSIZET, offsetof(FastPath, attributes), READONLY, nullptr},
      PyMemberDef{}};
  static std::array properties{
      PyGetSetDef{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, PyGetSetDef{}};
  static std::array methods{PyMethodDef{"__set_name__", set_name, METH_VARARGS, nullptr},
                            PyMethodDef{}};
  std::array slots{PyType_Slot{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                   PyType_Slot{Py_tp_descr_get, reinterpret_cast<void*>(bind_to)},
                   PyType_Slot{Py_tp_members, members.data()},
                   PyType_Slot{Py_tp_getset, properties.data()},
                   PyType_Slot{Py_tp_methods, methods.data()},
                   PyType_Slot{}};
  PyType_Spec spec{"plait._engine.FastPath", sizeof(FastPath), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw nb::python_error();
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

void bind_fast_path(nb::module_& module) {
  intern_words();
  module.def(
      "fast_path",
      [type = make_type()](uint8_t kind, nb::handle general, uint8_t form) {
        nb::object made = nb::steal(PyType_GenericAlloc(type, 0));
        if (!made.is_valid()) throw nb::python_error();
        auto& method = *reinterpret_cast<FastPath*>(made.ptr());
        method.call = call;
        method.general = general.inc_ref().ptr();
        method.kind = Kind{kind};
        method.form = Form{form};
        return made;
      },
      nb::arg("kind"), nb::arg("general"), nb::arg("form") = 0);
}

}  // namespace plait
