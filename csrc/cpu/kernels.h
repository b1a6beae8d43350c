// What an instruction set gives the loop nests of gemm.cpp and quantize.cpp.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "cpu/mhc_kernels.h"

namespace torch_ck::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kTileBytes = kTileRows * kChunkBytes;
inline constexpr int kSmallestGroup = 16;
inline constexpr int kLargestZeroOfPairs = 15;
// From here up, no sum of an activation's products with quantized weights is subnormal.
inline constexpr float kLeastStreamed = 0x1p-100F;
// A single row's kernels scale activations up, or cut them into a few layers of integers.
inline constexpr float kGreatestOfOneRow = 0x1.FEp24F;
// Packed rows of `a` are padded with zeros to a multiple of this many elements.
inline constexpr int kPackedMultiple = 64;

inline bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// What one lane of a dot-product instruction takes: one float32, two bfloat16 or four int8.
using Word = uint32_t;

constexpr int64_t bytes_of(Format format, int64_t count) { return count * bits_of(format) / 8; }

// Scales or zero points as floats: a line of them for each 2^shift elements of K.
struct Factors {
  const float* values = nullptr;  // null when absent
  int stride = 0;
  int shift = kWholeAxis;

  [[nodiscard]] const float* at(int k) const { return values + int64_t{k >> shift} * stride; }

  [[nodiscard]] Factors from(int k, int row) const {
    return values == nullptr ? *this : Factors{at(k) + row, stride, shift};
  }
};

// Sixteen rows of weights as consecutive T(16,16) tiles, with zero bytes past the end of K.
struct Tiles {
  const uint8_t* data = nullptr;
  Format format = Format::kE4M3;
  Factors zeros;
};

// Part of a row of `a`, and the format and the group of the weights that it will meet.
struct Activations {
  const uint8_t* data = nullptr;
  Format format = Format::kBFloat16;
  int depth = 0;
  Format weights = Format::kE4M3;
  int group = 0;
};

// For each `group` elements of K in turn: sums += (a . b) * (a_scale * b_scale).
struct Product {
  int rows = 0;
  int depth = 0;  // a multiple of kSmallestGroup
  int group = 0;
  const Word* a = nullptr;
  int64_t a_stride = 0;
  Factors a_scales;
  Factors b_scales;  // never absent
  float* sums = nullptr;
  int64_t sums_stride = 0;
};

// The weights of the next step, which a microkernel fetches as it goes, since a burst would stall.
// They are 2^log2_runs runs of `bytes` bytes: a core draws more from memory by reading several.
struct Lookahead {
  const uint8_t* data = nullptr;
  int64_t stride = 0;
  int log2_runs = 0;
  int bytes = 0;

  // Fetches the piece of that number, if there is one. Pieces go round the runs.
  template <int kPieceBytes>
  __attribute__((always_inline)) void fetch(int piece) const {
    const int offset = (piece >> log2_runs) * kPieceBytes;
    if (offset >= bytes) return;
    const uint8_t* start = data + (piece & ((1 << log2_runs) - 1)) * stride + offset;
    for (int byte = 0; byte < kPieceBytes; byte += kCacheLine)
      __builtin_prefetch(start + byte, 0, 2);
  }
};

// Goes round a Lookahead's runs in fewer instructions, since it does not look for their end.
template <int kPieceBytes>
class Fetcher {
 public:
  explicit Fetcher(const Lookahead& next)
      : place_(next.data),
        stride_(next.stride),
        end_(place_ + (next.stride << next.log2_runs)),
        back_((next.stride << next.log2_runs) - kPieceBytes) {}

  __attribute__((always_inline)) void fetch() {
    if (end_ == nullptr) return;
    for (int byte = 0; byte < kPieceBytes; byte += kCacheLine) {
      __builtin_prefetch(place_ + byte);
    }
    place_ += stride_;
    if (place_ >= end_) place_ -= back_;
  }

 private:
  const uint8_t* place_;
  int64_t stride_;
  const uint8_t* end_;
  int64_t back_;
};

// The microkernels built on one dot-product instruction.
struct GemmKernels {
  int per_word;     // elements of K in a Word
  int rows;         // of a register tile
  int columns;      // of a register tile and of a panel
  int panel_depth;  // in elements; a panel stays in L1
  int stream_rows;  // the most that stream() takes
  int smallest_group = kSmallestGroup;
  int layers = 1;  // pack() may write this many times a row's words

  // Turns a row of `a` into words, in the order in which the weights are decoded.
  void (*pack)(const Activations& row, Word* words);
  // Decodes whole chunks, unscaled, into lines of 16 words that lie `stride` words apart.
  void (*expand)(const Tiles& tiles, int depth, void* lines, int64_t stride);
  // Multiplies by a panel that expand() has filled. A row's bits depend on no other row.
  void (*multiply)(const Product& product, const Word* panel, const Lookahead& next);
  // Multiplies by 8-bit weights, decoded in registers.
  void (*stream)(const Product& product, const Tiles& tiles, const Lookahead& next);
  // The same instruction's kernels for one row at a time. They only stream.
  const GemmKernels* one_row = nullptr;
  // If there are any, a thread calls these before and after it uses multiply().
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

// Consecutive elements of a row of `x`, from the start of a group. Their count is a multiple of
// kSmallestGroup.
struct Segment {
  const uint8_t* x = nullptr;
  Format format = Format::kBFloat16;
  int count = 0;
  int group = 0;
};

struct InstructionSet {
  const char* name;
  const GemmKernels* float32;   // takes every format
  const GemmKernels* bfloat16;  // null if there are none
  const GemmKernels* int8;      // likewise
  const GemmKernels* nibbles;   // stream 4-bit weights, for one row at a time
  const MhcKernels* mhc;

  void (*widen)(const uint8_t* codes, Format format, int count, float* values);
  // The epilogue, in place, and then the rounding into a row of the output.
  void (*finish)(float* sums, const float* scales, const float* bias, int count);
  void (*narrow)(const float* sums, int count, Format format, uint8_t* out);
  // Whether a row's magnitude_bits(), other than zero, leave the range [low, high].
  bool (*any_outside)(const uint8_t* row, Format format, int count, uint32_t low, uint32_t high);
  // Raises each group's entry to the group's greatest magnitude_bits().
  void (*measure)(const Segment& segment, uint32_t* largest);
  // quantize_element() of each element, under its group's scale.
  void (*encode)(const Segment& segment, const float* scales, Format format, uint8_t* q);
};

// Each may be called only on a CPU that has its instructions.
const InstructionSet& portable_kernels();
const InstructionSet& avx2_kernels();
const InstructionSet& avx512_kernels();
const InstructionSet& amx_kernels();

// The best that this CPU has, or what TORCH_CK_CPU names. Throws if that cannot run.
const InstructionSet& chosen_kernels();

}  // namespace torch_ck::cpu
