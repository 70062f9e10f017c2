#include "kernels/cpu_profile.hpp"

#include <algorithm>
#include <atomic>
#include <list>

#include "system/mutex.hpp"

namespace plait {
namespace {

constexpr CpuProfile unmeasured_profile;
std::atomic<const CpuProfile*> current_profile = &unmeasured_profile;

}  // namespace

const CpuProfile& cpu_profile() { return *current_profile.load(std::memory_order_acquire); }

void set_cpu_profile(const CpuProfile& profile) {
  static auto& known = *new std::list<CpuProfile>;  // never freed: threads may outlive `main`
  static Mutex mutex;
  const MutexLock lock(mutex);
  auto found = std::ranges::find(known, profile);
  if (found == known.end()) found = known.insert(found, profile);
  current_profile.store(&*found, std::memory_order_release);
}

}  // namespace plait
