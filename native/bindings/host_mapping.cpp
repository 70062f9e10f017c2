// The mapping behind an array of `Group.shared`.
#include "bindings/host_mapping.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "bindings/python.hpp"

namespace plait {
namespace {

// Shared in this process, and private in a forked child. No descriptor stays open for the child to
// map, so the private mapping is made beforehand, and the child moves it over the shared one.
class HostMapping {
 public:
  HostMapping(int fd, size_t bytes) : bytes_(bytes) {
    [[maybe_unused]] static const int handlers = pthread_atfork(
        [] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, after_fork_in_child);
    const std::scoped_lock lock(registry().mutex);
    data_ = map(fd, PROT_READ | PROT_WRITE, MAP_SHARED);
    try {
      // It takes no memory, and until it is writable it is not charged for any.
      for_child_ = map(fd, PROT_READ, MAP_PRIVATE | MAP_NORESERVE);
      registry().shared.insert(this);
      has_had_host_memory = true;
    } catch (...) {
      unmap();
      throw;
    }
  }
  HostMapping(const HostMapping&) = delete;
  HostMapping& operator=(const HostMapping&) = delete;
  ~HostMapping() {
    const std::scoped_lock lock(registry().mutex);
    registry().shared.erase(this);
    unmap();
  }

  [[nodiscard]] void* data() const { return data_; }

  static bool any_holds(const void* address) {
    const std::scoped_lock lock(registry().mutex);
    return std::ranges::any_of(registry().shared, [&](const HostMapping* each) {
      return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(each->data_) <
             each->bytes_;
    });
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::set<HostMapping*> shared;
  };

  static Registry& registry() {
    static auto* const only = new Registry;  // never freed: arrays may outlive `main`
    return *only;
  }

  static void after_fork_in_child() {
    for (HostMapping* mapping : registry().shared) mapping->make_private();
    registry().shared.clear();
    registry().mutex.unlock();
  }

  [[nodiscard]] void* map(int fd, int protection, int flags) const {
    void* address = mmap(nullptr, bytes_, protection, flags, fd, 0);
    if (address == MAP_FAILED) throw_errno("mmap");
    return address;
  }

  void unmap() {
    munmap(data_, bytes_);
    if (for_child_ != nullptr) munmap(for_child_, bytes_);
  }

  // If the kernel refuses, the child can only read: a fault is better than a write to the parent.
  void make_private() {
    const bool moved =
        mremap(for_child_, bytes_, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) != MAP_FAILED;
    if (moved) for_child_ = nullptr;
    mprotect(data_, bytes_, moved ? PROT_READ | PROT_WRITE : PROT_READ);
  }

  size_t bytes_;
  void* data_ = nullptr;
  void* for_child_ = nullptr;
};

nb::object map_host_memory(int fd, npy_intp bytes) {
  auto mapping = std::make_unique<HostMapping>(fd, bytes);
  const nb::capsule owner(mapping.get(),
                          [](void* held) noexcept { delete static_cast<HostMapping*>(held); });
  void* data = mapping.release()->data();
  return based_on(owner, PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, data));
}

bool has_host_memory(const nb::tuple& arrays) {
  for (const nb::handle item : arrays) {
    if (!PyArray_Check(item.ptr())) throw nb::type_error("expected NumPy arrays");
    auto* array = reinterpret_cast<PyArrayObject*>(item.ptr());
    if (PyArray_SIZE(array) > 0 && is_host_memory(PyArray_DATA(array))) return true;
  }
  return false;
}

}  // namespace

bool lies_in_a_host_mapping(const void* address) { return HostMapping::any_holds(address); }

void bind_host_mapping(nb::module_& module) {
  module.def("map_host_memory", map_host_memory);
  module.def("has_host_memory", has_host_memory);
}

}  // namespace plait
