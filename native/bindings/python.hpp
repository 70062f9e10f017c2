// The engine's objects as Python holds them.
#pragma once

#include <nanobind/nanobind.h>

#define PY_ARRAY_UNIQUE_SYMBOL plait_numpy_api
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#ifndef PLAIT_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "engine/endpoint.hpp"

namespace plait {

namespace nb = nanobind;

// Lets go of the GIL only when the engine asks, so a brief call keeps it.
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

  void resume() {
    if (released_ != nullptr) reacquire();
  }
  // Takes the GIL back, and throws what a signal handler raised meanwhile.
  void finish();

 private:
  void reacquire();

  PyThreadState* released_ = nullptr;
  bool interrupted_ = false;
};

// The program for blocks of `least` to `most` bytes.
struct Route {
  size_t least;
  size_t most;
  std::shared_ptr<const Program> program;
  std::string name;  // that a call gives as its algorithm; empty for plait's own choice
};

struct PythonContext {
  PythonContext(std::shared_ptr<Endpoint> endpoint, uint64_t id, uint32_t rank,
                const std::vector<uint32_t>& members, double timeout);
  ~PythonContext();

  // Raises in a forked child.
  [[nodiscard]] Endpoint& usable_endpoint() const;
  std::vector<Route>& routes(Kind kind, bool half, uint32_t root) {
    auto& by_root = routes_[static_cast<size_t>(kind)][half ? 1 : 0];
    if (root >= by_root.size()) by_root.resize(root + size_t{1});
    return by_root[root];
  }

  // Runs or starts the operation. Unless it is detached, raises if it fails.
  void run(Operation& operation);
  [[noreturn]] void raise(const Failure& failure);

  std::shared_ptr<Endpoint> endpoint;
  Context context;
  std::shared_ptr<const Program> uneven_alltoall;  // its route, whatever the counts
  uint64_t collectives = 0;                        // made or refused; guarded by the GIL

 private:
  std::array<std::array<std::vector<std::vector<Route>>, 2>, kind_names.size()> routes_;
  bool told_of_break_ = false;
};

// A call on contiguous buffers. A send or a receive has no program.
struct FlatCall {
  Call call;
  const Program* program;
  Duration timeout;
  std::array<std::span<std::byte>, 2> buffers;
  nb::object kept;
  const Unevenness* uneven = nullptr;
  std::string_view detail;
};
// Returns the Operation.
nb::object start_detached(nb::handle context, FlatCall flat);

inline bool read_below(PyObject* number, uint64_t limit, uint32_t& value) {
  if (!PyLong_CheckExact(number)) return false;
  int overflow = 0;
  const long long read = PyLong_AsLongLongAndOverflow(number, &overflow);
  value = static_cast<uint32_t>(read);
  return read >= 0 && static_cast<uint64_t>(read) < limit;
}

// An endless time is cut to one that a clock can hold.
Duration to_duration(double seconds);

View view_of(nb::handle arrays);
// Null unless `register_dtype` has seen the array's dtype.
const DType* known_dtype(PyArrayObject* array);

void bind_arrays(nb::module_& module);
void bind_plain(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_program(nb::module_& module);
void bind_multicast(nb::module_& module);
void bind_endpoint(nb::module_& module);
void bind_context(nb::module_& module);
void bind_fast_path(nb::module_& module);

}  // namespace plait
