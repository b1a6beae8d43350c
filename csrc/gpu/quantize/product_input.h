// A piece is 16 or 8 consecutive elements of a product's input, on their way from fp32 to what the
// product reads. Neighbouring lanes hold neighbouring pieces, and all lanes of a wave take part.
#pragma once

#include "core/moe.h"
#include "gpu/platform/approximate.h"
#include "gpu/quantize/piece.h"

namespace torch_ck::gpu {

using Values = float[kPieceElements];

struct ApproximateFunctions {
  static CK_DEVICE float exp2(float x) { return approximate_exp2(x); }
  static CK_DEVICE float reciprocal(float x) { return approximate_rcp(x); }
};

CK_DEVICE float half_of(uint32_t pair, int half, Format format) {
  if (format == Format::kFloat16) return float16_value(pair >> 16 * half);
  return bit_cast<float>(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
}

// Both give zeros from the row's `end` on.
CK_DEVICE void load_piece(const float* row, int first, int end, Values& values) {
  if (first + kPieceElements <= end && is_aligned(row + first, kChunkBytes)) {
    const auto words = load_vector<kPieceElements>(reinterpret_cast<const uint8_t*>(row + first));
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) values[i] = bit_cast<float>(words[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) {
      // Sixteen conditions would take more scalar registers than CDNA has free.
      const int index = first + i;
      values[i] = bit_cast<float>(bit_cast<int>(row[lesser(index, end - 1)]) & (index - end) >> 31);
    }
  }
}

template <int kCount>
CK_DEVICE Words<kCount> load_halves(const uint8_t* row, int first, int end) {
  const uint8_t* address = row + int64_t{2} * first;
  if (first + 2 * kCount <= end && is_aligned(address, kChunkBytes)) {
    return load_vector<kCount>(address);
  }
  return load_bytes<kCount>(address, 2 * lesser(end - first, 2 * kCount));
}

CK_DEVICE void load_piece(const uint8_t* row, Format format, int first, int end, float factor,
                          Values& values) {
  const auto pairs = load_halves<kPieceElements / 2>(row, first, end);
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i)
    values[i] = half_of(pairs[i / 2], i % 2, format) * factor;
}

// From two pieces of alternating gates and ups to one of each.
template <int kCount>
CK_DEVICE void deinterleave(float (&first)[kCount], float (&second)[kCount]) {
  float both[2 * kCount];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i)
    both[i] = i < kCount ? first[i % kCount] : second[i % kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    first[i] = both[2 * i];
    second[i] = both[2 * i + 1];
  }
}

template <Math kMath, int kCount>
CK_DEVICE Words<kCount / 2> round_piece(const float (&values)[kCount]) {
  Words<kCount / 2> pairs;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    pairs[i] = round_pair<kMath>(values[2 * i], values[2 * i + 1]);
  }
  return pairs;
}

template <int kCount>
CK_DEVICE Words<kCount / 2> round_piece(const float (&values)[kCount], Format format) {
  return format == Format::kFloat16 ? round_piece<Math::kFloat16>(values)
                                    : round_piece<Math::kBFloat16>(values);
}

template <int kCount>
CK_DEVICE uint32_t largest_of(const float (&values)[kCount]) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : values) largest = greater(largest, magnitude_bits(value));
  return largest;
}

// What quantize_piece() needs to know of a row with one scale. load(first, values) gives a piece.
template <typename Load>
CK_DEVICE uint32_t largest_in_row(const InputFormat& input, int k, Load load) {
  if (!input.needs_whole_row()) return 0;
  uint32_t largest = 0;
#pragma unroll 1
  for (int first = lane_id() * kPieceElements; first < k; first += kWaveSize * kPieceElements) {
    Values values;
    load(first, values);
    largest = greater(largest, largest_of(values));
  }
  return largest_across(kWaveSize, largest);
}

struct QuantizedPiece {
  Words<4> codes;  // a shorter piece, or FP4, fills the first ones
  uint32_t scale_code;
  float scale;
};

// Gives the bytes that `quantize` would. No magnitude_bits() of the values exceed `largest`.
template <int kCount>
CK_DEVICE Words<4> encode_piece(float (&values)[kCount], Format format, float scale,
                                uint32_t largest) {
  Words<4> codes = {};
  if (is_moderate(scale, largest)) {
    divide(values, scale);
    switch (format) {
      case Format::kE4M3: codes.set_part(0, encode_words<Format::kE4M3>(values)); break;
      case Format::kE4M3Fnuz: codes.set_part(0, encode_words<Format::kE4M3Fnuz>(values)); break;
      case Format::kE5M2: codes.set_part(0, encode_words<Format::kE5M2>(values)); break;
      case Format::kE5M2Fnuz: codes.set_part(0, encode_words<Format::kE5M2Fnuz>(values)); break;
      case Format::kInt8: codes.set_part(0, encode_words<Format::kInt8>(values)); break;
      default: codes.set_part(0, encode_words<Format::kFp4>(values));
    }
    return codes;
  }
  // From the last element down. Both arrays shift, since an index would send them to memory.
  const int bits = bits_of(format);
#pragma unroll 1
  for (int round = 0; round < kCount; ++round) {
    const uint32_t code = quantize_element(values[kCount - 1], scale, format);
#pragma unroll
    for (int i = kCount - 1; i > 0; --i) values[i] = values[i - 1];
#pragma unroll
    for (int i = kCount / 4 - 1; i > 0; --i)
      codes[i] = codes[i] << bits | codes[i - 1] >> (32 - bits);
    codes[0] = codes[0] << bits | code;
  }
  return codes;
}

template <int kCount>
CK_DEVICE QuantizedPiece quantize_piece(float (&values)[kCount], const InputFormat& input,
                                        int expert, uint32_t row_largest) {
  const uint32_t own = largest_of(values);
  const uint32_t largest = input.k_shift == kWholeAxis
                               ? row_largest
                               : largest_across((1 << input.k_shift) / kCount, own);
  const uint32_t scale_code = input.scale_code(expert, largest);
  const float scale = decode(input.scale_format, scale_code);
  return {encode_piece(values, input.format, scale, own), scale_code, scale};
}

// Rounds or quantizes the piece that starts at element `first`, and stores it if it is `present`.
template <int kCount>
CK_DEVICE void store_piece(float (&values)[kCount], const InputFormat& input, const InputRows& rows,
                           int64_t row, int first, int k, bool present, int expert = 0,
                           uint32_t row_largest = 0) {
  uint8_t* const target =
      rows.data + row * rows.stride + int64_t{first} * bits_of(input.format) / 8;
  if (!input.is_quantized()) {
    if (present) *reinterpret_cast<Words<kCount / 2>*>(target) = round_piece(values, input.format);
    return;
  }
  const QuantizedPiece piece = quantize_piece(values, input, expert, row_largest);
  if (!present) return;
  if (input.format == Format::kFp4) {
    *reinterpret_cast<Words<kCount / 8>*>(target) = piece.codes.part<kCount / 8>(0);
  } else {
    *reinterpret_cast<Words<kCount / 4>*>(target) = piece.codes.part<kCount / 4>(0);
  }
  const int group = first >> input.k_shift;
  if (first < k && group << input.k_shift == first) {
    store_code(
        rows.scales, rows.scale_format,
        row * rows.scale_row_stride + group * rows.scale_group_stride,
        rows.scale_format == Format::kFloat32 ? bit_cast<uint32_t>(piece.scale) : piece.scale_code);
  }
}

}  // namespace torch_ck::gpu
