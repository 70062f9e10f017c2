// The storage behind a PyTorch tensor, which may be freed, resized or mapped read-only.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

namespace plait {

namespace nb = nanobind;

// Whether the storage has memory for the tensor's first `end` bytes, counted from its own start.
bool storage_holds(nb::handle storage, size_t end);
// `data` lies within the storage.
bool storage_is_writable(nb::handle storage, void* data);

// Keeps a storage's memory where it is: torch refuses to resize it meanwhile.
class StoragePin {
 public:
  // Whether the object is a storage, and this release of torch can pin it.
  static bool applies_to(nb::handle owner);

  explicit StoragePin(nb::handle storage);
  StoragePin(StoragePin&&) = default;
  ~StoragePin();

 private:
  nb::object storage_;
};

void bind_storage(nb::module_& module);

}  // namespace plait
