#include "bindings/fast_calls.hpp"

#include <numeric>

#include "bindings/exchange.hpp"
#include "bindings/results.hpp"

// After NumPy's arrays.
#include <numpy/arrayscalars.h>

namespace plait {
namespace {

// On some processors a 64-bit division takes a twentieth of a small call's time.
size_t divide(size_t count, uint32_t parts) {
  return count <= UINT32_MAX ? static_cast<uint32_t>(count) / parts : count / parts;
}

size_t total_of(const Counts& counts) { return std::reduce(counts.begin(), counts.end()); }

// Whether an array can have so many rows of this shape. NumPy's limit leaves out empty axes.
bool can_hold(size_t rows, std::span<const npy_intp> row, const DType& dtype) {
  ptrdiff_t bytes = 0;
  if (__builtin_mul_overflow(rows, dtype.item_bytes, &bytes)) return false;
  return std::ranges::none_of(row, [&](npy_intp extent) {
    return extent != 0 && __builtin_mul_overflow(bytes, extent, &bytes);
  });
}

// Whether this rank of a gather, a reduce or an exclusive scan only gives.
bool gets_nothing(const Callee& callee, const Call& call) {
  if (call.kind == Kind::exscan) return callee.communicator().rank() == 0;
  return (call.kind == Kind::gather || call.kind == Kind::reduce) &&
         callee.communicator().rank() != call.root;
}

// Runs the call into `out`, or into a new result. Either must have `count` elements.
[[gnu::always_inline]] inline nb::object try_into(const Callee& callee, const Call& call,
                                                  Buffers& buffers, const Options& options,
                                                  ResultShape shape, size_t count) {
  if (gets_nothing(callee, call)) return try_program(callee, call, buffers, options, Py_None);
  const Plain& input = *buffers.input;
  const nb::object result =
      options.out != nullptr ? nb::borrow(options.out) : new_result(input, shape);
  if (!result.is_valid()) return {};
  const Plain output(result.ptr(), true);
  if (output.dtype != input.dtype || output.count != count || output.overlaps(input)) return {};
  buffers.output = &output;
  return try_program(callee, call, buffers, options, result);
}

// The blocks of a call with `counts`: one buffer has a block for each rank, and the other is this
// rank's block.
class CountedBlocks {
 public:
  // Fills in what `call` and `buffers` say about the blocks. They then point into this object.
  CountedBlocks(Counts lengths, size_t row, uint32_t rank, Call& call, Buffers& buffers) {
    for (size_t& length : lengths) length *= row;
    const auto [shortest, longest] = std::ranges::minmax(lengths);
    call.count = longest;
    if (shortest == longest) return;
    const size_t item_bytes = call.dtype->item_bytes;
    uneven_.offsets = {offsets_of(lengths, item_bytes),
                       offsets_of(std::span(lengths).subspan(rank, 1), item_bytes)};
    if (call.kind == Kind::allgather || call.kind == Kind::gather)
      std::swap(uneven_.offsets[0], uneven_.offsets[1]);
    detail_ = "counts in elements=" + abridge_counts(lengths);
    call.detail = hash_counts(lengths);
    buffers.uneven = &uneven_;
    buffers.detail = detail_;
  }
  CountedBlocks(const CountedBlocks&) = delete;
  CountedBlocks& operator=(const CountedBlocks&) = delete;

 private:
  UnevenBlocks uneven_;
  std::string detail_;
};

[[gnu::noinline]] nb::object try_gathered_by_counts(const Callee& callee, Call& call,
                                                    const Plain& input, const Options& options) {
  const uint32_t size = callee.communicator().size();
  Buffers buffers{&input};
  const uint32_t rank = callee.communicator().rank();
  std::optional<Counts> shares = read_counts(options.counts, size);
  if (!shares || (*shares)[rank] != input.rows()) return {};
  const size_t rows = total_of(*shares);
  const auto [fewest, most] = std::ranges::minmax(*shares);
  if (!can_hold(rows, input.row_extents(), *input.dtype) || (options.stack && fewest != most))
    return {};
  buffers.compared_rows = static_cast<npy_intp>(most);
  const size_t row = input.row_count();
  const CountedBlocks blocks(std::move(*shares), row, rank, call, buffers);
  return try_into(callee, call, buffers, options, {options.stack ? size : rows, options.stack},
                  rows * row);
}

[[gnu::noinline]] nb::object try_scattered_by_counts(const Callee& callee, Call& call,
                                                     const Plain& input, const Options& options) {
  const uint32_t size = callee.communicator().size();
  Buffers buffers{&input};
  const uint32_t rank = callee.communicator().rank();
  std::optional<Counts> shares = read_counts(options.counts, size);
  if (!shares || total_of(*shares) != input.rows()) return {};
  const size_t share = (*shares)[rank];
  const size_t row = input.row_count();
  const CountedBlocks blocks(std::move(*shares), row, rank, call, buffers);
  return try_into(callee, call, buffers, options, {share}, share * row);
}

// A scatter off its root, where only `out` tells the dtype and the length of a row.
[[gnu::noinline]] nb::object try_dealt(const Callee& callee, const Options& options) {
  const Plain output(options.out, true);
  if (output.dtype == nullptr) return {};
  Call call{Kind::scatter, Operator::sum, options.root, output.count, 0, output.dtype, nullptr};
  Buffers buffers{.output = &output};
  if (options.counts == nullptr) return try_program(callee, call, buffers, options, options.out);
  const uint32_t rank = callee.communicator().rank();
  std::optional<Counts> shares = read_counts(options.counts, callee.communicator().size());
  if (!shares) return {};
  const size_t share = (*shares)[rank];
  const size_t row = share > 0 ? output.count / share : output.row_count();
  const std::array row_extents{static_cast<npy_intp>(row)};
  if (row * share != output.count || !can_hold(total_of(*shares), row_extents, *output.dtype))
    return {};
  const CountedBlocks blocks(std::move(*shares), row, rank, call, buffers);
  return try_program(callee, call, buffers, options, options.out);
}

[[gnu::noinline]] nb::object try_exchange(const Callee& callee, const Plain& input,
                                          const Options& options) {
  const uint32_t rank = callee.communicator().rank();
  auto exchange =
      Exchange::read(options.send_counts, options.recv_counts, callee.communicator().size());
  if (!exchange) return {};
  auto& [sent, received] = *exchange;
  const size_t rows = total_of(received);
  if (total_of(sent) != input.rows() || sent[rank] != received[rank] ||
      !can_hold(rows, input.row_extents(), *input.dtype)) {
    return {};
  }
  const size_t row = input.row_count();
  for (size_t& count : sent) count *= row;
  for (size_t& count : received) count *= row;
  const UnevenBlocks uneven = exchange->blocks(rank, input.dtype->item_bytes);
  const Call call{.kind = Kind::alltoall, .detail = exchange_detail, .dtype = input.dtype};
  constexpr npy_intp any_rows = -1;
  const std::string detail = exchange->describe();
  Buffers buffers{&input, nullptr, &uneven, detail, any_rows};
  return try_into(callee, call, buffers, options, {rows}, rows * row);
}

// Where a result has one term, no kernel runs, and Python must turn the values into truths.
bool is_reduced_as_it_is(const Callee& callee, const Call& call, const DType& dtype) {
  const bool is_logical = call.op >= Operator::land && call.op <= Operator::lxor;
  if (call.kind == Kind::exscan && (is_logical || call.op == Operator::avg)) return false;
  return dtype.reducer(call.op) != nullptr &&
         (!is_logical || (call.kind != Kind::scan && callee.communicator().size() > 1));
}

// Python's numbers whose treatment needs no thought; src/plait/calls/scalars.py has the rest.
bool is_plain_number(const Callee& callee, PyObject* x, Operator op) {
  if (PyFloat_CheckExact(x)) return true;
  if (PyBool_Check(x)) return op != Operator::sum && op != Operator::prod && op != Operator::avg;
  if (!PyLong_CheckExact(x) || op == Operator::prod || op == Operator::avg) return false;
  int overflow = 0;
  const long long value = PyLong_AsLongLongAndOverflow(x, &overflow);
  const long long limit = INT64_MAX / callee.communicator().size();
  return overflow == 0 && -limit <= value && value <= limit;
}

// NOLINTNEXTLINE(misc-no-recursion): once, with an array
[[gnu::noinline]] nb::object try_scalar(const Callee& callee, Kind kind, PyObject* x,
                                        const Options& options) {
  if (options.out != nullptr || options.is_async) return {};
  const bool is_numpys = PyArray_IsScalar(x, Number) || PyArray_IsScalar(x, Bool);
  if (is_numpys ? !PyArray_CheckAnyScalarExact(x)
                : !is_plain_number(callee, x, reduces(kind) ? options.op : Operator::min)) {
    return {};
  }
  const nb::object held = checked(is_numpys ? PyArray_FromScalar(x, nullptr) : PyArray_FROM_O(x));
  nb::object result = try_collective(callee, kind, held.ptr(), options);
  if (!result.is(held)) return result;
  auto* array = reinterpret_cast<PyArrayObject*>(held.ptr());
  return checked(is_numpys ? PyArray_ToScalar(PyArray_DATA(array), array)
                           : PyArray_GETITEM(array, PyArray_BYTES(array)));
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion)
nb::object try_collective(const Callee& callee, Kind kind, PyObject* x, const Options& options) {
  if (kind == Kind::scatter && options.out != nullptr &&
      callee.communicator().rank() != options.root) {
    return try_dealt(callee, options);
  }
  Call call{kind, options.op, options.root, 0, 0, nullptr, nullptr};
  const bool is_whole = kind == Kind::allreduce || kind == Kind::scan || kind == Kind::exscan ||
                        kind == Kind::broadcast || kind == Kind::reduce;
  const bool in_place = is_whole && options.out == nullptr && !gets_nothing(callee, call);
  const Plain input(x, in_place);
  if (input.dtype == nullptr) return is_whole ? try_scalar(callee, kind, x, options) : nb::object();
  if (reduces(kind) && !is_reduced_as_it_is(callee, call, *input.dtype)) return {};
  call.count = input.count;
  call.dtype = input.dtype;

  Buffers buffers{&input, in_place ? &input : nullptr};
  if (in_place) return try_program(callee, call, buffers, options, x);

  // The uneven calls are out of line, so that the even ones do not pay for them.
  const bool gathers = kind == Kind::allgather || kind == Kind::gather;
  if (options.counts != nullptr) [[unlikely]] {
    return gathers ? try_gathered_by_counts(callee, call, input, options)
                   : try_scattered_by_counts(callee, call, input, options);
  }
  if (options.send_counts != nullptr || options.recv_counts != nullptr) [[unlikely]]
    return try_exchange(callee, input, options);

  const uint32_t size = callee.communicator().size();
  ResultShape shape{input.rows(), options.stack};
  size_t count = input.count;
  if (gathers) {
    shape.rows = options.stack ? size : size * shape.rows;
    count *= size;
  } else if (!is_whole) {
    const size_t share = divide(shape.rows, size);
    if (share * size != shape.rows || input.extents.empty()) [[unlikely]]
      return {};
    call.count = divide(count, size);
    if (kind != Kind::alltoall) {
      shape.rows = share;
      count = call.count;
    }
  }
  return try_into(callee, call, buffers, options, shape, count);
}

nb::object try_barrier(const Callee& callee, const Options& options) {
  static const DType& no_data = intern_dtype("uint8", 1);
  return try_program(callee, {.dtype = &no_data}, {}, options, Py_None);
}

}  // namespace plait
