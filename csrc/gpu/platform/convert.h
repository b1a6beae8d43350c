// Widens narrow formats, exactly, to the 16-bit floats of a Math. Each platform supplies:
//
//   pick_bytes<selector>(low, high)  each hex digit picks one of the eight bytes
//   round_pair<Math>(low, high)      rounds to nearest even, and packs
//   float16_value(code)              of the low 16 bits
//   widen_int8<Math>(codes)          four codes, in order
//   widen_fp8<Math>(codes)           the same for the GPU's own e4m3, where it has one
//   widen_fp4<Math>(codes)           eight codes over kNibbleDivisor<Math>, in the order of
//                                    in_nibble_order() unless kNibblesComeInOrder<Math>
//   widen_int4<Math>(codes, zero)    the same, less a zero point
//   widen_mxfp4<usual>(codes, s, h)  FP4 times the E8M0 code in half h of s, over kMxfp4Divisor, in
//                                    bfloat16; `usual` is quicker
//   pick_e8m0(codes, index)          makes s of that byte, and on NVIDIA of the next but one
//   unusual_e8m0(codes)              is not zero in the bytes whose codes rule `usual` out
//   nvfp4_factor<Math>(scale)        what widen_nvfp4 needs to know of an e4m3 value
//   widen_nvfp4<Math>(codes, factor) FP4 times that, over kNvfp4Divisor, in in_nibble_order()
//   look_up_nibbles(codes, table)    eight bytes from a table of 16
//   in_lookup_order(bytes)           gives activations the order in which those come out
#pragma once

#ifdef __HIP__
#include "gpu/platform/amd/convert.h"

namespace torch_ck::gpu {  // NVIDIA's alone
template <Math kMath, typename Use>
CK_DEVICE void with_computing_widener(Format format, Use use);
template <int kWords>
CK_DEVICE Words<kWords> part_groups(const Words<kWords>& codes);
template <Math kMath>
CK_DEVICE Words<4> times(Words<4> pairs, uint32_t factors);
}  // namespace torch_ck::gpu
#else
#include "gpu/platform/nvidia/convert.h"

namespace torch_ck::gpu {  // AMD's alone
template <Math kMath>
Words<2> begin_int4_pair(uint32_t codes, int index, uint32_t zero);
template <Math kMath>
uint32_t finish_int4_pair(const Words<2>& begun);
}  // namespace torch_ck::gpu
#endif

namespace torch_ck::gpu {

// The bytes of an output or a scale. A switch here would become a tree of branches.
CK_DEVICE int size_of(Format format) {
  static_assert(Format::kFloat32 == Format{0} && Format::kBFloat16 == Format{1} &&
                Format::kFloat16 == Format{2});
  return 4 >> lesser((static_cast<int>(format) + 1) / 2, 2);
}

// FP4 under an E8M0 scale may overflow bfloat16. A quarter of it always fits, with subnormals.
inline constexpr float kMxfp4Divisor = 4;

// Nibbles 16 bits apart widen together, which gives the order 0 4 1 5 2 6 3 7. Rather than put the
// weights right, this gives eight 16-bit activations the same order.
CK_DEVICE Chunk in_nibble_order(const Chunk& pairs) {
  return {pick_bytes<0x5410>(pairs[0], pairs[2]), pick_bytes<0x7632>(pairs[0], pairs[2]),
          pick_bytes<0x5410>(pairs[1], pairs[3]), pick_bytes<0x7632>(pairs[1], pairs[3])};
}

// The codes of the 16 values of INT4 or FP4 in the GPU's own e4m3.
CK_DEVICE Words<4> fp8_codes_of(Format format) {
  // FNUZ has an exponent greater by one, and no negative zero.
  constexpr bool kFnuz = format_of(Math::kFp8, kArchitecture) == Format::kE4M3Fnuz;
  if (format == Format::kFp4) {
    return kFnuz ? Words<4>{0x44403800U, 0x54504C48U, 0xC4C0B800U, 0xD4D0CCC8U}
                 : Words<4>{0x3C383000U, 0x4C484440U, 0xBCB8B080U, 0xCCC8C4C0U};
  }
  return kFnuz ? Words<4>{0xD2D4D6D8U, 0xC0C8CCD0U, 0x4C484000U, 0x56545250U}
               : Words<4>{0xCACCCED0U, 0xB8C0C4C8U, 0x44403800U, 0x4E4C4A48U};
}

// Lives in shared memory, and widens the formats that have no instructions of their own.
template <Math kMath>
struct WideningTable {
  uint16_t entries[256];

  // For formats of 8 bits or fewer. A barrier must follow.
  CK_DEVICE void fill(Format format, int threads) {
#pragma unroll 1
    for (int code = thread_id(); code < 256; code += threads) {
      entries[code] = static_cast<uint16_t>(round_pair<kMath>(decode(format, code), 0));
    }
  }

  [[nodiscard]] CK_DEVICE uint32_t pair(uint32_t low, uint32_t high) const {
    return entries[low] | static_cast<uint32_t>(entries[high]) << 16;
  }

  [[nodiscard]] CK_DEVICE Words<2> widen(uint32_t codes) const {
    return {pair(codes & 0xFFU, codes >> 8 & 0xFFU), pair(codes >> 16 & 0xFFU, codes >> 24)};
  }
};

// Lives in shared memory, and has an entry for each code of a scale.
template <Math kMath>
struct Nvfp4Table {
  Nvfp4Factor factors[256];

  // A barrier must follow. On AMD it also takes E8M0 for bfloat16, over kMxfp4Divisor.
  CK_DEVICE void fill(Format format, int threads, float divisor = 1) {
#pragma unroll 1
    for (int code = thread_id(); code < 256; code += threads) {
      factors[code] = nvfp4_factor<kMath>(decode(format, code) / divisor);
    }
  }
};

CK_DEVICE bool needs_table(Format format) {
  const bool own_fp8 = has_fp8(kArchitecture) && format == format_of(Math::kFp8, kArchitecture);
  return is_fp8(format) && !own_fp8;
}

// Calls `use` with a function that widens four codes of the 8-bit `format`, so that one branch
// serves many.
template <Math kMath, typename Use>
CK_DEVICE void with_byte_widener(Format format, const WideningTable<kMath>& table, Use use) {
  if (format == Format::kInt8) {
    use([](uint32_t codes) { return widen_int8<kMath>(codes); });
  } else if (!has_fp8(kArchitecture) || needs_table(format)) {
    use([&table](uint32_t codes) { return table.widen(codes); });
  } else if constexpr (has_fp8(kArchitecture)) {
    use([](uint32_t codes) { return widen_fp8<kMath>(codes); });
  }
}

}  // namespace torch_ck::gpu
