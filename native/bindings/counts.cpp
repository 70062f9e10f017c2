#include "bindings/counts.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <charconv>

namespace plait {
namespace {

std::optional<Counts> read_count_array(PyArrayObject* array, uint32_t size) {
  if (PyArray_TYPE(array) != NPY_INT64 || !PyArray_ISBEHAVED_RO(array) ||
      PyArray_NDIM(array) != 1 || PyArray_DIM(array, 0) != size) {
    return std::nullopt;
  }
  Counts counts(size);
  for (uint32_t rank = 0; rank < size; ++rank) {
    counts[rank] = *static_cast<const int64_t*>(PyArray_GETPTR1(array, rank));
    if (counts[rank] >= UINT32_MAX) return std::nullopt;  // or negative
  }
  return counts;
}

}  // namespace

std::optional<Counts> read_counts(PyObject* given, uint32_t size) {
  if (given == nullptr) return std::nullopt;
  if (PyArray_CheckExact(given))
    return read_count_array(reinterpret_cast<PyArrayObject*>(given), size);
  if (!PyList_CheckExact(given) && !PyTuple_CheckExact(given)) return std::nullopt;
  const ObjectLock lock(given);
  if (Py_SIZE(given) != size) return std::nullopt;
  PyObject* const* items = PySequence_Fast_ITEMS(given);
  Counts counts(size);
  for (uint32_t rank = 0; rank < size; ++rank) {
    uint32_t count = 0;
    if (!read_below(items[rank], UINT32_MAX, count)) return std::nullopt;
    counts[rank] = count;
  }
  return counts;
}

std::vector<size_t> offsets_of(std::span<const size_t> counts, size_t item_bytes) {
  std::vector<size_t> offsets(counts.size() + 1);
  for (size_t i = 0; i < counts.size(); ++i) offsets[i + 1] = offsets[i] + counts[i] * item_bytes;
  return offsets;
}

uint64_t hash_counts(std::span<const size_t> counts) {
  uint64_t hash = counts.size();
  for (const size_t count : counts) hash = mix(hash + 1, count);
  return hash;
}

std::string abridge_counts(std::span<const size_t> counts) {
  const size_t shown = counts.size() <= 64 ? counts.size() : 8;
  std::string text = "[";
  for (size_t i = 0; i < shown; ++i) {
    text.append(i > 0 ? ", " : "").append(std::to_string(counts[i]));
  }
  text.append("]");
  if (shown == counts.size()) return text;
  std::array<char, 16> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), hash_counts(counts), 16).ptr;
  text.append(" and ").append(std::to_string(counts.size() - shown)).append(" more, hash ");
  return text.append(digits.data(), end);
}

void bind_counts(nb::module_& module) {
  module.def("count_terms", [](const Counts& counts) {
    return std::pair(abridge_counts(counts), hash_counts(counts));
  });
}

}  // namespace plait
