#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings/python.hpp"

namespace plait {

void PythonCaller::reacquire() {
  // Python ends a daemon thread that asks for the GIL at exit, by an unwinding that would abort
  // the process in these frames. Such a thread is parked instead.
  struct Parking {
    bool unwinding = true;
    ~Parking() {
      while (unwinding) pause();
    }
  } parking;
  // Through a pointer, or the compiler might take it for a call that cannot unwind.
  void (*volatile restore)(PyThreadState*) = PyEval_RestoreThread;
  restore(std::exchange(released_, nullptr));
  parking.unwinding = false;
}

bool PythonCaller::is_interrupted(const std::vector<std::string>& warnings) {
  if (interrupted_) return true;
  resume();
  try {
    for (const std::string& warning : warnings) {
      const nb::object text =
          nb::steal(PyUnicode_DecodeUTF8(warning.data(), std::ssize(warning), "replace"));
      nb::module_::import_("plait.utils.logs").attr("warn")(text);
    }
    interrupted_ = PyErr_CheckSignals() != 0;
  } catch (nb::python_error& error) {
    error.restore();
    interrupted_ = true;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    interrupted_ = true;
  }
  before_blocking();
  return interrupted_;
}

void PythonCaller::finish() {
  resume();
  if (interrupted_) throw nb::python_error();
}

void raise_error(const Failure& failure) {
  const nb::object type =
      nb::module_::import_("plait.errors").attr(nb::cast(failure.info().error_class));
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(failure.message.data(), std::ssize(failure.message), "replace"));
  const nb::object error = failure.blames_ranks() ? type(message, failure.ranks) : type(message);
  error.attr("_cause") = failure.info().name;
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

Duration to_duration(double seconds) {
  constexpr double ten_years = 3.2e8;
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(seconds, ten_years)));
}

}  // namespace plait
