// Every op, compiled inside the namespace of the tier that includes this file.

namespace {
#include "tiers/vector.h"

#include "matmul/linear.h"

#include "ops/activation.h"
#include "ops/norm.h"
#include "ops/rope.h"
#include "ops/moe.h"
#include "ops/conv.h"
#include "ops/scan.h"
#include "ops/delta.h"
#include "ops/attention.h"
#include "ops/sample.h"
#include "ops/probe.h"

constexpr Kernels kOps = {
    kName, scale_rows, linear<multiply<>>, route, moe<multiply<>>, conv, scan, delta, remember, attention, rope, rms_norm,
    add, relu2, silu_gate, sigmoid_gate, unzip, log_softmax, sample, probe,
};

// A tier that is this one with other matrix products.
template <Multiply multiply>
constexpr Kernels with_products(const char* name) {
  Kernels kernels = kOps;
  kernels.name = name;
  kernels.linear = linear<multiply>;
  kernels.moe = moe<multiply>;
  return kernels;
}
}  // namespace

extern const Kernels kKernels = kOps;
