// Every elementwise op, and the only place that knows of each. A row gives the op, its public function, its kernel for
// every instruction set and for CUDA, its gradient and its entry in the reference:
//
//     JAGREC_ROW(function, "op name", operands, types, formula, gradient of a, of b, of c)
//
// The formula is over a, b and c, which are vectors of floats, single floats or integers, with `zero`, `one` and the
// functions of vector_math.inc. The gradients are over the tensors a, b and c, the output y and its gradient g, with
// `none` for an operand that has none. A JAGREC_INTERNAL_ROW's function is in `detail`.
//
// Define JAGREC_ROW, and include this file.

#ifndef JAGREC_INTERNAL_ROW
#define JAGREC_INTERNAL_ROW JAGREC_ROW
#endif

// clang-format off
JAGREC_INTERNAL_ROW(negate, "negate", 1, numbers, -a, -g)
JAGREC_INTERNAL_ROW(add, "add", 2, numbers, a + b, g, g)
JAGREC_INTERNAL_ROW(subtract, "subtract", 2, numbers, a - b, g, -g)
JAGREC_INTERNAL_ROW(multiply, "multiply", 2, numbers, a * b, g * b, g * a)
JAGREC_INTERNAL_ROW(divide, "divide", 2, floats, a / b, g / b, -g * y / b)
JAGREC_ROW(floor_divide, "jagrec.floor_divide", 2, numbers, floor_divide(a, b), none, none)
JAGREC_ROW(remainder, "jagrec.remainder", 2, numbers, remainder(a, b), g, -g * floor_divide(a, b))
JAGREC_ROW(abs, "abs", 1, numbers, abs(a), g * sign(a))
JAGREC_ROW(sign, "jagrec.sign", 1, numbers, a > zero ? one : a < zero ? -one : zero, none)
JAGREC_ROW(square, "jagrec.square", 1, numbers, a * a, 2.0F * g * a)
// At a tie, each side gets half, as in PyTorch.
JAGREC_ROW(maximum, "maximum", 2, numbers, maximum(a, b),
           where(eq(a, b), 0.5F * g, gate(g, a - b)), where(eq(a, b), 0.5F * g, gate(g, b - a)))
JAGREC_ROW(minimum, "minimum", 2, numbers, minimum(a, b),
           where(eq(a, b), 0.5F * g, gate(g, b - a)), where(eq(a, b), 0.5F * g, gate(g, a - b)))
JAGREC_ROW(clamp, "jagrec.clamp", 3, numbers, minimum(maximum(a, b), c),
           where(ge(a, b) & le(a, c), g, 0.0F), where(lt(a, b) & lt(b, c), g, 0.0F), where(gt(a, c) | lt(c, b), g, 0.0F))

JAGREC_ROW(floor, "jagrec.floor", 1, floats, floor(a), none)
JAGREC_ROW(ceil, "jagrec.ceil", 1, floats, -floor(-a), none)
JAGREC_ROW(round, "jagrec.round", 1, floats, round_to_even(a), none)
JAGREC_ROW(sqrt, "sqrt", 1, floats, sqrt(a), g / (2.0F * y))
JAGREC_ROW(rsqrt, "jagrec.rsqrt", 1, floats, one / sqrt(a), -0.5F * g * y * y * y)
JAGREC_ROW(pow, "jagrec.pow", 2, floats, pow(a, b),
           where(eq(b, 0.0F), 0.0F, g * b * pow(a, b - 1.0F)), where(eq(a, 0.0F) & ge(b, 0.0F), 0.0F, g * y * log(a)))
JAGREC_ROW(exp, "exp", 1, floats, exp(a), g * y)
JAGREC_ROW(expm1, "jagrec.expm1", 1, floats, expm1(a), g * (y + 1.0F))
JAGREC_ROW(log, "log", 1, floats, log(a), g / a)
JAGREC_ROW(log1p, "jagrec.log1p", 1, floats, log1p(a), g / (a + 1.0F))
JAGREC_ROW(erf, "jagrec.erf", 1, floats, erf(a), 1.12837917F * g * exp(-square(a)))
JAGREC_ROW(sin, "jagrec.sin", 1, floats, sin(a), g * cos(a))
JAGREC_ROW(cos, "jagrec.cos", 1, floats, cos(a), -g * sin(a))
JAGREC_ROW(atan2, "jagrec.atan2", 2, floats, atan2(a, b), g * b / (square(a) + square(b)), -g * a / (square(a) + square(b)))

JAGREC_ROW(relu, "relu", 1, floats, a < zero ? zero : a, gate(g, y))
JAGREC_ROW(leaky_relu, "jagrec.leaky_relu", 2, floats, a > zero ? a : a * b, where(gt(a, 0.0F), g, g * b), gate(g * a, -a))
JAGREC_ROW(elu, "jagrec.elu", 2, floats, a > zero ? a : b * expm1(a), where(gt(a, 0.0F), g, g * (y + b)), gate(g * expm1(a), -a))
JAGREC_ROW(sigmoid, "sigmoid", 1, floats, sigmoid(a), g * y * (1.0F - y))
JAGREC_ROW(tanh, "tanh", 1, floats, tanh(a), g * (1.0F - y * y))
JAGREC_ROW(silu, "jagrec.silu", 1, floats, a * sigmoid(a), g * sigmoid(a) * (1.0F + a - y))
JAGREC_ROW(softplus, "jagrec.softplus", 1, floats, maximum(a, zero) + log1p(exp(-abs(a))), g * sigmoid(a))
JAGREC_ROW(gelu, "jagrec.gelu", 1, floats, 0.5F * a * erfc(-0.707106781F * a),
           g * (0.5F + 0.5F * erf(0.707106781F * a) + 0.398942280F * a * exp(-0.5F * square(a))))
JAGREC_ROW(gelu_tanh, "jagrec.gelu_tanh", 1, floats, a * sigmoid(a * (1.59576912F + 0.0713548163F * a * a)),
           g * sigmoid(a * (1.59576912F + 0.0713548163F * square(a))) *
               (1.0F + (a - y) * (1.59576912F + 0.214064449F * square(a))))

JAGREC_ROW(eq, "jagrec.eq", 2, comparison, a == b ? one : zero, none)
JAGREC_ROW(ne, "jagrec.ne", 2, comparison, a == b ? zero : one, none)
JAGREC_INTERNAL_ROW(lt, "jagrec.lt", 2, comparison, a < b ? one : zero, none)
JAGREC_INTERNAL_ROW(le, "jagrec.le", 2, comparison, a <= b ? one : zero, none)
JAGREC_INTERNAL_ROW(gt, "jagrec.gt", 2, comparison, a > b ? one : zero, none)
JAGREC_INTERNAL_ROW(ge, "jagrec.ge", 2, comparison, a >= b ? one : zero, none)
JAGREC_INTERNAL_ROW(bitwise_and, "jagrec.bitwise_and", 2, integers, a & b, none)
JAGREC_INTERNAL_ROW(bitwise_or, "jagrec.bitwise_or", 2, integers, a | b, none)
JAGREC_INTERNAL_ROW(bitwise_xor, "jagrec.bitwise_xor", 2, integers, a ^ b, none)
JAGREC_ROW(where, "jagrec.where", 3, selection, a == zero ? c : b, none, where(mask, g, 0.0F), where(mask, 0.0F, g))

JAGREC_INTERNAL_ROW(gate, "jagrec.gate", 2, floats, b > zero ? a : zero, gate(g, b), none)
JAGREC_INTERNAL_ROW(squared_error, "squared_error", 2, loss, (a - b) * (a - b), 2.0F * g * (a - b), 2.0F * g * (b - a))
JAGREC_INTERNAL_ROW(logistic_loss, "logistic_loss", 2, loss, maximum(a, zero) - a * b + log1p(exp(-abs(a))),
                    g * (sigmoid(a) - b), -g * a)
// clang-format on

#undef JAGREC_ROW
#undef JAGREC_INTERNAL_ROW
