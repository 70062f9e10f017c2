// Runs the tests whose names contain the argument, or all of them.
#include <string_view>

#include "check.hpp"

// ThreadSanitizer does not see OpenSSL's atomics, and would take what they guard for a race.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "called_from_lib:libcrypto.so\ncalled_from_lib:libssl.so\n";
}

int main(int count, char** arguments) {
  const std::string_view wanted = count > 1 ? arguments[1] : "";
  int passed = 0;
  for (const auto& [name, body] : plait::testing::all_tests()) {
    if (std::string_view(name).find(wanted) == std::string_view::npos) continue;
    std::fprintf(stderr, "%s\n", name);
    plait::testing::current_case.clear();
    body();
    ++passed;
  }
  std::fprintf(stderr, "%d native tests passed\n", passed);
  return passed > 0 ? 0 : 1;
}
