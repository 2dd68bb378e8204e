// See simd/for_each_set.inc.

/// Rows [begin, end) of each run. Most are a few vectors long, and a call of memcpy would cost more than their copy.
/// With `stream`, they are whole cache lines.
JAGREC_TARGET inline void copy_columns(std::span<const ColumnRun> runs, Index begin, Index end, bool stream) {
  constexpr Index vector_bytes = sizeof(Lanes::Vector);
  for (Index row = begin; row < end; ++row) {
    for (const ColumnRun& run : runs) {
      const std::byte* const from = run.from + row * run.from_stride;
      std::byte* const to = run.to + row * run.to_stride;
      const Index bytes = run.bytes;
      Index at = 0;
      for (; at + vector_bytes <= bytes; at += vector_bytes) {
        // The processor cannot guess the order of the runs.
        prefetch(reinterpret_cast<std::uintptr_t>(from + at) + run.from_stride, /*into_l1=*/false);
        const Lanes::Vector vector = Lanes::load<DataType::fp32>(from + at);
        if (stream) {
          Lanes::stream(reinterpret_cast<float*>(to + at), vector);
        } else {
          std::memcpy(to + at, &vector, vector_bytes);
        }
      }
      if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
    }
  }
}
