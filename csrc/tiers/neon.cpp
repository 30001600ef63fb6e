// The Arm tiers: NEON with the dot product (Armv8.2), and i8mm. portable.cpp says what each primitive means.
#include <arm_neon.h>

#include "tiers/tier.h"

#if defined(__clang__)
LEYDEN_TARGET_BEGIN("dotprod")
#else
LEYDEN_TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif
namespace leyden::neon {
namespace {

constexpr const char* kName = "neon";
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));
using U = uint32_t __attribute__((vector_size(16)));

LEYDEN_INLINE F mul_add(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }

constexpr bool kSumsNeighboursFirst = true;
LEYDEN_INLINE float sum_lanes(F v) { return vaddvq_f32((float32x4_t)v); }

LEYDEN_INLINE F load_f16(const uint16_t* p) { return (F)vcvt_f32_f16((float16x4_t)vld1_u16(p)); }

LEYDEN_INLINE uint8x8_t load_four(const void* p) {
  uint32_t bytes;
  std::memcpy(&bytes, p, sizeof bytes);
  return vcreate_u8(bytes);
}

LEYDEN_INLINE F load_i8(const int8_t* p) {
  return (F)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four(p)))));
}

LEYDEN_INLINE void widen_e4m3(U codes, U* out) {
  const int8x16_t size = (int8x16_t)((codes & 0x07070707) | 0x08080808);
  const int8x16_t mantissa = vbslq_s8(vcltzq_s8((int8x16_t)codes), vnegq_s8(size), size);
  const int8x16_t shifts = {-8, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};  // subnormals become 0
  const int8x16_t shift = vqtbl1q_s8(shifts, (uint8x16_t)(codes >> 3 & 0x0F0F0F0F));
  out[0] = (U)vrshlq_s16(vmovl_s8(vget_low_s8(mantissa)), (int16x8_t)vzip1q_s8(shift, shift));
  out[1] = (U)vrshlq_s16(vmovl_high_s8(mantissa), (int16x8_t)vzip2q_s8(shift, shift));
}

LEYDEN_INLINE void load_dealt(const uint8_t* p, U& even, U& odd) {
  const auto a = (uint32x4_t)vld1q_u8(p), b = (uint32x4_t)vld1q_u8(p + 16);
  even = (U)vuzp1q_u32(a, b);
  odd = (U)vuzp2q_u32(a, b);
}

constexpr int place_of_block(int block) { return block; }
LEYDEN_INLINE void load_blocks(const uint8_t* p, U& first, U& second) { load_dealt(p, first, second); }
LEYDEN_INLINE U load_block_scales(const uint8_t* p) { return (U)vmovl_u16(vget_low_u16(vmovl_u8(load_four(p)))); }

LEYDEN_INLINE U look_up_e2m1(U codes) { return (U)vqtbl1q_u8(uint8x16_t{LEYDEN_E2M1_TABLE}, (uint8x16_t)codes); }

LEYDEN_INLINE U dot_bytes(U sums, U w, U x) {
#if defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)  // before version 16, it then lacks the intrinsic
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(w), "w"(x));
  return sums;
#else
  return (U)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x);
#endif
}

LEYDEN_INLINE U as_weight(U v) { return (U)((I)(v << 16) >> 16); }

LEYDEN_INLINE I weigh(U sums, U weight) { return (I)(sums * weight); }

LEYDEN_INLINE U dot_shorts(U sums, U w, U x) {
  const auto a = (int16x8_t)w, b = (int16x8_t)x;
  return (U)vmlal_high_s16(vmlal_s16((int32x4_t)sums, vget_low_s16(a), vget_low_s16(b)), a, b);
}

LEYDEN_INLINE U scale_shorts(U v, U by) { return (U)vqrdmulhq_s16((int16x8_t)v, (int16x8_t)by); }

LEYDEN_INLINE U shorts_to_lanes(U v) { return (U)__builtin_shufflevector((int16x8_t)v, (int16x8_t)v, 0, 4, 1, 5, 2, 6, 3, 7); }
LEYDEN_INLINE U shorts_from_lanes(U v) { return (U)__builtin_shufflevector((int16x8_t)v, (int16x8_t)v, 0, 2, 4, 6, 1, 3, 5, 7); }

constexpr bool kWideSums = true;
LEYDEN_INLINE U widen_sums(U sums) { return sums; }

constexpr int kSignedBias = 0;
LEYDEN_INLINE U dot_signed(U sums, U w, U x) { return dot_bytes(sums, w, x); }

LEYDEN_INLINE U load_groups(const uint8_t* p, const int* at) { return (U)vld1q_u8(p + at[0]); }

LEYDEN_INLINE U to_bit_4(U v, U from) { return (U)vshlq_u32((uint32x4_t)v, (int32x4_t)(4 - from)); }

LEYDEN_INLINE U shuffle_bytes(U v, U index) { return (U)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)index); }

LEYDEN_INLINE F from_f16(U h) { return (F)vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)h)); }

}  // namespace

#include "tiers/all.h"

// The i8mm tier is this one with other panels, and gives the same bits. Only Linux is asked whether a CPU has it.
#if defined(__linux__)
namespace i8mm {
namespace {

// Sums of [a's first 8 bytes, its last 8] times [b's first 8, its last 8], a's varying more slowly.
// SMMLA, by its encoding: the rest of the file is not compiled for it, and then clang's assembler does not know it.
asm(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lnumber_of_v\\n, \\n\n"
    ".endr");
LEYDEN_INLINE U dot_pairs(U sums, U a, U b) {
  asm(".inst 0x4E80A400 | .Lnumber_of_%0 | (.Lnumber_of_%1 << 5) | (.Lnumber_of_%2 << 16)" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

#include "matmul/paired.h"
}  // namespace

extern const Kernels kKernels = with_products<multiply<Paired>>("i8mm");
}  // namespace i8mm
#endif

}  // namespace leyden::neon
LEYDEN_TARGET_END
