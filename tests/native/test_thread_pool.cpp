// The pool by itself, and what is built on it.
#include <cstring>
#include <set>

#include "bytes.hpp"
#include "check.hpp"
#include "kernels/threaded_adasum.hpp"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;
constexpr size_t grain = ThreadPool::grain;

TEST(threads_of_a_pool_cover_every_byte_once) {
  ThreadPool pool;
  for (const size_t threads : {1, 4, 2, 7}) {
    pool.resize(threads);
    for (const size_t bytes : {size_t{0}, grain, 2 * grain, 3 * grain - 1, 9 * grain + 5}) {
      current_case = std::to_string(threads) + " threads, " + std::to_string(bytes) + " bytes";
      std::vector<uint8_t> visits(bytes);
      for (int turn = 0; turn < 10; ++turn) {
        if (turn == 5) std::this_thread::sleep_for(2ms);  // the helpers fall asleep
        pool.share(bytes, [&](size_t begin, size_t end, size_t part) {
          CHECK(part < threads && begin % grain == 0);
          for (size_t i = begin; i < end; ++i) ++visits[i];
        });
      }
      CHECK(visits == std::vector<uint8_t>(bytes, 10));
    }
  }
}

TEST(threads_of_a_pool_work_at_the_same_time) {
  ThreadPool pool;
  pool.resize(3);
  std::this_thread::sleep_for(5ms);
  std::atomic<int> arrived = 0;
  const Time deadline = Clock::now() + 60s;
  pool.share(3 * grain, [&](size_t /*begin*/, size_t /*end*/, size_t /*part*/) {
    for (++arrived; arrived < 3; std::this_thread::yield()) CHECK(Clock::now() < deadline);
  });
}

TEST(threads_leave_adasums_bits_alone) {
  std::mt19937 random(1);
  std::vector<double> a(40'003);
  std::vector<double> b(a.size());
  for (auto* values : {&a, &b}) {
    std::ranges::generate(*values, [&] { return std::normal_distribution()(random); });
  }
  const Pairing pair{std::as_bytes(std::span(a)).data(), std::as_bytes(std::span(b)).data(),
                     a.size() * sizeof(double)};
  for (const Kernels* kernels : supported_kernels()) {
    std::set<std::tuple<double, double, double, Bytes>> results;
    for (const size_t threads : {1, 2, 3, 8}) {
      ThreadPool pool;
      pool.resize(threads);
      ThreadedAdasum shared(pool);
      Products products;
      Bytes into(pair.bytes);
      shared.measure(kernels->adasum(Scalar::float64), pair, products, pair.second, into.data());
      CHECK(std::memcmp(into.data(), b.data(), into.size()) == 0);
      shared.blend(kernels->adasum(Scalar::float64), pair, {0.3, 0.9}, into.data());
      results.emplace(products.both, products.first, products.second, into);
    }
    CHECK(results.size() == 1);
  }
}

}  // namespace
}  // namespace plait::testing
