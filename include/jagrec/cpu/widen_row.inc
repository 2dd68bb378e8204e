// See simd/for_each_set.inc.

/// As `decode_row`, for a format with a byte for each number.
JAGREC_TARGET inline void widen_int8_row(DataType format, const std::byte* row, Index width, float* numbers) {
  const Quad pair = format == DataType::int8 ? Lanes::load_half_pair(row + width) : load_pair(row + width);
  const float scale = pair[0];
  const float bias = pair[1];
  Index i = 0;
  for (; i + Lanes::count <= width; i += Lanes::count) {
    Lanes::store(numbers + i, Lanes::multiply_add(Lanes::load<DataType::int8>(row + i), Lanes::broadcast(scale),
                                                  Lanes::broadcast(bias)));
  }
  for (; i < width; ++i) numbers[i] = static_cast<float>(row[i]) * scale + bias;
}
