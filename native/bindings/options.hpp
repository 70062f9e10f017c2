// The keywords of a call on the fast path.
#pragma once

#include <algorithm>

#include "bindings/python.hpp"

namespace plait {

// Interned, as are the keywords and string constants of any call written out in source.
struct Words {
  PyObject* op;
  PyObject* out;
  PyObject* root;
  PyObject* tag;
  PyObject* timeout;
  PyObject* algorithm;
  PyObject* async_op;
  PyObject* send_counts;
  PyObject* recv_counts;
  PyObject* counts;
  PyObject* stack;
  PyObject* source;
  PyObject* destination;
  PyObject* synchronous;
  PyObject* exact;
  PyObject* status;
  PyObject* block;
  PyObject* claim;
  PyObject* send_tag;
  PyObject* recv_tag;
  std::array<PyObject*, static_cast<size_t>(Operator::adasum)> operators;  // Adasum has no route
};
inline Words words;

inline void intern_words() {
  const auto word = [](std::string_view text) {
    return PyUnicode_InternFromString(std::string(text).c_str());
  };
  words = {word("op"),          word("out"),         word("root"),
           word("tag"),         word("timeout"),     word("algorithm"),
           word("async_op"),    word("send_counts"), word("recv_counts"),
           word("counts"),      word("stack"),       word("source"),
           word("destination"), word("synchronous"), word("exact"),
           word("status"),      word("block"),       word("claim"),
           word("send_tag"),    word("recv_tag"),    {}};
  std::ranges::transform(std::span(operator_names).first(words.operators.size()),
                         words.operators.begin(), word);
}

struct Options {
  Operator op = Operator::sum;
  bool stack = false;
  bool is_async = false;
  PyObject* out = nullptr;
  PyObject* send_counts = nullptr;
  PyObject* recv_counts = nullptr;
  PyObject* counts = nullptr;
  PyObject* peer = nullptr;
  std::string_view algorithm;
  uint32_t root = 0;
  uint64_t tag = 0;
  Duration timeout;
  // Of messages alone.
  bool is_synchronous = false;
  bool is_loose = false;
  bool is_peek = false;
  bool claims = false;
  PyObject* status = nullptr;
  std::optional<uint32_t> claimed;
};

inline PyObject* unless_none(PyObject* value) { return value != Py_None ? value : nullptr; }

// The keywords that say how the arrays are cut and joined.
inline bool read_block_option(Kind kind, PyObject* name, PyObject* value, Options& options) {
  const bool gathers = kind == Kind::allgather || kind == Kind::gather;
  if (name == words.counts) {
    options.counts = unless_none(value);
    return gathers || kind == Kind::scatter || kind == Kind::reduce_scatter;
  }
  if (name == words.stack) {
    options.stack = value == Py_True;
    return gathers && PyBool_Check(value);
  }
  if (name == words.send_counts || name == words.recv_counts) {
    (name == words.send_counts ? options.send_counts : options.recv_counts) = unless_none(value);
    return kind == Kind::alltoall;
  }
  return false;
}

inline bool read_flag(PyObject* value, bool& flag) {
  flag = value == Py_True;
  return PyBool_Check(value);
}

inline bool read_timeout(PyObject* value, Options& options) {
  if (value == Py_None) return true;
  uint32_t whole = 0;
  const double seconds = PyFloat_CheckExact(value)              ? PyFloat_AS_DOUBLE(value)
                         : read_below(value, UINT32_MAX, whole) ? whole
                                                                : 0;
  if (seconds > 0) options.timeout = to_duration(seconds);
  return seconds > 0;
}

// For a collective. False leaves the call to Python.
inline bool read_option(Kind kind, const Communicator& communicator, PyObject* name,
                        PyObject* value, Options& options) {
  if (name == words.out && kind != Kind::barrier) {
    options.out = unless_none(value);
    return true;
  }
  if (name == words.op && reduces(kind)) {
    const auto* found = std::ranges::find(words.operators, value);
    if (found == words.operators.end() && PyUnicode_CheckExact(value)) {  // as read from a file
      found = std::ranges::find_if(
          words.operators, [&](PyObject* word) { return PyUnicode_Compare(word, value) == 0; });
    }
    options.op = static_cast<Operator>(found - words.operators.begin());
    return found != words.operators.end();
  }
  if (name == words.root)
    return is_rooted(kind) && read_below(value, communicator.size(), options.root);
  if (name == words.timeout) return read_timeout(value, options);
  if (name == words.async_op) return read_flag(value, options.is_async);
  if (name == words.algorithm) {
    if (PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value)) {
      options.algorithm = {static_cast<const char*>(PyUnicode_DATA(value)),
                           static_cast<size_t>(PyUnicode_GET_LENGTH(value))};
    }
    return value == Py_None || !options.algorithm.empty();
  }
  return read_block_option(kind, name, value, options);
}

}  // namespace plait
