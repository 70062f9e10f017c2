// One of a Python class's `__slots__`, read without a lookup.
#pragma once

#include "bindings/python.hpp"

// After Python.h.
#include <structmember.h>

namespace plait {

class ClassSlot {
 public:
  ClassSlot() = default;
  ClassSlot(nb::handle owner, const char* name)
      : owner_(reinterpret_cast<PyTypeObject*>(owner.inc_ref().ptr())) {
    const nb::object slot = nb::getattr(owner, name, nb::none());
    if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type))
      throw nb::type_error((std::string("expected a class with a slot named ") + name).c_str());
    member_ = *reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member;
  }

  // For a slot that is set only once. Null if it is unset, or the object null or of another class.
  [[nodiscard]] PyObject* borrow_from(PyObject* object) const {
    if (!is_in(object)) return nullptr;
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member_.offset);
  }

  // The same, for one that another thread may set meanwhile.
  [[nodiscard]] nb::object of(PyObject* object) const {
    if (has_gil || !is_in(object)) return nb::borrow(borrow_from(object));
    PyMemberDef member = member_;
    PyObject* value = PyMember_GetOne(reinterpret_cast<const char*>(object), &member);
    if (value == nullptr) PyErr_Clear();
    return nb::steal(value);
  }

 private:
  [[nodiscard]] bool is_in(PyObject* object) const {
    return object != nullptr && owner_ != nullptr && PyObject_TypeCheck(object, owner_);
  }

  PyTypeObject* owner_ = nullptr;
  PyMemberDef member_{};
};

}  // namespace plait
