// Compiled once for each instruction set, which PLAIT_KERNELS names.
#include "kernels/adasum.hpp"
#include "kernels/copies.hpp"
#include "kernels/reductions.hpp"

namespace plait {

extern const Kernels PLAIT_KERNELS;
const Kernels PLAIT_KERNELS{PLAIT_KERNELS_NAME, reducer,       adasum, copy,
                            widen_float16,      narrow_float16};

}  // namespace plait
