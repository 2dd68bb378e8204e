// The functions that elementwise formulas are made of, written once over `Lanes`: the vectors of each instruction set,
// as cpu/simd/for_each_set.inc includes it, or the single floats of a GPU's thread. Those that models spend time in are
// polynomials, good to a few units in the last place. The rest call the C library for each lane.

using Floats = Lanes::Vector;
using Bits = Lanes::Bits;

JAGREC_TARGET inline Floats splat(float number) { return Lanes::broadcast(number); }
JAGREC_TARGET inline Bits bits_of(Floats x) { return __builtin_bit_cast(Bits, x); }
JAGREC_TARGET inline Floats from_bits(Bits bits) { return __builtin_bit_cast(Floats, bits); }

JAGREC_TARGET inline Floats abs(Floats x) { return from_bits(bits_of(x) & 0x7FFF'FFFF); }
JAGREC_TARGET inline Floats sqrt(Floats x) { return Lanes::sqrt(x); }

JAGREC_TARGET inline Floats with_sign_of(Floats magnitude, Floats x) {
  return from_bits((bits_of(magnitude) & 0x7FFF'FFFF) | (bits_of(x) & ~0x7FFF'FFFF));
}

// Where neither comparison holds, one side is NaN and so is the sum.
JAGREC_TARGET inline Floats maximum(Floats a, Floats b) { return a < b ? b : b <= a ? a : a + b; }
JAGREC_TARGET inline Floats minimum(Floats a, Floats b) { return b < a ? b : a <= b ? a : a + b; }

/// The coefficients start with the highest power's.
template <class... Lower>
JAGREC_TARGET inline Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats sum = splat(highest);
  ((sum = Lanes::multiply_add(sum, x, splat(lower))), ...);
  return sum;
}

/// e^r − 1 by its Taylor series, for |r| up to ½ ln 2.
JAGREC_TARGET inline Floats small_expm1(Floats r) {
  return Lanes::multiply_add(polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F), r * r, r);
}

/// 2^n · e^r, where x = n ln 2 + r. ln 2 is in two parts, of which n times the first is exact.
JAGREC_TARGET inline Floats exp(Floats x) {
  x = Lanes::at_most(Lanes::at_least(x, splat(-104.0F)), splat(89.0F));
  const Floats biased = Lanes::multiply_add(x, splat(1.44269504F), splat(254.5F));
  const Bits twice_biased = Lanes::to_integers(biased > Floats{} ? biased : Floats{});  // NaN has no integer.
  const Floats n = Lanes::to_floats(twice_biased - 254);
  const Floats r = Lanes::multiply_add(n, splat(2.12194440e-4F), Lanes::multiply_add(n, splat(-0.693359375F), x));
  // 2^n is two factors, since it may be beyond the normal floats.
  const Bits half = twice_biased >> 1;
  return (small_expm1(r) + 1.0F) * from_bits(half << 23) * from_bits((twice_biased - half) << 23);
}

JAGREC_TARGET inline Floats expm1(Floats x) { return abs(x) < splat(0.34F) ? small_expm1(x) : exp(x) - 1.0F; }

/// n ln 2 + ln m, where x = 2^n · m and m is within √2 of 1. ln m = 2 atanh s, for s = (m − 1) / (m + 1).
JAGREC_TARGET inline Floats log(Floats x) {
  constexpr int root_half = 0x3F35'04F3;
  const Floats infinity = from_bits(Bits{} + 0x7F80'0000);
  const Floats least_normal = splat(0x1p-126F);
  const Bits shifted = bits_of(abs(x < least_normal ? x * 0x1p23F : x)) - root_half;
  const Floats n = Lanes::to_floats(shifted >> 23) - (x < least_normal ? splat(23.0F) : Floats{});
  const Floats m = from_bits((shifted & 0x7F'FFFF) + root_half);
  const Floats s = (m - 1.0F) / (m + 1.0F);
  const Floats of_m = s * polynomial(s * s, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
  const Floats finite =
      Lanes::multiply_add(n, splat(0.693359375F), Lanes::multiply_add(n, splat(-2.12194440e-4F), of_m));
  const Floats not_positive = x == Floats{} ? -infinity : from_bits(Bits{} + 0x7FC0'0000);
  return x > Floats{} ? (x < infinity ? finite : x) : not_positive;
}

/// The quotient makes up for what 1 + x has rounded away.
JAGREC_TARGET inline Floats log1p(Floats x) {
  const Floats sum = x + 1.0F;
  const Floats rounded = sum - 1.0F;
  return rounded == Floats{} ? x : log(sum) * (rounded == x ? splat(1.0F) : x / rounded);
}

/// e^−r, for |r| up to ½ ln 2. The polynomial has the least relative error, 9e-8, for its degree.
JAGREC_TARGET inline Floats small_exp_of_minus(Floats r) {
  return polynomial(r, -0.00829028338F, 0.0418980978F, -0.166676372F, 0.499991477F, -0.999999702F, 1.0F);
}

/// 1 / (1 + 2^n · e^r), where −x = n ln 2 + r. Both sides of the fraction are scaled by 2^−32, so 2^n is always a
/// normal float, which saves half the steps of `exp`.
JAGREC_TARGET inline Floats sigmoid(Floats x) {
  constexpr int rounder_bits = 0x4B40'0000 + 127 - 32;  // Adding this float leaves that exponent in the last bits.
  x = Lanes::at_most(Lanes::at_least(x, splat(-104.0F)), splat(20.0F));
  const Bits rounded = bits_of(Lanes::multiply_add(x, splat(-1.44269504F), from_bits(Bits{} + rounder_bits)));
  const Floats n = Lanes::to_floats(rounded - rounder_bits);
  const Floats minus_r = Lanes::multiply_add(n, splat(-2.12194440e-4F), Lanes::multiply_add(n, splat(0.693359375F), x));
  return 0x1p-32F / Lanes::multiply_add(small_exp_of_minus(minus_r), from_bits(rounded << 23), splat(0x1p-32F));
}

JAGREC_TARGET inline Floats tanh(Floats x) {
  const Floats e = expm1(-2.0F * abs(x));
  return with_sign_of(e / (e + 2.0F), x);
}

/// t · exp(p(t) − x²) for t = 1 / (1 + |x|/2), where p is a least-squares fit at Chebyshev points.
JAGREC_TARGET inline Floats erfc(Floats x) {
  const Floats t = 2.0F / (abs(x) + 2.0F);
  const Floats p = polynomial(t - 0.5F, 0.148059829F, -0.0316049274F, -0.262109998F, 0.108852846F, 0.279261904F,
                              -0.157656501F, -0.375058784F, 0.189366151F, 1.34528541F, -0.671794061F);
  const Floats tail = t * exp(Lanes::multiply_add(-x, x, p));
  return x < Floats{} ? 2.0F - tail : tail;
}

/// Below 1, a fit of erf(x) / x in x².
JAGREC_TARGET inline Floats erf(Floats x) {
  const Floats near_zero = x * polynomial(x * x, 7.88249711e-05F, -0.000801885499F, 0.00518931194F, -0.0268543288F,
                                          0.112835975F, -0.376126269F, 1.12837917F);
  return abs(x) < splat(1.0F) ? near_zero : with_sign_of(1.0F - erfc(abs(x)), x);
}

template <class Function>
JAGREC_TARGET inline Floats for_each_lane(Floats a, Floats b, const Function& function) {
  float left[Lanes::count];
  float right[Lanes::count];
  Lanes::store(left, a);
  Lanes::store(right, b);
  for (Index i = 0; i < Lanes::count; ++i) left[i] = function(left[i], right[i]);
  return Lanes::load(left);
}

JAGREC_TARGET inline Floats floor(Floats x) {
  return for_each_lane(x, x, [](float a, float /*b*/) { return floorf(a); });
}

JAGREC_TARGET inline Floats round_to_even(Floats x) {
  return for_each_lane(x, x, [](float a, float /*b*/) { return rintf(a); });
}

JAGREC_TARGET inline Floats sin(Floats x) {
  return for_each_lane(x, x, [](float a, float /*b*/) { return sinf(a); });
}

JAGREC_TARGET inline Floats cos(Floats x) {
  return for_each_lane(x, x, [](float a, float /*b*/) { return cosf(a); });
}

JAGREC_TARGET inline Floats atan2(Floats y, Floats x) {
  return for_each_lane(y, x, [](float a, float b) { return atan2f(a, b); });
}

JAGREC_TARGET inline Floats pow(Floats x, Floats y) {
  return for_each_lane(x, y, [](float a, float b) { return powf(a, b); });
}

/// It has the sign of y, as in Python.
JAGREC_TARGET inline Floats remainder(Floats x, Floats y) {
  return for_each_lane(x, y, [](float a, float b) {
    const float rest = fmodf(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  });
}

/// It goes with `remainder`, even where x / y would round up to an integer.
JAGREC_TARGET inline Floats floor_divide(Floats x, Floats y) {
  return for_each_lane(x, y, [](float a, float b) {
    const float rest = fmodf(a, b);
    return b == 0 ? a / b : rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1.0F : 0.0F);
  });
}

// Each row's formula, as `add_formula` and so on, for Floats and for Integer.
#define JAGREC_ROW(function, name, operands, types, formula, ...)                              \
  template <class V>                                                                           \
  JAGREC_TARGET inline V function##_formula(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) { \
    [[maybe_unused]] const V zero{};                                                           \
    [[maybe_unused]] const V one = zero + 1;                                                   \
    return formula;                                                                            \
  }
#include "jagrec/ops/elementwise_table.inc"
