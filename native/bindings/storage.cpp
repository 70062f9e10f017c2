#include "bindings/storage.hpp"

#include <unordered_map>

#include "bindings/python.hpp"
#include "memory/shared_heap.hpp"

namespace plait {
namespace {

// Never freed.
struct StorageWords {
  nb::handle data_ptr;
  nb::handle nbytes;
  nb::handle resizable;
  nb::handle swap;
} storage_words;
std::atomic<PyObject*> pinnable_type = nullptr;

// Guards all below. No `ObjectLock`, since it must hold while torch swaps a storage's memory.
nb::ft_mutex pins_mutex;
nb::handle storage_at;
nb::handle cpu_device;

// While a storage is pinned, another owns its memory, and it only points there.
struct Pinned {
  nb::object owner;
  size_t pins;
};
std::unordered_map<PyObject*, Pinned>& pinned() {
  static auto* const storages = new std::unordered_map<PyObject*, Pinned>;  // outlives Python
  return *storages;
}

void enable_pins(nb::handle storage_type, nb::handle constructor, nb::handle device) {
  const nb::ft_lock_guard lock(pins_mutex);
  storage_at = constructor.inc_ref();
  cpu_device = device.inc_ref();
  pinnable_type = storage_type.inc_ref().ptr();
}

}  // namespace

bool storage_holds(nb::handle storage, size_t end) {
  return end <= nb::cast<size_t>(ask(storage, storage_words.nbytes));
}

// Memory that torch can resize is its own. Only memory of unknown origin is worth a system call.
bool storage_is_writable(nb::handle storage, void* data) {
  return ask(storage, storage_words.resizable).is(Py_True) ||
         SharedHeap::instance().offset_of(static_cast<std::byte*>(data), 1) || is_writable(data);
}

bool StoragePin::applies_to(nb::handle owner) {
  return owner.is_valid() && owner.type().is(pinnable_type.load());
}

StoragePin::StoragePin(nb::handle storage) {
  const nb::ft_lock_guard lock(pins_mutex);
  if (const auto known = pinned().find(storage.ptr()); known != pinned().end()) {
    ++known->second.pins;
  } else if (ask(storage, storage_words.resizable).is(Py_True)) {
    const nb::object owner = storage_at(ask(storage, storage_words.data_ptr), cpu_device,
                                        ask(storage, storage_words.nbytes));
    storage.attr(storage_words.swap)(owner);
    pinned().emplace(storage.ptr(), Pinned{owner, 1});
  } else {
    return;
  }
  storage_ = nb::borrow(storage);
}

StoragePin::~StoragePin() {
  if (!storage_.is_valid()) return;
  const nb::error_scope pending_error;
  nb::object owner;  // outlives the lock, since freeing it may run any code
  try {
    const nb::ft_lock_guard lock(pins_mutex);
    const auto entry = pinned().find(storage_.ptr());
    if (--entry->second.pins > 0) return;
    owner = std::move(entry->second.owner);
    pinned().erase(entry);
    // `share_memory_` moves even a storage that cannot be resized.
    const nb::object address = ask(owner, storage_words.data_ptr);
    if (address.equal(ask(storage_, storage_words.data_ptr))) {
      storage_.attr(storage_words.swap)(owner);
    }
  } catch (nb::python_error& error) {
    owner.inc_ref();  // the storage may still point at its memory
    error.discard_as_unraisable("unpinning a tensor");
  }
}

void bind_storage(nb::module_& module) {
  const auto word = PyUnicode_InternFromString;
  storage_words = {word("data_ptr"), word("nbytes"), word("resizable"), word("_swap_data_ptr_")};
  module.def("enable_pins", enable_pins);
  module.def("is_writable",
             [](uintptr_t address) { return is_writable(reinterpret_cast<void*>(address)); });
}

}  // namespace plait
