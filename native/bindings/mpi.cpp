// The collectives of plait.mpi on plain buffers, without any Python. Any other call, and
// every mistake, goes to the function in collectives.py, which defines the behaviour.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/class_slot.hpp"
#include "bindings/fast_calls.hpp"
#include "bindings/mpi_exchange.hpp"
#include "bindings/native_method.hpp"

namespace plait {
namespace {

struct MpiClasses {
  ClassSlot group_of_comm;
  ClassSlot communicator_of_group;
  ClassSlot element_of_datatype;
  ClassSlot name_of_op;
  PyObject* in_place = nullptr;
} mpi_classes;

nb::object flat_view(PyArrayObject* array, PyArray_Descr* element, npy_intp count) {
  if (PyArray_NDIM(array) == 1 && PyArray_DESCR(array) == element && PyArray_DIM(array, 0) == count)
    return nb::borrow(reinterpret_cast<PyObject*>(array));
  Py_INCREF(element);
  return based_on(
      reinterpret_cast<PyObject*>(array),
      PyArray_NewFromDescr(&PyArray_Type, element, 1, &count, nullptr, PyArray_DATA(array),
                           PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE, nullptr));
}

// Nothing unless it is exactly a list or a tuple. Without a GIL, a list could change under its
// reader, so `copy` gets its items.
std::span<PyObject* const> items_in(PyObject* spec, nb::object& copy) {
  if (!PyTuple_CheckExact(spec) && !PyList_CheckExact(spec)) return {};
  if (!has_gil && PyList_CheckExact(spec)) spec = (copy = checked(PyList_AsTuple(spec))).ptr();
  return {PySequence_Fast_ITEMS(spec), static_cast<size_t>(PySequence_Fast_GET_SIZE(spec))};
}

// The first `wanted` elements, or all, as a flat array that is not empty. Nothing unless the array
// is contiguous, and the datatype predefined or null.
nb::object plain_elements(PyObject* given, PyObject* datatype, bool writable,
                          std::optional<size_t> wanted) {
  if (!PyArray_CheckExact(given)) return {};
  auto* array = reinterpret_cast<PyArrayObject*>(given);
  if (!PyArray_CHKFLAGS(array, NPY_ARRAY_C_CONTIGUOUS | (writable ? NPY_ARRAY_WRITEABLE : 0)) ||
      !PyArray_ISNUMBER(array) || !PyArray_ISNOTSWAPPED(array)) {
    return {};
  }
  PyArray_Descr* element = PyArray_DESCR(array);
  npy_intp count = PyArray_NDIM(array) == 1 ? PyArray_DIM(array, 0) : PyArray_SIZE(array);
  const nb::object named = mpi_classes.element_of_datatype.of(datatype);
  if (datatype != nullptr) {
    if (!named.is_valid() || named.is_none()) return {};
    element = reinterpret_cast<PyArray_Descr*>(named.ptr());
    if (element != PyArray_DESCR(array)) {
      const npy_intp bytes = count * PyArray_ITEMSIZE(array);
      count = bytes / PyDataType_ELSIZE(element);
      if (count * PyDataType_ELSIZE(element) != bytes) return {};
    }
  }
  if (wanted) {
    if (std::cmp_greater(*wanted, count)) return {};
    count = static_cast<npy_intp>(*wanted);
  }
  return count > 0 ? flat_view(array, element, count) : nb::object();
}

// `array`, `[array, datatype]` or `[array, count, datatype]`, where a count is that of one block.
nb::object plain_buffer(PyObject* spec, bool writable, size_t blocks) {
  if (spec == nullptr) return {};
  nb::object copy;
  const std::span items = items_in(spec, copy);
  if (items.empty()) return plain_elements(spec, nullptr, writable, {});
  if (items.size() == 2) return plain_elements(items[0], items[1], writable, {});
  uint32_t each = 0;
  if (items.size() != 3 || !read_below(items[1], UINT32_MAX, each)) return {};
  return plain_elements(items[0], items[2], writable, each * blocks);
}

// `[array, counts, displacements, datatype]` in any of its spellings, if the blocks lie in a row.
// `listed` is then the counts as they were given.
bool read_plain_blocks(PyObject* spec, bool writable, uint32_t size, MpiSide& side,
                       nb::object& listed) {
  nb::object copy;
  const std::span items = items_in(spec, copy);
  if (items.size() < 2) return false;
  const bool has_type = mpi_classes.element_of_datatype.of(items.back()).is_valid();
  std::span rest = items.subspan(1, items.size() - (has_type ? 2 : 1));
  if (rest.size() == 1 && PyTuple_Check(rest[0]) && PyTuple_GET_SIZE(rest[0]) == 2)
    rest = items_in(rest[0], copy);
  if (rest.empty() || rest.size() > 2) return false;
  listed = nb::borrow(rest[0]);
  std::optional<Counts> counts = read_counts(rest[0], size);
  if (!counts) return false;
  Counts starts = offsets_of(*counts, 1);
  side.array = plain_elements(items[0], has_type ? items.back() : nullptr, writable, starts.back());
  side.counts = std::move(*counts);
  starts.pop_back();
  return side.array.is_valid() &&
         (rest.size() == 1 || rest[1] == Py_None || read_counts(rest[1], size) == starts);
}

constexpr size_t max_parameters = 4;

struct MpiMethod {
  MethodHead head;
  PyObject* wrap;  // makes a `Request` of the communicator and plait's; null in a blocking call
  Kind kind;
  bool is_uneven;
  size_t parameter_count;
  std::array<PyObject*, max_parameters> parameters;  // their interned names, the buffers' first

  [[nodiscard]] nb::object attempt(std::span<PyObject* const> positional, PyObject* keywords) const;
  // Raises what `comm._report` makes of the error.
  static void raise(PyObject* comm, const nb::python_error& error) {
    const nb::object reported =
        nb::steal(PyObject_CallMethod(comm, "_report", "O", error.value().ptr()));
    if (reported.is_valid()) PyErr_SetObject(reported.type().ptr(), reported.ptr());
  }
};

using MpiArguments = std::array<PyObject*, max_parameters>;

bool bind_arguments(const MpiMethod& method, std::span<PyObject* const> positional,
                    PyObject* keywords, MpiArguments& arguments) {
  if (positional.size() > method.parameter_count) return false;
  for (size_t i = 0; i < positional.size(); ++i) arguments[i] = positional[i];
  const auto names = std::span(method.parameters).first(method.parameter_count);
  PyObject* const* values = positional.data() + positional.size();
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    const auto name = std::ranges::find(names, PyTuple_GET_ITEM(keywords, i));
    if (name == names.end() || std::exchange(arguments[name - names.begin()], values[i]) != nullptr)
      return false;
  }
  return true;
}

bool read_op_and_root(const MpiMethod& method, const MpiArguments& arguments,
                      const Communicator& communicator, Options& options) {
  for (size_t i = method.kind == Kind::broadcast ? 1 : 2; i < method.parameter_count; ++i) {
    if (arguments[i] == nullptr) continue;
    PyObject* name = method.parameters[i];
    const nb::object value =
        name == words.op ? mpi_classes.name_of_op.of(arguments[i]) : nb::borrow(arguments[i]);
    if (!value.is_valid() || !read_option(method.kind, communicator, name, value.ptr(), options))
      return false;
  }
  return true;
}

nb::object try_mpi_buffers(const Callee& callee, Kind kind, PyObject* sendbuf, PyObject* recvbuf,
                           Options& options) {
  const size_t size = callee.communicator().size();
  const bool is_off_root = is_rooted(kind) && callee.communicator().rank() != options.root;
  const bool is_whole = kind == Kind::allreduce || kind == Kind::reduce || kind == Kind::scan;
  nb::object input;
  nb::object output;
  if (kind == Kind::broadcast) {
    input = plain_buffer(sendbuf, true, 1);
  } else if (recvbuf == nullptr || sendbuf == nullptr) {
    return {};
  } else if (is_off_root && kind == Kind::scatter) {
    input = output = plain_buffer(recvbuf, true, 1);
  } else if (is_off_root) {
    input = plain_buffer(sendbuf, false, 1);
  } else if (is_whole && sendbuf == mpi_classes.in_place) {
    input = plain_buffer(recvbuf, true, 1);
  } else {
    const bool gathers = kind == Kind::allgather || kind == Kind::gather;
    output = plain_buffer(recvbuf, true, gathers || kind == Kind::alltoall ? size : 1);
    if (output.is_valid()) input = plain_buffer(sendbuf, false, is_whole || gathers ? 1 : size);
  }
  if (!input.is_valid()) return {};
  options.out = output.ptr();
  return try_collective(callee, kind, input.ptr(), options);
}

// Allgatherv, Alltoallv, Gatherv and Scatterv.
[[gnu::noinline]] nb::object try_mpi_blocks(const Callee& callee, Kind kind, PyObject* sendbuf,
                                            PyObject* recvbuf, Options& options) {
  if (sendbuf == nullptr || recvbuf == nullptr) return {};
  const uint32_t size = callee.communicator().size();
  nb::object listed;
  MpiSide own{.counts = Counts(size)};
  MpiSide every{.counts = Counts(size)};
  if (kind == Kind::alltoall) {
    const bool is_plain = read_plain_blocks(sendbuf, false, size, own, listed) &&
                          read_plain_blocks(recvbuf, true, size, every, listed);
    return is_plain ? try_mpi_exchange(callee, "Alltoallv", own, every, options) : nb::object();
  }
  const bool gathers = kind != Kind::scatter;
  const bool has_all = kind == Kind::allgather || callee.communicator().rank() == options.root;
  own.array = plain_buffer(gathers ? sendbuf : recvbuf, !gathers, 1);
  if (!own.array.is_valid() ||
      (has_all && !read_plain_blocks(gathers ? recvbuf : sendbuf, gathers, size, every, listed))) {
    return {};
  }
  if (kind == Kind::allgather) {
    options.counts = listed.ptr();
    options.out = every.array.ptr();
    return try_collective(callee, kind, own.array.ptr(), options);
  }
  own.counts[options.root] = PyArray_DIM(reinterpret_cast<PyArrayObject*>(own.array.ptr()), 0);
  const std::string name =
      (gathers ? "Gatherv with root " : "Scatterv with root ") + std::to_string(options.root);
  return try_mpi_exchange(callee, name, gathers ? own : every, gathers ? every : own, options);
}

// Returns no object if it declines the call.
nb::object try_mpi_call(const MpiMethod& method, std::span<PyObject* const> positional,
                        PyObject* keywords) {
  // Another thread may free the communicator while this one waits.
  const nb::object group = mpi_classes.group_of_comm.of(positional[0]);
  PyObject* handle = mpi_classes.communicator_of_group.borrow_from(group.ptr());
  MpiArguments arguments{};
  if (handle == nullptr || !bind_arguments(method, positional.subspan(1), keywords, arguments))
    return {};
  const ObjectLock lock(handle);
  const Callee callee{group.ptr(), handle, *nb::inst_ptr<PythonCommunicator>(handle)};
  Options options{.timeout = callee.owner.timeout()};
  options.is_async = method.wrap != nullptr;
  if (method.kind == Kind::barrier) return try_barrier(callee, options);
  if (!read_op_and_root(method, arguments, callee.communicator(), options)) return {};
  return method.is_uneven
             ? try_mpi_blocks(callee, method.kind, arguments[0], arguments[1], options)
             : try_mpi_buffers(callee, method.kind, arguments[0], arguments[1], options);
}

nb::object MpiMethod::attempt(std::span<PyObject* const> positional, PyObject* keywords) const {
  const nb::object started = try_mpi_call(*this, positional, keywords);
  if (!started.is_valid()) return {};
  if (wrap == nullptr) return nb::none();
  const std::array both{positional[0], started.ptr()};
  return checked(PyObject_Vectorcall(wrap, both.data(), both.size(), nullptr));
}

}  // namespace

void bind_mpi(nb::module_& module) {
  module.def("mpi_classes", [](nb::handle comm, nb::handle group, nb::handle datatype,
                               nb::handle op, nb::handle in_place) {
    mpi_classes = {{comm, "_group"},
                   {group, "_communicator"},
                   {datatype, "_element"},
                   {op, "_name"},
                   in_place.inc_ref().ptr()};
  });
  module.def(
      "mpi_plain",
      [](nb::handle spec, bool writable, size_t blocks) {
        const nb::object array = plain_buffer(spec.ptr(), writable, blocks);
        const bool is_shared_evenly =
            array.is_valid() &&
            PyArray_DIM(reinterpret_cast<PyArrayObject*>(array.ptr()), 0) % blocks == 0;
        return is_shared_evenly ? array : nb::none();
      },
      nb::arg().none(), nb::arg(), nb::arg());
  PyTypeObject* type = make_method_type("plait._engine.MpiMethod", sizeof(MpiMethod));
  module.def(
      "mpi_method",
      [type](uint8_t kind, bool is_uneven, const std::vector<std::string>& parameters,
             nb::handle general, nb::handle wrap) {
        MpiMethod method{
            .wrap = unless_none(wrap.inc_ref().ptr()), .kind = Kind{kind}, .is_uneven = is_uneven};
        for (const std::string& name : parameters)
          method.parameters.at(method.parameter_count++) = PyUnicode_InternFromString(name.c_str());
        return make_method(type, general, method);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  bind_mpi_exchange(module);
}

}  // namespace plait
