#include "bindings/objects.hpp"

#include "bindings/fast_calls.hpp"
#include "bindings/pickles.hpp"

namespace plait {
namespace {

constexpr size_t message_alignment = 64;  // as in pickles.py

// An object's length, and its pickle if that fits.
struct Slot {
  uint64_t bytes : 63;
  uint64_t needs_more : 1;  // not all of its sender's objects fit their slots
  std::array<std::byte, 504> pickle;
};

// On the stack in a small group.
class Slots {
 public:
  explicit Slots(size_t count) : many_(count > few_.size() ? count : 0), count_(count) {}
  std::span<Slot> all() { return {many_.empty() ? few_.data() : many_.data(), count_}; }
  void show_to(View& view) {
    if (count_ > 0)
      view.point_at(reinterpret_cast<std::byte*>(all().data()), count_ * sizeof(Slot));
  }

 private:
  std::array<Slot, 8> few_;
  std::vector<Slot> many_;
  size_t count_;
};

struct ObjectCall {
  Kind kind;
  uint32_t root;
  Duration timeout;

  // All ranks of a gather must learn whether another round follows.
  [[nodiscard]] Call first_round() const {
    const bool is_gather = kind == Kind::gather;
    return {is_gather ? Kind::allgather : kind,
            Operator::sum,
            is_gather ? 0 : root,
            sizeof(Slot),
            is_gather ? uint64_t{root} + 1 : 0,
            &pickle_dtype(),
            nullptr};
  }
};

// A broadcast sends the parts of a message one by one, and the first tells of the others.
size_t announced_length(Kind kind, nb::handle message) {
  if (PyBytes_Check(message.ptr())) return bytes_in(message).size();
  return kind == Kind::broadcast ? nb::len(nb::object(message[0]))
                                 : view_of(message, pickle_dtype()).bytes();
}

void fill(Kind kind, std::span<Slot> slots, std::span<PyObject* const> messages) {
  const bool needs_more = std::ranges::any_of(messages, [](PyObject* message) {
    return !PyBytes_Check(message) || bytes_in(message).size() > sizeof Slot::pickle;
  });
  for (size_t i = 0; i < slots.size(); ++i) {
    slots[i] = {announced_length(kind, messages[i]), needs_more, {}};
    if (!needs_more) std::ranges::copy(bytes_in(messages[i]), slots[i].pickle.begin());
  }
}

nb::object object_in(const Slot& slot) {
  return unpickle(std::span(slot.pickle).first(std::min<size_t>(slot.bytes, slot.pickle.size())));
}

nb::object new_bytes(size_t length) {
  const auto extent = static_cast<npy_intp>(length);
  nb::object array = nb::steal(PyArray_SimpleNew(1, &extent, NPY_UINT8));
  if (!array.is_valid()) PyErr_Clear();
  return array;
}

std::span<std::byte> memory_of(nb::handle bytes) {
  auto* array = reinterpret_cast<PyArrayObject*>(bytes.ptr());
  return {static_cast<std::byte*>(PyArray_DATA(array)), static_cast<size_t>(PyArray_SIZE(array))};
}

// The second round, as `_move_long_objects` makes it, of a broadcast or of a gather of either kind,
// on a rank that has no large buffers to give. Returns what it has received, or declines.
nb::object try_second_round(const Callee& callee, const ObjectCall& call,
                            std::span<PyObject* const> messages, std::span<const Slot> slots) {
  if (call.kind == Kind::scatter || call.kind == Kind::alltoall ||
      (!messages.empty() && !PyBytes_Check(messages.front()))) {
    return {};
  }
  Options options{.root = call.root, .timeout = call.timeout};
  size_t length = slots.front().bytes;
  nb::list counts;
  if (call.kind != Kind::broadcast) {
    for (const Slot& slot : slots) counts.append(round_up(slot.bytes, message_alignment));
    options.counts = counts.ptr();
    length = round_up(slots[callee.communicator().rank()].bytes, message_alignment);
  }
  const nb::object own = new_bytes(length);
  if (!own.is_valid()) return {};
  if (!messages.empty()) {
    const std::span padded = memory_of(own);
    std::fill(std::ranges::copy(bytes_in(messages.front()), padded.begin()).out, padded.end(),
              std::byte{0});
  }
  return try_collective(callee, call.kind, own.ptr(), options);
}

nb::object objects_in(nb::handle block, std::span<const Slot> slots) {
  const std::span memory = memory_of(block);
  nb::list objects;
  size_t start = 0;
  for (const Slot& slot : slots) {
    const std::span message = memory.subspan(start, slot.bytes);
    objects.append(is_short_pickle(message)
                       ? unpickle(message)
                       : decode_object(block[nb::slice(start, start + slot.bytes)]));
    start += round_up(slot.bytes, message_alignment);
  }
  return objects;
}

// What the root of a broadcast gets from this is of no use.
nb::object move_long_objects(const Callee& callee, const ObjectCall& call,
                             std::span<PyObject* const> messages, std::span<const Slot> slots) {
  const nb::handle group = callee.group;
  const double seconds = std::chrono::duration<double>(call.timeout).count();
  if (nb::object got = try_second_round(callee, call, messages, slots); got.is_valid()) {
    if (call.kind != Kind::broadcast) return got.is_none() ? got : objects_in(got, slots);
    if (!messages.empty()) return got;
    const std::span head = memory_of(got);
    return is_short_pickle(head) ? unpickle(head)
                                 : group.attr("_receive_buffers")(got, call.root, seconds);
  }
  nb::list own;
  nb::list lengths;
  for (PyObject* message : messages) own.append(nb::handle(message));
  for (const Slot& slot : slots) lengths.append(uint64_t{slot.bytes});
  const std::string name(kind_names[static_cast<size_t>(call.kind)]);
  return group.attr("_move_long_objects")(name.c_str(), own, lengths, call.root, seconds);
}

// `messages` are what this rank gives, encoded, and `given` is a broadcast's object.
nb::object run(const Callee& callee, const ObjectCall& call, const Program& program,
               std::span<PyObject* const> messages, nb::handle given) {
  const Communicator& communicator = callee.communicator();
  const bool is_root = communicator.rank() == call.root;
  const bool gives_one = call.kind == Kind::broadcast || call.kind == Kind::scatter;
  Slots input(messages.size());
  Slots output(gives_one ? 1 : communicator.size());
  fill(call.kind, input.all(), messages);

  CollectiveRequest request;
  request.call = call.first_round();
  request.call.algorithm = program.name;
  request.timeout = call.timeout;
  request.program = &program;
  std::string detail;
  if (call.kind == Kind::gather)
    request.detail = detail = "for gather_object with root=" + std::to_string(call.root);
  input.show_to(request.buffers.views[0]);
  output.show_to(request.buffers.views[1]);
  CollectiveOp operation(callee.communicator(), request);
  callee.owner.run(operation);

  const std::span slots = output.all();
  if (std::ranges::any_of(slots, [](const Slot& slot) { return slot.needs_more != 0; })) {
    const nb::object result = move_long_objects(callee, call, messages, slots);
    return call.kind == Kind::broadcast && is_root ? nb::borrow(given) : result;
  }
  if (call.kind == Kind::broadcast && is_root) return nb::borrow(given);
  if (gives_one) return object_in(slots.front());
  if (call.kind == Kind::gather && !is_root) return nb::none();
  nb::list objects;
  for (const Slot& slot : slots) objects.append(object_in(slot));
  return objects;
}

nb::object encode_for(const Callee& callee, nb::handle object) {
  try {
    return try_encoding(object);
  } catch (const nb::python_error&) {  // such as Ctrl-C, which also breaks a call that waits
    callee.owner.abort({callee.communicator().rank()}, "interrupted");
    throw;
  }
}

std::span<PyObject* const> items_of(const nb::list& list) {
  return {PySequence_Fast_ITEMS(list.ptr()), list.size()};
}

nb::object run_general(nb::handle group, nb::pointer_and_handle<PythonCommunicator> communicator,
                       uint8_t kind, const Program& program, const nb::list& messages,
                       nb::handle given, uint32_t root, double timeout) {
  const ObjectLock lock(communicator.h);
  const Callee callee{group.ptr(), communicator.h.ptr(), *communicator.p};
  const Duration limit = timeout > 0 ? to_duration(timeout) : callee.owner.timeout();
  return run(callee, {Kind{kind}, root, limit}, program, items_of(messages), given);
}

}  // namespace

nb::object try_objects(const Callee& callee, Kind kind, Arguments arguments) {
  const Communicator& communicator = callee.communicator();
  Options options{.timeout = callee.owner.timeout()};
  const auto read = [&](PyObject* name, PyObject* value) {
    return (name == words.root || name == words.timeout) &&
           read_option(kind, communicator, name, value, options);
  };
  if (arguments.positional.size() != 1 || !arguments.read_keywords(read)) return {};
  const ObjectCall call{kind, options.root, options.timeout};
  const Program* program = callee.owner.routes().find(call.first_round(), {});
  if (program == nullptr) return {};

  PyObject* given = arguments.positional[0];
  if ((kind == Kind::broadcast || kind == Kind::scatter) && communicator.rank() != call.root)
    return run(callee, call, *program, {}, given);
  if (kind != Kind::scatter && kind != Kind::alltoall) {
    const nb::object message = encode_for(callee, given);
    return message.is_valid() ? run(callee, call, *program, std::array{message.ptr()}, given)
                              : message;
  }
  if (!PyList_CheckExact(given) && !PyTuple_CheckExact(given)) return {};
  const nb::tuple objects{nb::handle(given)};  // pickling might change a list
  if (objects.size() != communicator.size()) return {};
  nb::list messages;
  for (const nb::handle object : objects) {
    const nb::object message = encode_for(callee, object);
    if (!message.is_valid()) return {};
    messages.append(message);
  }
  return run(callee, call, *program, items_of(messages), given);
}

void bind_objects(nb::module_& module) {
  using nb::arg;
  module.attr("OBJECT_SLOT_BYTES") = sizeof(Slot);
  module.def("run_on_objects", run_general, arg("group"), arg("communicator"), arg("kind"),
             arg("program"), arg("messages"), arg("given").none(), arg("root"), arg("timeout"));
}

}  // namespace plait
