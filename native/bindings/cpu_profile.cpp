// Python times the ways of copying, and names the fastest.
#include "kernels/cpu_profile.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <limits>

#include "bindings/python.hpp"
#include "kernels/copy_trial.hpp"

namespace plait {
namespace {

namespace nb = nanobind;

using TrialMemory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// It keeps the GIL, if there is one, for its few milliseconds, so that no thread spoils the time.
double seconds_of_trial(const TrialMemory& memory, const std::vector<int>& cores, int runs,
                        double timeout, TrialPattern pattern, size_t bytes, size_t slice_bytes,
                        size_t skew, CopyMethod staging_copy, CopyMethod output_copy,
                        bool copies_after_reducing) {
  using FloatSeconds = std::chrono::duration<double>;
  const Time deadline = Clock::now() + std::chrono::duration_cast<Duration>(FloatSeconds(timeout));
  const std::span whole(reinterpret_cast<std::byte*>(memory.data()), memory.size());
  PythonCaller caller;
  if (!has_gil) caller.before_blocking();
  const auto took = time_trial(
      {pattern, bytes, slice_bytes, skew, staging_copy, output_copy, copies_after_reducing}, whole,
      cores, runs, deadline);
  return took ? FloatSeconds(*took).count() : std::numeric_limits<double>::infinity();
}

}  // namespace

void bind_cpu_profile(nb::module_& module) {
  nb::enum_<CopyMethod>(module, "CopyMethod")
      .value("memcpy", CopyMethod::memcpy)
      .value("vector_loop", CopyMethod::vector_loop)
      .value("interleaved", CopyMethod::interleaved)
      .value("non_temporal", CopyMethod::non_temporal)
      .value("interleaved_non_temporal", CopyMethod::interleaved_non_temporal);
  nb::enum_<TrialPattern>(module, "TrialPattern")
      .value("mapped", TrialPattern::mapped)
      .value("peer_read", TrialPattern::peer_read)
      .value("staged", TrialPattern::staged)
      .value("allreduce", TrialPattern::allreduce);
  module.attr("KERNELS") = supported_kernels().front()->name;
  module.def("set_cpu_profile", [](CopyMethod uncached, CopyMethod cached, bool copies_after) {
    set_cpu_profile({uncached, cached, copies_after});
  });
  module.def("trial_memory_bytes", CopyTrial::memory_for);
  module.def("time_trial", seconds_of_trial);
}

}  // namespace plait
