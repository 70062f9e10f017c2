#include "bindings/mpi_exchange.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/exchange.hpp"

namespace plait {
namespace {

using BlockTypes = std::vector<const DType*>;

// An exchange in bytes, with the type that each block holds. An empty one holds none.
struct TypedExchange {
  Exchange bytes;
  BlockTypes sent;
  BlockTypes received;

  // As `Exchange::balance`, but each sender and its receiver must agree on the type too.
  [[nodiscard]] uint32_t balance(uint32_t rank) const {
    const auto term = [](uint64_t sender, uint64_t receiver, const DType* dtype) {
      return static_cast<uint32_t>(mix(mix(mix(sender + 1, receiver), dtype->name.hash), 0) >> 32);
    };
    uint32_t sum = bytes.balance(rank);
    for (size_t peer = 0; peer < bytes.sent.size(); ++peer) {
      if (bytes.sent[peer] > 0) sum += term(rank, peer, sent.at(peer));
      if (bytes.received.at(peer) > 0) sum -= term(peer, rank, received.at(peer));
    }
    return sum;
  }

  [[nodiscard]] std::string describe(const std::string& name) const {
    std::string text;
    text.reserve(128);
    text.append("for ").append(name).append(", to ranks {");
    list(bytes.sent, sent, text);
    text.append("}, from ranks {");
    list(bytes.received, received, text);
    return std::move(text.append("}"));
  }

 private:
  static void list(const Counts& lengths, const BlockTypes& types, std::string& text) {
    constexpr size_t max_blocks = 16;
    size_t blocks = 0;
    for (size_t peer = 0; peer < lengths.size() && blocks <= max_blocks; ++peer) {
      if (lengths[peer] == 0) continue;
      text.append(blocks > 0 ? ", " : "");
      if (++blocks > max_blocks) {
        text.append("...");
      } else {
        const DType& dtype = *types.at(peer);
        text.append(std::to_string(peer)).append(": ");
        text.append(std::to_string(lengths[peer] / dtype.item_bytes)).append(" ");
        text.append(dtype.name.text);
      }
    }
  }
};

// False unless the side is empty or its array is plain.
bool read_side(const MpiSide& side, bool writable, std::optional<Plain>& plain, Counts& lengths,
               BlockTypes& types) {
  lengths = side.counts;
  if (!side.array.is_valid()) return true;
  const DType* dtype = plain.emplace(side.array.ptr(), writable).dtype;
  if (dtype == nullptr) return false;
  for (size_t& length : lengths) length *= dtype->item_bytes;
  types.assign(lengths.size(), dtype);
  return true;
}

}  // namespace

nb::object try_mpi_exchange(const Callee& callee, const std::string& name, const MpiSide& sent,
                            const MpiSide& received, const Options& options) {
  static const DType& raw = intern_dtype("uint8", 1);
  const uint32_t rank = callee.communicator().rank();
  std::optional<Plain> input;
  std::optional<Plain> output;
  TypedExchange exchange;
  if (!read_side(sent, false, input, exchange.bytes.sent, exchange.sent) ||
      !read_side(received, true, output, exchange.bytes.received, exchange.received) ||
      exchange.bytes.sent[rank] != exchange.bytes.received[rank] ||
      (input && output && input->overlaps(*output))) {
    return {};
  }
  UnevenBlocks uneven = exchange.bytes.blocks(rank, 1);
  uneven.balance = exchange.balance(rank);
  const std::string detail = exchange.describe(name);
  const Call call{.kind = Kind::alltoall, .detail = hash_text(name), .dtype = &raw};
  const Buffers buffers{input ? &*input : nullptr, output ? &*output : nullptr, &uneven, detail};
  return try_program(callee, call, buffers, options, Py_None);
}

void bind_mpi_exchange(nb::module_& module) {
  module.def("mpi_exchange_terms", [](const std::string& name, uint32_t rank, Counts sent,
                                      BlockTypes sent_types, Counts received,
                                      BlockTypes received_types) {
    const TypedExchange exchange{
        {std::move(sent), std::move(received)}, std::move(sent_types), std::move(received_types)};
    return std::tuple(exchange.describe(name), hash_text(name), exchange.balance(rank));
  });
}

}  // namespace plait
