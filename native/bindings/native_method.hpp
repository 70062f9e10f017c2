// A method that runs its plain case in C++, and leaves all else to the Python function it wraps.
#pragma once

#include "bindings/python.hpp"

namespace plait {

// A `Method` is a struct that begins with this, as `head`, and has these functions:
//   nb::object attempt(positional, keywords) const, which returns no object if it declines;
//   static void raise(self, error), which sets the error that the caller is to get.
struct MethodHead {
  PyObject base;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* general;
};

// Its instances live as long as their class, which is never freed, so it has no destructor.
PyTypeObject* make_method_type(const char* name, int bytes, PyMethodDef* methods = nullptr);

template <class Method>
PyObject* call_method(PyObject* self, PyObject* const* arguments, size_t flagged_count,
                      PyObject* keywords) {
  const auto& method = *reinterpret_cast<Method*>(self);
  try {
    const auto count = static_cast<size_t>(PyVectorcall_NARGS(flagged_count));
    if (nb::object result = count > 0 ? method.attempt({arguments, count}, keywords) : nb::object())
      return result.release().ptr();
  } catch (nb::python_error& error) {
    Method::raise(arguments[0], error);
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return PyObject_Vectorcall(method.head.general, arguments, flagged_count, keywords);
}

// An object with the fields of `model`, apart from its head.
template <class Method>
nb::object make_method(PyTypeObject* type, nb::handle general, const Method& model) {
  nb::object made = checked(PyType_GenericAlloc(type, 0));
  auto& method = *reinterpret_cast<Method*>(made.ptr());
  const PyObject base = method.head.base;
  method = model;
  method.head = {base, call_method<Method>, nullptr, general.inc_ref().ptr()};
  return made;
}

}  // namespace plait
