#include "transport/fabric/library.hpp"

#include <dlfcn.h>
#include <netdb.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <stdexcept>

#include "system/mutex.hpp"
#include "transport/frame.hpp"

namespace plait::fabric {
namespace {

constexpr uint32_t oldest_version = abi::version(1, 11);
// From this one on, efa reads with the device's RDMA instead of emulating it.
constexpr uint32_t wanted_version = abi::version(1, 18);

// Held while libraries load, or one thread could keep the handlers that another is to take away.
Mutex loading;
abi::Library loaded_library{};

// The libraries of some providers take over SIGINT and SIGSEGV as they load.
class SignalHandlersKept {
 public:
  SignalHandlersKept() {
    for (size_t i = 0; i < numbers.size(); ++i) sigaction(numbers[i], nullptr, &handlers_[i]);
  }
  SignalHandlersKept(const SignalHandlersKept&) = delete;
  SignalHandlersKept& operator=(const SignalHandlersKept&) = delete;
  ~SignalHandlersKept() {
    for (size_t i = 0; i < numbers.size(); ++i) sigaction(numbers[i], &handlers_[i], nullptr);
  }

 private:
  static constexpr std::array numbers{SIGINT, SIGTERM, SIGABRT, SIGSEGV, SIGBUS, SIGILL};
  std::array<struct sigaction, numbers.size()> handlers_{};
};

// Returns why it failed, if it did.
std::string try_to_load(const std::string& path) {
  const SignalHandlersKept kept;
  void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (handle == nullptr) return dlerror();  // NOLINT(concurrency-mt-unsafe): glibc's is per thread
  abi::Library found{};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    return function != nullptr;
  };
  const bool is_whole =
      find(found.fi_version, "fi_version") && find(found.fi_getinfo, "fi_getinfo") &&
      find(found.fi_dupinfo, "fi_dupinfo") && find(found.fi_freeinfo, "fi_freeinfo") &&
      find(found.fi_fabric, "fi_fabric") && find(found.fi_strerror, "fi_strerror");
  if (!is_whole || found.fi_version() < oldest_version) return path + ": it is too old";
  loaded_library = found;
  return {};
}

// What plait needs of a provider, and all that it can do for one.
std::unique_ptr<abi::Info, FreeInfo> make_hints() {
  std::unique_ptr<abi::Info, FreeInfo> hints(library().fi_dupinfo(nullptr));
  if (!hints) throw std::bad_alloc();
  hints->caps = abi::msg | abi::rma | abi::send | abi::recv | abi::read | abi::remote_read;
  hints->mode = abi::context | abi::context2;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = abi::order_sas;
  hints->ep_attr->type = abi::ep_rdm;
  hints->ep_attr->max_msg_size = max_frame_bytes;
  abi::DomainAttr& domain = *hints->domain_attr;
  domain.threading = abi::thread_domain;
  domain.data_progress = abi::progress_manual;
  domain.resource_mgmt = abi::rm_enabled;
  domain.mr_mode =
      abi::mr_local | abi::mr_virt_addr | abi::mr_allocated | abi::mr_prov_key | abi::mr_endpoint;
  return hints;
}

std::string ip_of(const abi::Info& info) {
  std::array<char, NI_MAXHOST> text{};
  if (info.addr_format >= abi::sockaddr_any && info.addr_format <= abi::sockaddr_in6 &&
      info.src_addr != nullptr) {
    getnameinfo(static_cast<const sockaddr*>(info.src_addr),
                static_cast<socklen_t>(info.src_addrlen), text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
  }
  return text.data();
}

}  // namespace

std::string load(const std::vector<std::string>& paths) {
  const MutexLock lock(loading);
  std::string failures;
  for (const std::string& path : paths) {
    if (loaded_library.fi_version == nullptr) failures += try_to_load(path) + "\n";
  }
  if (loaded_library.fi_version == nullptr) throw std::runtime_error(failures);
  const uint32_t version = loaded_library.fi_version();
  return std::to_string(version >> 16) + "." + std::to_string(version & 0xffff);
}

const abi::Library& library() { return loaded_library; }

std::string error_text(ssize_t result) { return library().fi_strerror(static_cast<int>(-result)); }

void require(ssize_t result, const char* what) {
  if (result >= 0) return;
  throw std::runtime_error(std::string("libfabric cannot ") + what + ": " + error_text(result) +
                           " (FI_LOG_LEVEL=warn shows why)");
}

std::vector<Device> devices() {
  const MutexLock lock(loading);
  const SignalHandlersKept kept;  // the first call loads the providers
  abi::Info* first = nullptr;
  const int result = library().fi_getinfo(std::min(library().fi_version(), wanted_version), nullptr,
                                          nullptr, 0, make_hints().get(), &first);
  if (result != -ENODATA) require(result, "list its devices");
  const std::unique_ptr<abi::Info, FreeInfo> list(first);
  std::vector<Device> found;
  for (const abi::Info* info = first; info != nullptr; info = info->next) {
    const bool has_speed = info->nic != nullptr && info->nic->link_attr != nullptr;
    found.push_back({info->fabric_attr->prov_name, info->domain_attr->name, ip_of(*info),
                     has_speed ? info->nic->link_attr->speed : 0,
                     std::unique_ptr<abi::Info, FreeInfo>(library().fi_dupinfo(info))});
    if (!found.back().info) throw std::bad_alloc();
  }
  return found;
}

}  // namespace plait::fabric
