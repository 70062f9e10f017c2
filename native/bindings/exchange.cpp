#include "bindings/exchange.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace plait {
namespace {

constexpr size_t max_listed = 64;

std::string listed(const std::vector<size_t>& counts) {
  std::string text = "[";
  for (size_t i = 0; i < std::min(counts.size(), max_listed); ++i) {
    text.append(i > 0 ? ", " : "").append(std::to_string(counts[i]));
  }
  return text.append(counts.size() > max_listed ? ", ...]" : "]");
}

uint32_t hash_of(uint64_t sender, uint64_t receiver, uint64_t count) {
  return mix(mix(mix(sender + 1, receiver), count), 0) >> 32;
}

}  // namespace

std::optional<Exchange> Exchange::read(PyObject* send_counts, PyObject* recv_counts,
                                       uint32_t size) {
  std::optional<Counts> sent = read_counts(send_counts, size);
  std::optional<Counts> received = read_counts(recv_counts, size);
  if (!sent || !received) return std::nullopt;
  return Exchange{std::move(*sent), std::move(*received)};
}

uint32_t Exchange::balance(uint32_t rank) const {
  uint32_t sum = 0;
  for (size_t peer = 0; peer < sent.size(); ++peer) {
    sum += hash_of(rank, peer, sent[peer]) - hash_of(peer, rank, received.at(peer));
  }
  return sum;
}

UnevenBlocks Exchange::blocks(uint32_t rank, size_t item_bytes) const {
  return {{offsets_of(sent, item_bytes), offsets_of(received, item_bytes)}, balance(rank)};
}

std::string Exchange::describe() const {
  return "send_counts=" + listed(sent) + ", recv_counts=" + listed(received) + " in elements";
}

void bind_exchange(nb::module_& module) {
  module.def("exchange_terms",
             [](uint32_t rank, std::vector<size_t> sent, std::vector<size_t> received) {
               const Exchange exchange{std::move(sent), std::move(received)};
               return std::tuple(exchange.describe(), exchange_detail, exchange.balance(rank));
             });
}

}  // namespace plait
