// The other tests try each of `supported_kernels`, so it must miss none.
#include <fstream>
#include <iterator>
#include <set>

#include "check.hpp"
#include "kernels/kernels.hpp"

namespace plait::testing {
namespace {

TEST(kernels_of_every_width_that_the_processor_has_are_found) {
  std::set<std::string> expected{"portable"};
#ifdef __x86_64__
  std::ifstream file("/proc/cpuinfo");
  const std::set<std::string> flags(std::istream_iterator<std::string>(file), {});
  if (flags.contains("avx2")) expected.insert("avx2");
  if (flags.contains("avx512bw")) expected.insert("avx512");
#endif
  std::set<std::string> found;
  for (const Kernels* kernels : supported_kernels()) found.insert(kernels->name);
  CHECK(found == expected);
}

}  // namespace
}  // namespace plait::testing
