// The compiled library's gradient rules. A server that links it statically leaves them out.

#include "jagrec/ops/builtin.hpp"

namespace jagrec {

template GradientRules<Cpu> builtin_gradient_rules<Cpu>();

}  // namespace jagrec
