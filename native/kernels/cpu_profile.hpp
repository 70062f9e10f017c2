// The loops that copy fastest on this machine. None of it changes a result.
#pragma once

#include "kernels/kernels.hpp"

namespace plait {

// The defaults hold until Python has measured the machine, in runtime/cpu_measurement.py.
struct CpuProfile {
  CopyMethod uncached_copy = CopyMethod::interleaved_non_temporal;  // for data that no cache holds
  CopyMethod cached_copy = CopyMethod::interleaved;  // for data in a cache, or wanted there
  // A reduction with two destinations writes one, and then copies it to the other.
  bool copies_after_reducing = false;

  bool operator==(const CpuProfile&) const = default;
};

// What it refers to never changes and is never freed, so an engine may keep it.
const CpuProfile& cpu_profile();

// For the engines that are made from now on.
void set_cpu_profile(const CpuProfile& profile);

}  // namespace plait
