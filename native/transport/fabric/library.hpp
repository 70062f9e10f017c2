// Loads libfabric at run time, and asks it for the devices that can carry plait's protocol.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/fabric/abi.hpp"

namespace plait::fabric {

// Tries the paths in turn, and returns the library's version. Once one has been loaded, it stays.
// If none can be, it throws with a line for each.
std::string load(const std::vector<std::string>& paths);
// Needs `load`.
const abi::Library& library();

// For the negative number that a call has returned.
std::string error_text(ssize_t result);
// Throws if `result` is negative. `what` completes "libfabric cannot".
void require(ssize_t result, const char* what);

struct FreeInfo {
  void operator()(abi::Info* info) const { library().fi_freeinfo(info); }
};

// One way to use one NIC.
struct Device {
  std::string provider;
  std::string domain;
  std::string ip;  // empty if the provider has addresses of its own
  size_t bits_per_second;
  std::unique_ptr<abi::Info, FreeInfo> info;
};

// In libfabric's order of preference. FI_PROVIDER narrows them.
std::vector<Device> devices();

}  // namespace plait::fabric
