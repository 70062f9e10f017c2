// All the test framework that the native tests and the fuzzers need.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace plait::testing {

struct Test {
  const char* name;
  void (*body)();
};

inline std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

// Which case of a loop is running; a failure prints it.
inline thread_local std::string current_case;

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s %s\n", file, line, condition, current_case.c_str());
  std::abort();
}

}  // namespace plait::testing

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : ::plait::testing::fail(__FILE__, __LINE__, #__VA_ARGS__))

#define TEST(name)                                                                              \
  void name();                                                                                  \
  const bool name##_is_listed = (::plait::testing::all_tests().push_back({#name, name}), true); \
  void name()
