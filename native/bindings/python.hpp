// What all the bindings share: nanobind, NumPy's C interface, and the GIL.
#pragma once

#include <nanobind/nanobind.h>

#define PY_ARRAY_UNIQUE_SYMBOL plait_numpy_api
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#ifndef PLAIT_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "bindings/threading.hpp"
#include "engine/endpoint.hpp"

namespace plait {

namespace nb = nanobind;

// Releases the GIL only when the engine asks, so a small call keeps it. Without a GIL it releases
// the thread's `ObjectLock`s instead, and the garbage collector no longer waits for the thread.
class PythonCaller final : public Caller {
 public:
  PythonCaller() = default;
  PythonCaller(const PythonCaller&) = delete;
  PythonCaller& operator=(const PythonCaller&) = delete;
  ~PythonCaller() { resume(); }

  void before_blocking() override {
    if (released_ == nullptr) released_ = PyEval_SaveThread();
  }
  bool is_interrupted(const std::vector<std::string>& warnings) override;

  // Takes the GIL back.
  void resume() {
    if (released_ != nullptr) reacquire();
  }
  // The same, and then throws what a signal handler raised meanwhile.
  void finish();

 private:
  void reacquire();

  PyThreadState* released_ = nullptr;
  bool interrupted_ = false;
};

// Raises the error of plait.errors that goes with the failure's cause.
[[noreturn]] void raise_error(const Failure& failure);

inline bool read_below(PyObject* number, uint64_t limit, uint32_t& value) {
  if (!PyLong_CheckExact(number)) return false;
  int overflow = 0;
  const long long read = PyLong_AsLongLongAndOverflow(number, &overflow);
  value = static_cast<uint32_t>(read);
  return read >= 0 && static_cast<uint64_t>(read) < limit;
}

// Owns what a call of Python's C interface has returned, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Owns a new array that points into memory of `base`.
inline nb::object based_on(nb::handle base, PyObject* new_array) {
  nb::object array = checked(new_array);
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(new_array), base.inc_ref().ptr()) != 0)
    throw nb::python_error();
  return array;
}

inline nb::object ask(nb::handle object, nb::handle method) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

inline PyArray_Descr* as_descr(nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a dtype");
  return reinterpret_cast<PyArray_Descr*>(dtype.ptr());
}

// An endless time is cut to one that a clock can hold.
Duration to_duration(double seconds);

View view_of(nb::handle arrays, const DType& dtype);

// By NumPy's type number. Those of other packages, such as bfloat16, begin at 256.
inline std::array<std::atomic<const DType*>, 512> known_dtypes{};

// Null unless `register_dtype` has seen the array's dtype.
[[gnu::always_inline]] inline const DType* known_dtype(PyArrayObject* array) {
  const auto number = static_cast<size_t>(PyArray_TYPE(array));
  if (number >= known_dtypes.size() || !PyArray_ISNOTSWAPPED(array)) return nullptr;
  return known_dtypes[number].load(std::memory_order_acquire);
}

void bind_arrays(nb::module_& module);
void bind_cpu_profile(nb::module_& module);
void bind_crypto(nb::module_& module);
void bind_door(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_subclass(nb::module_& module);
void bind_plain(nb::module_& module);
void bind_counts(nb::module_& module);
void bind_host_mapping(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_program(nb::module_& module);
void bind_multicast(nb::module_& module);
void bind_endpoint(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_delivery(nb::module_& module);
void bind_pickles(nb::module_& module);
void bind_objects(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_fast_path(nb::module_& module);
void bind_mpi(nb::module_& module);

}  // namespace plait
