#include "engine/core/call.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "system/mutex.hpp"

namespace plait {
namespace {

template <class Value>
const Value& intern(const std::string& text, uint64_t number, const Value& value) {
  static Mutex mutex;
  // Never freed: threads may outlive `main`.
  static auto* const values = new std::map<std::pair<std::string, uint64_t>, Value>;
  const MutexLock lock(mutex);
  return values->try_emplace({text, number}, value).first->second;
}

}  // namespace

const Name& intern_name(const std::string& text, uint64_t hash) {
  return intern(text, hash, Name{text, hash});
}

const DType& intern_dtype(const std::string& name, size_t item_bytes,
                          std::vector<std::pair<size_t, size_t>> field_ranges) {
  const auto scalar =
      static_cast<Scalar>(std::ranges::find(scalar_names, name) - scalar_names.begin());
  DType dtype{{name, hash_text(name)}, item_bytes, scalar};
  for (size_t op = 0; op < dtype.reducers.size(); ++op) {
    dtype.reducers[op] = supported_kernels().front()->reducer(scalar, static_cast<Operator>(op));
  }
  dtype.adasum = supported_kernels().front()->adasum(scalar);
  dtype.fields = {item_bytes, std::move(field_ranges)};
  return intern(name, item_bytes, dtype);
}

const DType& pickle_dtype() {
  static const DType& dtype = intern_dtype("pickle", 1);
  return dtype;
}

const DType& any_dtype() {
  static const DType& dtype = intern_dtype("any", 1);
  return dtype;
}

Scalar scalar_with_hash(uint32_t hash) {
  static constexpr auto hashes = [] {
    std::array<uint32_t, scalar_names.size()> all{};
    std::ranges::transform(scalar_names, all.begin(), hash_text);
    return all;
  }();
  return static_cast<Scalar>(std::ranges::find(hashes, hash) - hashes.begin());
}

std::string ArrayShape::text() const {
  if (axes_ < 2) return {};
  std::string text;
  for (size_t i = 0; i < std::min<size_t>(axes_, shown_.size()); ++i) {
    text.append(i > 0 ? ", " : "(").append(shown_[i] < 0 ? "any" : std::to_string(shown_[i]));
  }
  return text + (axes_ > shown_.size() ? ", ...)" : ")");
}

std::string describe(const Call& call, std::string_view detail, std::string_view shape) {
  std::string text(kind_names[static_cast<size_t>(call.kind)]);
  const char* separator = "(";
  const auto add = [&](std::string_view key, std::string_view value) {
    text.append(std::exchange(separator, ", ")).append(key).append(value);
  };
  if (call.dtype == &pickle_dtype()) {
    add("", detail.empty() ? "an object" : detail);
  } else if (call.kind != Kind::barrier && call.kind != Kind::probe) {
    detail.empty() ? add("count=", std::to_string(call.count)) : add("", detail);
    if (!shape.empty()) add("shape=", shape);
    add("dtype=", call.dtype->name.text);
  }
  if (reduces(call.kind)) add("op=", operator_names[static_cast<size_t>(call.op)]);
  if (is_rooted(call.kind)) add("root=", std::to_string(call.root));
  if (call.algorithm != nullptr) {
    add("algorithm=", call.algorithm->text);
  } else {
    add(call.kind == Kind::send ? "destination=" : "source=",
        call.root == any_rank ? "any" : std::to_string(call.root));
    add("tag=", call.detail == any_tag ? "any" : std::to_string(call.detail));
  }
  return text + ")";
}

}  // namespace plait
