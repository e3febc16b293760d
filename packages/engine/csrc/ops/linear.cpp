// Matrix multiplication by packed weights, with the bias and the activation fused in.
#include "ops/linear.h"

namespace {

const Registration linear_op("linear", [](const Arguments& args) {
  return make_op_for<Linear, float, Half, BFloat>(args, "weight");
});

}  // namespace
