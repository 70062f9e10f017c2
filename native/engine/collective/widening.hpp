// Partial results may overflow float16 although the final one fits. So a program that stores them
// runs on float32 copies of the buffers, and its output is rounded once, at the end.
#pragma once

#include "engine/collective/collective_op.hpp"
#include "system/thread_pool.hpp"

namespace plait {

class Widening {
 public:
  static bool is_needed(const CollectiveOp& operation, const Program& program) {
    const Call& call = operation.call();
    if (call.dtype->scalar != Scalar::float16 || program.rounds_once || !reduces(call.kind)) {
      return false;
    }
    // Adasum of two vectors has no partial result.
    if (call.op == Operator::adasum) return operation.communicator().size() > 2;
    return call.op != Operator::min && call.op != Operator::max;
  }

  // Converts the input, and returns the buffers to run on.
  const CollectiveBuffers& widen(const CollectiveBuffers& narrow, ThreadPool& threads);
  void narrow(const View& output, ThreadPool& threads) const;

 private:
  Workspace memory_;
  CollectiveBuffers wide_;
  UnevenBlocks uneven_;
};

}  // namespace plait
