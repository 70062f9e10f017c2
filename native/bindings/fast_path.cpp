// A method of Group that runs the plain case without any Python: contiguous arrays, and a program
// that has been routed. Any other call, and every mistake, goes to the Python function that it
// wraps, which defines the behaviour.
#include "bindings/communicator.hpp"
#include "bindings/exchange.hpp"
#include "bindings/options.hpp"
#include "bindings/plain.hpp"

// After Python.h.
#include <structmember.h>

#include <algorithm>
#include <numeric>

namespace plait {
namespace {

struct FastPath {
  PyObject base;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* general;
  Kind kind;
  PyTypeObject* owner;
  Py_ssize_t communicator_offset;  // of the owner's `_communicator` slot
};

// On some processors a 64-bit division takes a twentieth of a small call's time.
size_t divide(size_t count, uint32_t parts) {
  return count <= UINT32_MAX ? static_cast<uint32_t>(count) / parts : count / parts;
}

// The group whose method was called, and its communicator.
struct Callee {
  PyObject* group;
  PyObject* handle;
  PythonCommunicator& owner;

  [[nodiscard]] Communicator& communicator() const { return owner.communicator(); }
};

// Null where the call has no such buffer.
struct Buffers {
  const Plain* input = nullptr;
  const Plain* output = nullptr;
  const UnevenBlocks* uneven = nullptr;
  std::string_view detail;

  [[nodiscard]] ArrayShape shape() const {
    if (input == nullptr) return {};
    if (uneven == nullptr) return input->shape();
    std::array<npy_intp, NPY_MAXDIMS> extents;
    std::ranges::copy(input->extents, extents.begin());
    extents[0] = -1;  // the ranks of an uneven alltoall share only the shape of a row
    return ArrayShape(std::span<const npy_intp>(extents.data(), input->extents.size()));
  }
};

template <class AnyRequest>
nb::object start_async(const Callee& callee, AnyRequest& request, const Buffers& buffers,
                       nb::handle result) {
  static const nb::handle request_type =
      nb::object(nb::module_::import_("plait.runtime.request").attr("Request")).release();
  nb::object kept;
  if (buffers.input != nullptr) kept = buffers.input->owner();
  if (buffers.output != buffers.input) kept = nb::make_tuple(kept, buffers.output->owner());
  auto call =
      std::make_unique<OwnedCall>(callee.communicator(), std::move(request), std::move(kept));
  return request_type(start_call(callee.handle, std::move(call)), nb::handle(callee.group), result);
}

// These return no object if they decline the call.

nb::object try_program(const Callee& callee, const Call& call, const Buffers& buffers,
                       const Options& options, nb::handle result) {
  const Routes& routes = callee.owner.routes();
  const Program* program =
      buffers.uneven != nullptr ? routes.uneven_alltoall() : routes.find(call, options.algorithm);
  if (program == nullptr) return {};
  CollectiveRequest request;
  request.call = call;
  request.call.algorithm = program->name;
  request.shape = buffers.shape();
  request.timeout = options.timeout;
  request.is_async = options.is_async;
  request.program = program;
  request.buffers.uneven = buffers.uneven;
  request.detail = buffers.detail;
  if (buffers.input != nullptr) {
    request.buffers.views[0].point_at(buffers.input->data, buffers.input->bytes().size());
    request.buffers.views[1].point_at(buffers.output->data, buffers.output->bytes().size());
  }
  if (options.is_async) return start_async(callee, request, buffers, result);
  CollectiveOp operation(callee.communicator(), request);
  callee.owner.run(operation);
  return nb::borrow(result);
}

nb::object new_like(PyArrayObject* model, npy_intp rows) {
  std::array<npy_intp, NPY_MAXDIMS> shape;
  std::copy_n(PyArray_DIMS(model), PyArray_NDIM(model), shape.begin());
  shape[0] = rows;
  Py_INCREF(PyArray_DESCR(model));
  PyObject* made = PyArray_Empty(PyArray_NDIM(model), shape.data(), PyArray_DESCR(model), 0);
  if (made == nullptr) PyErr_Clear();  // the general path fails again, and tells the other ranks
  return nb::steal(made);
}

nb::object try_collective(const Callee& callee, Kind kind, PyObject* x, const Options& options) {
  const bool whole = kind == Kind::allreduce || kind == Kind::scan || kind == Kind::broadcast;
  const Plain input(x, whole && options.out == nullptr);
  if (input.dtype == nullptr) return {};
  if (reduces(kind) && input.dtype->reducer(options.op) == nullptr) return {};

  Call call{kind, options.op, options.root, input.count, 0, input.dtype, nullptr};
  if (whole && options.out == nullptr)
    return try_program(callee, call, {&input, &input}, options, x);
  nb::object result = nb::borrow(options.out);
  size_t output_count = input.count;
  if (!whole) {
    const uint32_t size = callee.communicator().size();
    npy_intp rows = input.rows();
    if (rows < 0) return {};
    if (kind == Kind::allgather) {
      rows *= size;
      output_count *= size;
    } else {
      const auto share = static_cast<npy_intp>(divide(rows, size));
      if (share * size != rows) return {};
      call.count = divide(input.count, size);
      if (kind == Kind::reduce_scatter) {
        rows = share;
        output_count = call.count;
      }
    }
    if (options.out == nullptr && input.is_array()) result = new_like(input.array(), rows);
    if (!result.is_valid()) return {};
  }
  const Plain output(result.ptr(), true);
  if (output.dtype != input.dtype || output.count != output_count || output.overlaps(input)) {
    return {};
  }
  return try_program(callee, call, {&input, &output}, options, result);
}

nb::object try_exchange(const Callee& callee, PyObject* x, const Options& options) {
  const Communicator& communicator = callee.communicator();
  const Plain input(x, false);
  auto exchange = Exchange::read(options.send_counts, options.recv_counts, communicator.size());
  if (input.dtype == nullptr || input.count == 0 || !exchange || !options.algorithm.empty())
    return {};
  auto& [sent, received] = *exchange;
  const size_t rows_sent = std::reduce(sent.begin(), sent.end());
  const size_t rows = std::reduce(received.begin(), received.end());
  if (std::cmp_not_equal(rows_sent, input.rows()) ||
      sent[communicator.rank()] != received[communicator.rank()]) {
    return {};
  }
  nb::object result = nb::borrow(options.out);
  if (options.out == nullptr && input.is_array()) {
    result = new_like(input.array(), static_cast<npy_intp>(rows));
  }
  if (!result.is_valid()) return {};
  const Plain output(result.ptr(), true);
  const size_t row = input.count / rows_sent;
  if (output.dtype != input.dtype || output.count % row != 0 || output.count / row != rows ||
      output.overlaps(input)) {
    return {};
  }
  for (size_t& count : sent) count *= row;
  for (size_t& count : received) count *= row;
  const UnevenBlocks uneven = exchange->blocks(communicator.rank(), input.dtype->item_bytes);
  const Call call{.kind = Kind::alltoall, .detail = exchange_detail, .dtype = input.dtype};
  return try_program(callee, call, {&input, &output, &uneven, exchange->describe()}, options,
                     result);
}

nb::object try_barrier(const Callee& callee, const Options& options) {
  static const DType& no_data = intern_dtype("uint8", 1);
  return try_program(callee, {.dtype = &no_data}, {}, options, Py_None);
}

nb::object try_message(const Callee& callee, Kind kind, PyObject* x, PyObject* peer,
                       const Options& options) {
  const Communicator& communicator = callee.communicator();
  const Plain data(x, kind == Kind::recv);
  uint32_t rank = 0;
  if (data.dtype == nullptr || !read_below(peer, communicator.size(), rank)) return {};
  const Call call{kind, Operator::sum, rank, data.count, options.tag, data.dtype, nullptr};
  const nb::handle result = kind == Kind::recv ? peer : Py_None;
  MessageRequest request{{call, data.shape(), options.timeout, options.is_async}, {}};
  request.buffer.point_at(data.data, data.bytes().size());
  if (options.is_async) return start_async(callee, request, {&data, &data}, result);
  MessageOp operation(callee.communicator(), request);
  callee.owner.run(operation);
  return nb::borrow(result);
}

nb::object attempt(const FastPath& method, std::span<PyObject* const> positional,
                   PyObject* keywords) {
  const Kind kind = method.kind;
  const size_t expected = is_point_to_point(kind) ? 3 : kind == Kind::barrier ? 1 : 2;
  if (positional.size() != expected || Py_TYPE(positional[0]) != method.owner) return {};
  PyObject* handle = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(positional[0]) +
                                                   method.communicator_offset);
  if (handle == nullptr) return {};
  const Callee callee{positional[0], handle, *nb::inst_ptr<PythonCommunicator>(handle)};

  Options options{.timeout = callee.owner.timeout()};
  PyObject* const* values = positional.data() + positional.size();
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    if (!read_option(kind, callee.communicator(), PyTuple_GET_ITEM(keywords, i), values[i],
                     options))
      return {};
  }
  if (kind == Kind::barrier) return try_barrier(callee, options);
  if (is_point_to_point(kind))
    return try_message(callee, kind, positional[1], positional[2], options);
  if (options.send_counts != nullptr || options.recv_counts != nullptr) {
    return try_exchange(callee, positional[1], options);
  }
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
  module.def("fast_path", [type = make_type()](uint8_t kind, nb::handle general) {
    nb::object made = nb::steal(PyType_GenericAlloc(type, 0));
    if (!made.is_valid()) throw nb::python_error();
    auto& method = *reinterpret_cast<FastPath*>(made.ptr());
    method.call = call;
    method.general = general.inc_ref().ptr();
    method.kind = Kind{kind};
    return made;
  });
}

}  // namespace plait
