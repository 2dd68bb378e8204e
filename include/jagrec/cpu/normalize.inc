// Rows of softmax and of the norms, over the functions of ops/vector_math.inc. See simd/for_each_set.inc.

/// Up to a vector of a row that has `rest` floats left, with `padding` beyond them.
JAGREC_TARGET inline Floats load_padded(const float* from, Index rest, Floats padding) {
  static constexpr float places[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (rest >= Lanes::count) [[likely]]
    return Lanes::load(from);
  return Lanes::load(places) < splat(static_cast<float>(rest)) ? Lanes::load_first(from, rest) : padding;
}

JAGREC_TARGET inline void store_within(float* to, Index rest, Floats x) {
  if (rest >= Lanes::count) [[likely]]
    return Lanes::store(to, x);
  Lanes::store_first(to, x, rest);
}

JAGREC_TARGET inline float sum_of_lanes(Floats x) {
  const Quad four = Lanes::fold(x);
  return (four[0] + four[1]) + (four[2] + four[3]);
}

/// A row is summed in pieces of this many floats, whose sums are added as doubles.
inline constexpr Index floats_per_partial_sum = 1024;
/// Likewise for a column.
inline constexpr Index rows_per_partial_sum = 64;

/// The exponential of a score less the greatest, in half the steps of `exp`. It gives 0 for what is below the normal
/// floats, as a masked score is, since the processor is slow with those.
JAGREC_TARGET inline Floats exp_of_score(Floats shifted) {
  constexpr float least = -87.0F;
  constexpr float rounder = 0x1.8p23F + 127;  // Adding it leaves the biased exponent in the last bits.
  const Floats x = Lanes::at_least(shifted, splat(least));
  const Bits rounded = bits_of(Lanes::multiply_add(x, splat(1.44269504F), splat(rounder)));
  const Floats n = Lanes::to_floats(rounded - __builtin_bit_cast(int, rounder));
  const Floats minus_r =
      Lanes::multiply_add(n, splat(-2.12194440e-4F), Lanes::multiply_add(n, splat(0.693359375F), -x));
  return shifted < splat(least) ? Floats{} : small_exp_of_minus(minus_r) * from_bits(rounded << 23);
}

JAGREC_TARGET inline void softmax_row(const float* x, float* y, Index count, bool takes_log) {
  const Floats lowest = splat(-std::numeric_limits<float>::infinity());
  Floats tops = lowest;
  for (Index i = 0; i < count; i += Lanes::count) {
    const Floats next = load_padded(x + i, count - i, lowest);
    tops = tops < next ? next : tops;
  }
  float lanes[Lanes::count];
  Lanes::store(lanes, tops);
  const Floats top = splat(*std::max_element(lanes, lanes + Lanes::count));

  double total = 0;
  for (Index i = 0; i < count;) {
    Floats sums{};
    for (const Index end = std::min(count, i + floats_per_partial_sum); i < end; i += Lanes::count) {
      const Floats shifted = load_padded(x + i, count - i, lowest) - top;
      const Floats power = exp_of_score(shifted);
      store_within(y + i, count - i, takes_log ? shifted : power);
      sums += power;
    }
    total += sum_of_lanes(sums);
  }
  const Floats factor = splat(static_cast<float>(takes_log ? 1 : 1 / total));
  const Floats shift = splat(takes_log ? -static_cast<float>(std::log(total)) : 0);
  for (Index i = 0; i < count; i += Lanes::count) {
    store_within(y + i, count - i, Lanes::multiply_add(load_padded(y + i, count - i, Floats{}), factor, shift));
  }
}

/// `width` neighbouring lines, whose `length` elements lie `step` apart. Each lane takes one.
JAGREC_TARGET inline void softmax_columns(const float* x, float* y, Index width, Index length, Index step,
                                          bool takes_log) {
  for (Index column = 0; column < width; column += Lanes::count) {
    const Index rest = width - column;
    Floats top = splat(-std::numeric_limits<float>::infinity());
    for (Index i = 0; i < length; ++i) {
      const Floats next = load_padded(x + i * step + column, rest, Floats{});
      top = top < next ? next : top;
    }
    double totals[Lanes::count]{};
    float lanes[Lanes::count];
    for (Index i = 0; i < length;) {
      Floats sums{};
      for (const Index end = std::min(length, i + rows_per_partial_sum); i < end; ++i) {
        const Floats shifted = load_padded(x + i * step + column, rest, Floats{}) - top;
        const Floats power = exp_of_score(shifted);
        store_within(y + i * step + column, rest, takes_log ? shifted : power);
        sums += power;
      }
      Lanes::store(lanes, sums);
      for (Index lane = 0; lane < Lanes::count; ++lane) totals[lane] += lanes[lane];
    }
    for (Index lane = 0; lane < Lanes::count; ++lane) lanes[lane] = static_cast<float>(totals[lane]);
    const Floats factor = takes_log ? splat(1.0F) : 1.0F / Lanes::load(lanes);
    const Floats shift = takes_log ? -log(Lanes::load(lanes)) : Floats{};
    for (Index i = 0; i < length; ++i) {
      float* const at = y + i * step + column;
      store_within(at, rest, Lanes::multiply_add(load_padded(at, rest, Floats{}), factor, shift));
    }
  }
}

/// The sum of x − center, or of its square.
template <bool Squares>
JAGREC_TARGET inline double sum_around(const float* x, Index count, float center) {
  double total = 0;
  for (Index i = 0; i < count;) {
    Floats sums{};
    for (const Index end = std::min(count, i + floats_per_partial_sum); i < end; i += Lanes::count) {
      const Floats difference = load_padded(x + i, count - i, splat(center)) - center;
      sums = Squares ? Lanes::multiply_add(difference, difference, sums) : sums + difference;
    }
    total += sum_of_lanes(sums);
  }
  return total;
}

/// Rows are mostly short, and each step of one waits for the last. So a few rows take each step together.
inline constexpr Index norm_group_rows = 8;

/// Each row is normalised as (x − center) · scale.
struct NormGroup {
  Index start;
  Index rows;
  float centers[norm_group_rows];
  float scales[norm_group_rows];
};

JAGREC_TARGET inline NormGroup measure_group(const NormRows& norm, Index number) {
  const Index count = norm.width;
  NormGroup group{
      number * norm_group_rows * count, std::min(norm_group_rows, norm.rows - number * norm_group_rows), {}, {}};
  const float* const x = norm.x + group.start;
  const double share = 1 / static_cast<double>(count);
  for (Index row = 0; norm.centers && row < group.rows; ++row) {
    // Around the first element, so that a row with a large mean loses no digits to it.
    const float first = x[row * count];
    group.centers[row] = first + static_cast<float>(sum_around<false>(x + row * count, count, first) * share);
  }
  for (Index row = 0; row < group.rows; ++row) {
    const double squares = sum_around<true>(x + row * count, count, group.centers[row]);
    group.scales[row] = static_cast<float>(squares * share) + norm.epsilon;
  }
  for (Index row = 0; row < group.rows; ++row) group.scales[row] = 1 / std::sqrt(group.scales[row]);
  return group;
}

JAGREC_TARGET inline void normalize_group(const NormRows& norm, Index number) {
  const NormGroup group = measure_group(norm, number);
  const Index count = norm.width;
  const float* const x = norm.x + group.start;
  float* const y = norm.y + group.start;
  const float* const weight = norm.weight;
  const float* const bias = norm.bias;
  for (Index row = 0; row < group.rows; ++row) {
    const Floats center = splat(group.centers[row]);
    const Floats scale = splat(group.scales[row]);
    for (Index i = 0; i < count; i += Lanes::count) {
      Floats own = (load_padded(x + row * count + i, count - i, Floats{}) - center) * scale;
      if (weight != nullptr) own *= load_padded(weight + i, count - i, Floats{});
      if (bias != nullptr) own += load_padded(bias + i, count - i, Floats{});
      store_within(y + row * count + i, count - i, own);
    }
  }
}

/// With u for the normalised row and g for its gradient, the input's is scale · (g − mean(g) − u · mean(g · u)). An RMS
/// norm has no mean(g).
JAGREC_TARGET inline void differentiate_group(const NormRows& norm, const float* incoming, float* weight_terms,
                                              Index number) {
  const NormGroup group = measure_group(norm, number);
  const Index count = norm.width;
  const double share = 1 / static_cast<double>(count);
  for (Index row = 0, start = group.start; row < group.rows; ++row, start += count) {
    const float* const x = norm.x + start;
    float* const y = norm.y + start;
    const Floats center = splat(group.centers[row]);
    const Floats scale = splat(group.scales[row]);
    double total = 0;
    double total_along = 0;
    for (Index i = 0; i < count;) {
      Floats sums{};
      Floats sums_along{};
      for (const Index end = std::min(count, i + floats_per_partial_sum); i < end; i += Lanes::count) {
        const Floats unit = (load_padded(x + i, count - i, center) - center) * scale;
        Floats g = load_padded(incoming + start + i, count - i, Floats{});
        if (weight_terms != nullptr) {
          store_within(weight_terms + start + i, count - i, g * unit);
          g *= load_padded(norm.weight + i, count - i, Floats{});
        }
        store_within(y + i, count - i, g);
        sums += g;
        sums_along = Lanes::multiply_add(g, unit, sums_along);
      }
      total += sum_of_lanes(sums);
      total_along += sum_of_lanes(sums_along);
    }
    const Floats mean = splat(norm.centers ? static_cast<float>(total * share) : 0);
    const Floats mean_along = splat(static_cast<float>(total_along * share));
    for (Index i = 0; i < count; i += Lanes::count) {
      const Floats unit = (load_padded(x + i, count - i, center) - center) * scale;
      store_within(y + i, count - i, (load_padded(y + i, count - i, Floats{}) - mean - unit * mean_along) * scale);
    }
  }
}
