#include "bindings/native_method.hpp"

// After Python.h.
#include <structmember.h>

namespace plait {
namespace {

PyObject* bind_to(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr || instance == Py_None ? Py_NewRef(self)
                                                    : PyMethod_New(self, instance);
}

}  // namespace

PyTypeObject* make_method_type(const char* name, int bytes, PyMethodDef* methods) {
  static std::array members{PyMemberDef{"__vectorcalloffset__", T_PYSSIZET,
                                        offsetof(MethodHead, call), READONLY, nullptr},
                            PyMemberDef{"__dictoffset__", T_PYSSIZET,
                                        offsetof(MethodHead, attributes), READONLY, nullptr},
                            PyMemberDef{}};
  static std::array properties{
      PyGetSetDef{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, PyGetSetDef{}};
  std::array slots{PyType_Slot{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                   PyType_Slot{Py_tp_descr_get, reinterpret_cast<void*>(bind_to)},
                   PyType_Slot{Py_tp_members, members.data()},
                   PyType_Slot{Py_tp_getset, properties.data()},
                   methods != nullptr ? PyType_Slot{Py_tp_methods, methods} : PyType_Slot{},
                   PyType_Slot{}};
  PyType_Spec spec{name, bytes, 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots.data()};
  return reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
}

}  // namespace plait
