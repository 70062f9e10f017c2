#include "control/door.hpp"

#include <fcntl.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "bindings/keys.hpp"

namespace plait {
namespace {

std::shared_ptr<Door> open_door(uint64_t id, const std::string& socket_name, const std::string& ip,
                                bool admits_own_user) {
  // A forked child does not have the thread that the destructor would wait for.
  return {new Door(id, open_listeners(socket_name, ip), admits_own_user), [](const Door* door) {
            if (!door->is_inherited_by_fork()) delete door;
          }};
}

// Runs `use` without the GIL, unless the door is a parent's.
void use_door(const Door& door, const std::function<void()>& use) {
  if (door.is_inherited_by_fork()) return;
  PythonCaller caller;
  caller.before_blocking();
  use();
}

void add_job(Door& door, const std::string& key_name, const nb::bytes& key,
             const nb::bytes& directory, Endpoint& endpoint) {
  Door::Job job{key_name,
                key_of(key),
                {directory.c_str(), directory.size()},
                [held = endpoint.shared_from_this()] { return held->report(); }};
  use_door(door, [&] { door.add_job(std::move(job)); });
}

// A descriptor, which is the caller's to close, and the session unless it is a Unix socket's.
nb::object take_newcomer(Door& door, double timeout) {
  std::optional<Stream> stream;
  use_door(door, [&] { stream = door.take_newcomer(Clock::now() + to_duration(timeout)); });
  if (!stream) return nb::none();
  const nb::object session = nb::cast(stream->take_tls().release(), nb::rv_policy::take_ownership);
  const int descriptor = fcntl(stream->socket().get(), F_DUPFD_CLOEXEC, 0);
  if (descriptor < 0) throw_errno("taking a newcomer's connection");
  return nb::make_tuple(descriptor, session);
}

}  // namespace

void bind_door(nb::module_& module) {
  nb::class_<Door>(module, "Door")
      .def(nb::new_(&open_door))
      .def_prop_ro("port", &Door::port)
      .def("add_key",
           [](Door& door, const std::string& name, const nb::bytes& key) {
             use_door(door, [&, copy = key_of(key)] { door.add_key(name, copy); });
           })
      .def("add_job", add_job)
      .def("remove_job",
           [](Door& door, const std::string& key_name) {
             use_door(door, [&] { door.remove_job(key_name); });
           })
      .def("take_newcomer", take_newcomer)
      .def("close", [](Door& door) { use_door(door, [&] { door.close(); }); });
}

}  // namespace plait
