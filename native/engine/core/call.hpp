// What a rank asked for, and the signature by which ranks compare it.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "kernels/kernels.hpp"
#include "kernels/view.hpp"
#include "transport/frame.hpp"

namespace plait {

enum class Kind : uint8_t {
  allreduce,
  reduce,
  scan,
  exscan,
  reduce_scatter,
  custom_reduce,
  broadcast,
  allgather,
  gather,
  scatter,
  alltoall,
  custom,
  reshard,
  barrier,
  send,
  recv,
  probe,
};

constexpr std::array<std::string_view, 17> kind_names{
    "allreduce", "reduce",    "scan",   "exscan",  "reduce_scatter", "custom_reduce",
    "broadcast", "allgather", "gather", "scatter", "alltoall",       "custom",
    "reshard",   "barrier",   "send",   "recv",    "probe"};
constexpr std::array<std::string_view, 17> operator_names{
    "sum", "prod", "min",    "max",    "avg",    "band",        "bor",        "bxor",      "land",
    "lor", "lxor", "minloc", "maxloc", "adasum", "ring_adasum", "sum_adasum", "avg_adasum"};
constexpr std::array<std::string_view, 21> scalar_names{"bool",
                                                        "int8",
                                                        "int16",
                                                        "int32",
                                                        "int64",
                                                        "uint8",
                                                        "uint16",
                                                        "uint32",
                                                        "uint64",
                                                        "float16",
                                                        "bfloat16",
                                                        "float32",
                                                        "float64",
                                                        "float128",
                                                        "complex64",
                                                        "complex128",
                                                        "complex256",
                                                        "int64 with place",
                                                        "uint64 with place",
                                                        "float64 with place",
                                                        "float128 with place"};

constexpr bool reduces(Kind kind) {
  return kind == Kind::allreduce || kind == Kind::reduce || kind == Kind::scan ||
         kind == Kind::exscan || kind == Kind::reduce_scatter || kind == Kind::custom_reduce;
}
constexpr bool is_point_to_point(Kind kind) { return kind >= Kind::send; }
constexpr bool is_rooted(Kind kind) {
  return kind == Kind::reduce || kind == Kind::broadcast || kind == Kind::gather ||
         kind == Kind::scatter;
}

constexpr uint64_t mix(uint64_t a, uint64_t b) {
  a = (a ^ (a >> 32)) * 0x9e3779b97f4a7c15 + b;
  return (a ^ (a >> 29)) * 0xbf58476d1ce4e5b9;
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = text.size();
  for (const char letter : text) hash = mix(hash, static_cast<unsigned char>(letter));
  return hash;
}

// Names and dtypes are interned and never freed, so that a record of a call can outlive its
// arguments.
struct Name {
  std::string text;
  uint64_t hash;
};

struct DType {
  Name name;
  size_t item_bytes;
  Scalar scalar;
  std::array<Reducer, operator_names.size()> reducers{};
  Adasum adasum{};
  View::Fields fields;

  // Null where the operator is not defined for the type.
  [[nodiscard]] Reducer reducer(Operator op) const { return reducers[static_cast<size_t>(op)]; }
};

const Name& intern_name(const std::string& text, uint64_t hash);
const DType& intern_dtype(const std::string& name, size_t item_bytes,
                          std::vector<std::pair<size_t, size_t>> field_ranges = {});

// What a pickled object travels as.
const DType& pickle_dtype();
// That of a receive which takes the message's own, if it is one of `scalar_names`.
const DType& any_dtype();
// `Scalar::opaque` for a hash in an `Envelope` that is of no such name.
Scalar scalar_with_hash(uint32_t hash);

// An array's axes without those of length 1, as ranks compare them. A flat array matches any shape.
class ArrayShape {
 public:
  static constexpr uint32_t flat = 0;

  ArrayShape() = default;
  template <class Extent>
  explicit ArrayShape(std::span<const Extent> extents) {
    if (extents.size() < 2) return;
    uint64_t hash = 0;
    for (const Extent extent : extents) {
      if (extent == 1) continue;
      if (axes_ < shown_.size()) shown_[axes_] = extent;
      hash = mix(hash + ++axes_, extent);
    }
    if (axes_ > 1) hash_ = static_cast<uint32_t>(hash >> 32) | 1;
  }
  // For shapes that the call's detail spells out.
  static ArrayShape from_hash(uint32_t hash) {
    ArrayShape shape;
    shape.hash_ = hash;
    return shape;
  }
  static constexpr bool match(uint32_t a, uint32_t b) { return a == b || a == flat || b == flat; }

  [[nodiscard]] uint32_t hash() const { return hash_; }
  // As in "(2, 3)"; empty if there is nothing to show. A negative extent stands for any.
  [[nodiscard]] std::string text() const;

 private:
  uint32_t hash_ = flat;
  uint32_t axes_ = 0;
  std::array<int64_t, 6> shown_;
};

constexpr uint32_t any_rank = UINT32_MAX;
constexpr uint64_t any_tag = UINT64_MAX;

struct Call {
  Kind kind = Kind::barrier;
  Operator op = Operator::sum;
  uint32_t root = 0;    // or the peer of a send or a receive
  uint64_t count = 0;   // elements in a block
  uint64_t detail = 0;  // a hash of uneven counts or of fused lengths; or a tag
  const DType* dtype = nullptr;
  const Name* algorithm = nullptr;

  [[nodiscard]] uint64_t signature() const {
    const uint64_t small = uint64_t{root} << 16 | uint64_t(kind) << 8 | uint64_t(op);
    const uint64_t hash = mix(mix(dtype->name.hash ^ detail, count), mix(algorithm->hash, small));
    return hash >> (64 - CollectiveHeader::signature_bits);
  }
};

// As in "allreduce(count=4, dtype=float32, op=sum, algorithm=ring)".
std::string describe(const Call& call, std::string_view detail = {}, std::string_view shape = {});

}  // namespace plait
