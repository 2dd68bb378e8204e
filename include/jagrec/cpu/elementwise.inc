// See simd/for_each_set.inc.

#include "jagrec/ops/vector_math.inc"

/// One function over `count` floats, which is a whole number of vectors. It is a template so that the formulas which
/// only integers have are not compiled.
template <class L = Lanes>
JAGREC_TARGET void apply_to_floats(ElementwiseFunction which, const float* a, const float* b, const float* c,
                                   float* result, Index count) {
  switch (which) {
#define JAGREC_ROW(function, name, operands, types, ...)                                          \
  case ElementwiseFunction::function:                                                             \
    if constexpr (takes_floats(ElementwiseTypes::types)) {                                        \
      for (Index i = 0; i < count; i += L::count) {                                               \
        L::store(result + i, function##_formula(L::load(a + i), L::load(b + i), L::load(c + i))); \
      }                                                                                           \
    }                                                                                             \
    break;
#include "jagrec/ops/elementwise_table.inc"
  }
}
