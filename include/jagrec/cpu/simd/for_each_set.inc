// Compiles the file that JAGREC_KERNELS names once for each instruction set, in that set's namespace. There it finds
// `Lanes`, the set's vector type and operations, and JAGREC_TARGET, the attribute that each of its functions needs,
// which a template parameter cannot carry. JAGREC_KERNEL_FOR then picks among the copies.

namespace jagrec::detail {
namespace {

namespace portable {
#define JAGREC_TARGET
#include JAGREC_KERNELS
#undef JAGREC_TARGET
}  // namespace portable

#if defined(__x86_64__)
namespace avx2 {
#define JAGREC_TARGET JAGREC_AVX2
#include JAGREC_KERNELS
#undef JAGREC_TARGET
}  // namespace avx2

namespace avx512 {
#define JAGREC_TARGET JAGREC_AVX512
#include JAGREC_KERNELS
#undef JAGREC_TARGET
}  // namespace avx512
#elif defined(__aarch64__)
namespace neon {
#define JAGREC_TARGET
#include JAGREC_KERNELS
#undef JAGREC_TARGET
}  // namespace neon
#endif

}  // namespace
}  // namespace jagrec::detail

#undef JAGREC_KERNELS
