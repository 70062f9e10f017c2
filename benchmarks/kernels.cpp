// Times the engine's kernels on one thread and on several, by turns, a slice at a time.
//
//     build/release/kernels_benchmark [THREADS]
//
// It prints a JSON list. A rate is in GB/s of result.
#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kernels/cpu_profile.hpp"
#include "kernels/threaded_adasum.hpp"

namespace {

using namespace plait;

constexpr size_t slice_bytes = size_t{256} << 10;
constexpr size_t most_bytes = size_t{64} << 20;
constexpr size_t turns = 21;

// In huge pages, as NumPy's arrays are.
std::byte* filled_array() {
  auto* data = static_cast<std::byte*>(std::aligned_alloc(size_t{2} << 20, most_bytes));
  madvise(data, most_bytes, MADV_HUGEPAGE);
  std::memset(data, 0x3c, most_bytes);
  return data;
}

struct Bench {
  explicit Bench(size_t threads) { pool.resize(threads); }

  void copy(size_t at) {
    pool.share(slice_bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      kernels.copy(c + at + begin, nullptr, a + at + begin, end - begin, copying);
    });
  }

  template <Scalar scalar>
  void sum(size_t at) {
    pool.share(slice_bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      const std::array<const std::byte*, 2> sources{a + at + begin, b + at + begin};
      kernels.reducer(scalar,
                      Operator::sum)({sources.data(), 2, c + at + begin, nullptr, end - begin, 1});
    });
  }

  void measure(size_t at) {
    adasum.measure(kernels.adasum(Scalar::float32), {a + at, b + at, slice_bytes}, products, b + at,
                   c + at);
  }

  void blend(size_t at) {
    adasum.blend(kernels.adasum(Scalar::float32), {a + at, b + at, slice_bytes}, {}, c + at);
  }

  // The first pass wakes the helpers and fills the caches.
  double gigabytes_a_second(void (Bench::*kernel)(size_t), size_t bytes) {
    copying = bytes == most_bytes ? cpu_profile().uncached_copy : cpu_profile().cached_copy;
    for (size_t at = 0; at < bytes; at += slice_bytes) (this->*kernel)(at);
    const Time began = Clock::now();
    for (size_t done = 0; done < most_bytes; done += slice_bytes) (this->*kernel)(done % bytes);
    return most_bytes / std::chrono::duration<double, std::nano>(Clock::now() - began).count();
  }

  static inline std::byte* const a = filled_array();
  static inline std::byte* const b = filled_array();
  static inline std::byte* const c = filled_array();
  const Kernels& kernels = *supported_kernels().front();
  ThreadPool pool;
  ThreadedAdasum adasum{pool};
  Products products;
  CopyMethod copying{};
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main(int count, char** arguments) {
  Bench one(1);
  Bench several(count > 1 ? std::max(std::atoi(arguments[1]), 1) : 2);
  const std::pair<const char*, void (Bench::*)(size_t)> kernels[]{
      {"copy", &Bench::copy},
      {"sum of float32", &Bench::sum<Scalar::float32>},
      {"sum of bfloat16", &Bench::sum<Scalar::bfloat16>},
      {"Adasum's dot products", &Bench::measure},
      {"Adasum's weighted sum", &Bench::blend}};
  const char* separator = "[";
  for (const auto& [name, kernel] : kernels) {
    for (const size_t bytes : {size_t{1} << 20, most_bytes}) {
      std::vector<double> alone;
      std::vector<double> shared;
      for (size_t turn = 0; turn < turns; ++turn) {
        alone.push_back(one.gigabytes_a_second(kernel, bytes));
        shared.push_back(several.gigabytes_a_second(kernel, bytes));
      }
      std::printf(R"(%s{"kernel": "%s", "vectors": "%s", "bytes": %zu, "threads": %zu, )"
                  R"("alone": %.2f, "together": %.2f})",
                  separator, name, one.kernels.name, bytes, several.pool.size(), median(alone),
                  median(shared));
      separator = ",\n ";
    }
  }
  std::puts("]");
}
