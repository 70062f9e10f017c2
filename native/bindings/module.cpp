#define PLAIT_IMPORTS_NUMPY
#include <nanobind/stl/string_view.h>

#include <system_error>

#include "bindings/python.hpp"
#include "bindings/shared_arrays.hpp"
#include "bindings/storage.hpp"

namespace nb = nanobind;

namespace {

template <size_t Count>
nb::tuple tuple_of(const std::array<std::string_view, Count>& names) {
  nb::list list;
  for (const std::string_view name : names) list.append(name);
  return nb::tuple(list);
}

void translate_system_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetString(nb::module_::import_("plait.errors").attr("Error").ptr(), error.what());
  }
}

}  // namespace

NB_MODULE(_engine, module) {
  if (_import_array() < 0) throw nb::python_error();
  // What a forked child inherits, and what is in flight at exit, is left alone on purpose.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_system_error);

  module.attr("KINDS") = tuple_of(plait::kind_names);
  module.attr("OPERATORS") = tuple_of(plait::operator_names);
  module.attr("MAX_FRAME_BYTES") = plait::max_frame_bytes;
  plait::bind_cpu_profile(module);
  plait::bind_arrays(module);
  plait::bind_dlpack(module);
  plait::bind_shared_arrays(module);
  plait::bind_storage(module);
  plait::bind_subclass(module);
  plait::bind_plain(module);
  plait::bind_counts(module);
  plait::bind_host_mapping(module);
  plait::bind_exchange(module);
  plait::bind_program(module);
  plait::bind_endpoint(module);
  plait::bind_crypto(module);
  plait::bind_door(module);
  plait::bind_communicator(module);
  plait::bind_delivery(module);
  plait::bind_pickles(module);
  plait::bind_objects(module);
  plait::bind_operations(module);
  plait::bind_multicast(module);
  plait::bind_fast_path(module);
  plait::bind_mpi(module);
}
