#include "crypto/openssl.hpp"

#include <dlfcn.h>

#include <cerrno>
#include <optional>
#include <system_error>

namespace plait::openssl {
namespace {

std::string& preferred_path() {
  static auto* path = new std::string;  // threads may outlive the statics
  return *path;
}

std::optional<Library> open_library(const char* path) {
  void* handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (handle == nullptr) return std::nullopt;
  Library found{};
  bool is_whole = true;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    is_whole = is_whole && function != nullptr;
  };
#define PLAIT_FIND(name, ...) find(found.name, #name);
  PLAIT_OPENSSL_FUNCTIONS(PLAIT_FIND)
#undef PLAIT_FIND
  // A rank still talks to its peers while the process's exit handlers run.
  if (!is_whole || found.OPENSSL_init_ssl(init_no_atexit, nullptr) != 1) return std::nullopt;
  return found;
}

Library load_library() {
  for (const char* path :
       {preferred_path().c_str(), "libssl.so.4", "libssl.so.3", "libssl.so.1.1"}) {
    if (const auto found = *path != 0 ? open_library(path) : std::nullopt) return *found;
  }
  throw std::system_error(ELIBACC, std::generic_category(),
                          "connections by TCP need OpenSSL 1.1.1 or later, and neither Python nor "
                          "the system has it; install libssl");
}

}  // namespace

void prefer(const std::string& path) { preferred_path() = path; }

const Library& library() {
  static const Library loaded = load_library();
  return loaded;
}

void require(bool has_succeeded, const char* what) {
  if (has_succeeded) return;
  library().ERR_clear_error();
  throw std::system_error(EPROTO, std::generic_category(), std::string("OpenSSL cannot ") + what);
}

}  // namespace plait::openssl
