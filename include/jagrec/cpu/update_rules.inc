// See simd/for_each_set.inc.

/// Walks rows of one width, a vector at a time. Lanes past their end load as 0 and are not stored.
class Columns {
 public:
  explicit Columns(Index width) : width_(width) {}

  bool remain() const { return first_ < width_; }
  void advance() { first_ += Lanes::count; }

  JAGREC_TARGET Lanes::Vector load(const float* row) const {
    return is_whole() ? Lanes::load(row + first_) : Lanes::load_first(row + first_, width_ - first_);
  }

  JAGREC_TARGET void store(float* row, Lanes::Vector vector) const {
    if (is_whole()) return Lanes::store(row + first_, vector);
    Lanes::store_first(row + first_, vector, width_ - first_);
  }

 private:
  /// The first test is implied, but lets the compiler drop the branch where the width is a constant.
  bool is_whole() const { return width_ % Lanes::count == 0 || first_ + Lanes::count <= width_; }

  Index width_;
  Index first_ = 0;
};

[[gnu::always_inline]] JAGREC_TARGET inline void step_row(Sgd rule, RowStep row) {
  for (Columns at(row.width); at.remain(); at.advance())
    at.store(row.weights, at.load(row.weights) - rule.learning_rate * at.load(row.gradient));
}

[[gnu::always_inline]] JAGREC_TARGET inline void step_row(Adagrad rule, RowStep row) {
  for (Columns at(row.width); at.remain(); at.advance()) {
    const Lanes::Vector g = at.load(row.gradient);
    const Lanes::Vector squares = at.load(row.state[0]) + g * g;
    at.store(row.state[0], squares);
    at.store(row.weights, at.load(row.weights) - rule.learning_rate * g / (Lanes::sqrt(squares) + rule.epsilon));
  }
}

[[gnu::always_inline]] JAGREC_TARGET inline void step_row(RowWiseAdagrad rule, RowStep row) {
  const bool l2 = rule.weight_decay_mode == WeightDecay::l2;
  Lanes::Vector squares{};
  for (Columns at(row.width); at.remain(); at.advance()) {
    Lanes::Vector g = at.load(row.gradient);
    if (l2 && rule.weight_decay != 0) g += rule.weight_decay * at.load(row.weights);
    squares += g * g;
  }
  const Quad parts = Lanes::fold(squares);
  *row.state[0] += ((parts[0] + parts[2]) + (parts[1] + parts[3])) / static_cast<float>(row.width);
  const float step = rule.learning_rate / (std::sqrt(*row.state[0]) + rule.epsilon);
  const float kept = 1 - (l2 ? step : rule.learning_rate) * rule.weight_decay;
  for (Columns at(row.width); at.remain(); at.advance())
    at.store(row.weights, kept * at.load(row.weights) - step * at.load(row.gradient));
}

[[gnu::always_inline]] JAGREC_TARGET inline void step_row(Adam rule, RowStep row) {
  for (Columns at(row.width); at.remain(); at.advance()) {
    const Lanes::Vector g = at.load(row.gradient);
    const Lanes::Vector w = at.load(row.weights);
    const Lanes::Vector mean = rule.beta1 * at.load(row.state[0]) + (1 - rule.beta1) * g;
    const Lanes::Vector variance = rule.beta2 * at.load(row.state[1]) + (1 - rule.beta2) * (g * g);
    const Lanes::Vector deviation = Lanes::sqrt(variance * row.variance_correction) + rule.epsilon;
    at.store(row.state[0], mean);
    at.store(row.state[1], variance);
    at.store(row.weights, w - rule.learning_rate * (mean * row.mean_correction / deviation + rule.weight_decay * w));
  }
}
