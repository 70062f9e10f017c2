// The engine's objects as Python holds them.
#pragma once

#include <nanobind/nanobind.h>

#define PY_ARRAY_UNIQUE_SYMBOL plait_numpy_api
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#ifndef PLAIT_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <deque>
#include <list>
#include <set>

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

struct Flight;

// Half precision has choices of its own, since it must round once and float16 may be widened.
enum class Precision : uint8_t { other, bfloat16, float16 };

inline Precision precision_of(const DType& dtype) {
  if (dtype.scalar == Scalar::float16) return Precision::float16;
  return dtype.scalar == Scalar::bfloat16 ? Precision::bfloat16 : Precision::other;
}

struct PythonContext {
  PythonContext(std::shared_ptr<Endpoint> endpoint, uint64_t id, uint32_t rank,
                const std::vector<uint32_t>& members, double timeout);
  ~PythonContext();

  // Raises in a forked child.
  [[nodiscard]] Endpoint& usable_endpoint() const;
  std::vector<Route>& routes(Kind kind, Precision precision, uint32_t root) {
    auto& by_root = routes_[static_cast<size_t>(kind)][static_cast<size_t>(precision)];
    if (root >= by_root.size()) by_root.resize(root + size_t{1});
    return by_root[root];
  }

  // Runs or starts the operation. Unless it is detached, raises if it fails.
  void run(Operation& operation);
  [[noreturn]] void raise(const Failure& failure);
  // Raises the failure of a request that was dropped, or with `held_too` of any that nobody has
  // waited for. Each is raised once.
  void raise_unreported(bool held_too);

  std::shared_ptr<Endpoint> endpoint;
  Context context;
  std::shared_ptr<const Program> uneven_alltoall;  // its route, whatever the counts
  uint64_t collectives = 0;                        // made or refused; guarded by the GIL

  // The GIL guards these too.
  std::list<Flight*> requests;        // those not yet known to have ended well, or been reported
  std::deque<Failure> unreported;     // of requests that no longer exist
  uint64_t failed_requests_seen = 0;  // of `context.failed_requests`
  std::set<uint32_t> blamed;          // ranks that an error has named
  size_t pinning_requests = 0;

 private:
  [[nodiscard]] bool may_have_unreported() const {
    return context.failed_requests.load(std::memory_order_relaxed) != failed_requests_seen ||
           !unreported.empty();
  }
  std::optional<Failure> take_unreported(bool held_too);
  void unpin_finished();

  std::array<std::array<std::vector<std::vector<Route>>, 3>, kind_names.size()> routes_;
  bool told_of_break_ = false;
};

// A call on contiguous buffers. A send or a receive has no program.
struct FlatCall {
  Call call;
  ArrayShape shape;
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

View view_of(nb::handle arrays, const DType& dtype);
// Null unless `register_dtype` has seen the array's dtype.
const DType* known_dtype(PyArrayObject* array);

void bind_arrays(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_plain(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_program(nb::module_& module);
void bind_multicast(nb::module_& module);
void bind_endpoint(nb::module_& module);
void bind_context(nb::module_& module);
void bind_fast_path(nb::module_& module);

}  // namespace plait
