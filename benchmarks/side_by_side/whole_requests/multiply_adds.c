// Keeps a core's multiply-add units full. peak.py compiles it with -march=native.

#if defined(__AVX512F__)
enum { lanes = 16 };
#elif defined(__AVX__)
enum { lanes = 8 };
#else
enum { lanes = 4 };
#endif

// Enough independent sums to hide the latency, and few enough for the registers.
#if defined(__aarch64__)
enum { chains = 24 };
#else
enum { chains = 12 };
#endif

typedef float Vector __attribute__((vector_size(lanes * sizeof(float))));

/// Returns how many floats it multiplied and added. `total` keeps the compiler from dropping the work.
long multiply_adds(long rounds, float factor, float* total) {
  const Vector factors = (Vector){0} + factor;
  Vector sums[chains];
  for (int i = 0; i < chains; ++i) sums[i] = factors + (float)i;
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < chains; ++i) sums[i] += sums[i] * factors;
  }
  for (int i = 0; i < chains; ++i) {
    for (int lane = 0; lane < lanes; ++lane) *total += sums[i][lane];
  }
  return rounds * chains * lanes;
}
