// Adasum's kernels on a pool of threads, with the same bits for any number of them.
#pragma once

#include <vector>

#include "kernels/kernels.hpp"
#include "system/thread_pool.hpp"

namespace plait {

class ThreadedAdasum {
 public:
  explicit ThreadedAdasum(ThreadPool& threads) : threads_(threads) {}

  // Each grain has dot products of its own, and they are added up in order.
  void measure(const Adasum& kernels, const Pairing& pair, Products& products,
               const std::byte* kept, std::byte* into) {
    constexpr size_t grain = ThreadPool::grain;
    by_grain_.assign(round_up(pair.bytes, grain) / grain, {});
    threads_.share(pair.bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      for (size_t at = begin; at < end; at += grain) {
        kernels.measure(pair.part(at, std::min(at + grain, end)), by_grain_[at / grain], kept + at,
                        into + at);
      }
    });
    for (const Products& each : by_grain_) products = products + each;
  }

  void blend(const Adasum& kernels, const Pairing& pair, Weights weights, std::byte* into) {
    threads_.share(pair.bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      kernels.blend(pair.part(begin, end), weights, into + begin);
    });
  }

 private:
  ThreadPool& threads_;
  std::vector<Products> by_grain_;
};

}  // namespace plait
