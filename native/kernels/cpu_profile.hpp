// What is known of each family of processors. None of it changes a result.
#pragma once

#include "kernels/kernels.hpp"

namespace plait {

struct CpuProfile {
  const char* name;
  CopyMethod uncached_copy = CopyMethod::memcpy;  // for data that no cache holds
  CopyMethod cached_copy = CopyMethod::memcpy;    // for data that is in a cache, or is wanted there
  // A reduction with two destinations writes one, and then copies it to the other.
  bool copies_after_reducing = false;

  // Python tunes programs by the rest.
  size_t uncached_from_bytes = size_t{8} << 20;  // a buffer this long is taken to be in no cache
  size_t adasum_uncached_from_bytes = size_t{32} << 20;
  size_t cached_message_bytes = size_t{256}
                                << 10;  // in shared memory, for buffers that fit a cache
  bool stages_slowly = false;           // so a long alltoall is better read from the peer's memory
  double peer_read_rate = 6e9;          // of process_vm_readv, in bytes a second
};

const CpuProfile& cpu_profile();

}  // namespace plait
