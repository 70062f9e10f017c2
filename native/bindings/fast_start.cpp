#include "bindings/fast_start.hpp"

namespace plait {
namespace {

// What plait.runtime.request defines. None of it is ever freed.
struct RequestModule {
  nb::handle module = nb::module_::import_("plait.runtime.request").release();
  nb::handle request = nb::getattr(module, "Request").release();
  nb::handle receipt = nb::getattr(module, "Receipt").release();
  nb::handle orphans = nb::getattr(module, "_orphans").release();
  nb::handle operation_slot = PyUnicode_InternFromString("_operation");
  nb::handle group_slot = PyUnicode_InternFromString("_group");
  nb::handle result_slot = PyUnicode_InternFromString("_result");
};

}  // namespace

// Does what `Request.__init__` does, without its frame.
nb::object make_request(const Callee& callee, std::unique_ptr<OwnedCall> call, nb::handle result) {
  static Lazy<const RequestModule> lazy;
  const RequestModule& python = *lazy.get([] { return new RequestModule; });
  const nb::object operation = start_call(callee.handle, std::move(call));
  const nb::handle type = result.is_valid() ? python.request : python.receipt;
  nb::object made = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  nb::setattr(made, python.operation_slot, operation);
  nb::setattr(made, python.group_slot, callee.group);
  nb::setattr(made, python.result_slot, result.is_valid() ? result : nb::handle(Py_None));
  if (nb::len(python.orphans) > 0)
    python.module.attr("release_finished")(nb::arg("all_of_them") = false);
  return made;
}

}  // namespace plait
