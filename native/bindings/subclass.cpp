// A subclass that an existing instance of an extension type can be given as its `__class__`.
// No class statement makes one, since it always adds the garbage collector's header.
#include "bindings/python.hpp"

namespace plait {

void bind_subclass(nb::module_& module) {
  module.def("subclass_of_same_layout", [](nb::handle mixin, nb::handle base) {
    std::array slots{PyType_Slot{}};
    PyType_Spec spec{"plait.torch.ProcessGroup", 0, 0, Py_TPFLAGS_DEFAULT, slots.data()};
    return checked(PyType_FromSpecWithBases(&spec, nb::make_tuple(mixin, base).ptr()));
  });
}

}  // namespace plait
