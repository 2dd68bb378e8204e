#pragma once

#if defined(__aarch64__)

#include <arm_neon.h>

#include "jagrec/cpu/simd/portable.hpp"

namespace jagrec::detail {
namespace {
namespace neon {

/// The members of portable::Lanes, with fused multiplication and widening instructions.
struct Lanes {
  using Vector = float32x4_t;
  using Bits = int32x4_t;
  static constexpr Index count = 4;
  static constexpr int registers = 32;
  using Blocks = std::integer_sequence<int, 16, 8, 4, 2, 1>;
  using UnweightedBlocks = Blocks;

  template <DataType Format>
  static Vector load(const std::byte* from) {
    if constexpr (Format == DataType::fp32) {
      return load_unaligned<float32x4_t>(from);
    } else if constexpr (Format == DataType::fp16) {
      return vcvt_f32_f16(vcreate_f16(load_unaligned<std::uint64_t>(from)));
    } else if constexpr (Format == DataType::bf16) {
      return vreinterpretq_f32_u32(vshll_n_u16(vcreate_u16(load_unaligned<std::uint64_t>(from)), 16));
    } else if constexpr (Format == DataType::int8) {
      return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_unaligned<std::uint32_t>(from))))));
    } else {
      const uint32x4_t codes = vshlq_u32(vdupq_n_u32(load_unaligned<std::uint16_t>(from)), int32x4_t{0, -4, -8, -12});
      return vcvtq_f32_u32(vandq_u32(codes, vdupq_n_u32(15)));
    }
  }

  static Quad load_half_pair(const std::byte* from) {
    return vcvt_f32_f16(vcreate_f16(load_unaligned<std::uint32_t>(from)));
  }

  static Vector load(const float* from) { return vld1q_f32(from); }
  static Vector load_first(const float* from, Index lanes) { return portable::Lanes::load_first(from, lanes); }
  static Vector broadcast(float number) { return vdupq_n_f32(number); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
  static Vector at_least(Vector x, Vector bound) { return portable::Lanes::at_least(x, bound); }
  static Vector at_most(Vector x, Vector bound) { return portable::Lanes::at_most(x, bound); }
  static Vector sqrt(Vector vector) { return vsqrtq_f32(vector); }
  static Bits to_integers(Vector vector) { return vcvtq_s32_f32(vector); }
  static Vector to_floats(Bits bits) { return vcvtq_f32_s32(bits); }
  static unsigned non_zero_lanes(Vector vector) { return portable::Lanes::non_zero_lanes(vector); }
  static Quad fold(Vector vector) { return vector; }
  static void store(float* to, Vector vector) { vst1q_f32(to, vector); }
  static void store_first(float* to, Vector vector, Index lanes) { portable::Lanes::store_first(to, vector, lanes); }
  static void stream(float* to, Vector vector) { store(to, vector); }
};

}  // namespace neon
}  // namespace
}  // namespace jagrec::detail

#endif
