// The constants that a main loop derives from its recipe and its tile.
#pragma once

#include "core/split_k.h"
#include "gpu/platform/convert.h"
#include "gpu/tile/kernels.h"

namespace torch_ck::gpu::tile {

template <Recipe kRecipe, TileShape kShape>
struct Config {
  static constexpr Scaling kScaling = traits_of(kRecipe).scaling;
  static constexpr bool kTakesNibbles = traits_of(kRecipe).takes_nibbles(kArchitecture);
  // Either type holds every narrow format, and NVIDIA gets to float16 in fewer instructions.
  static constexpr Math kMath =
      kTakesNibbles && kScaling != Scaling::kFolded ? Math::kFloat16 : traits_of(kRecipe).math;
  static constexpr int kMathBits = bits_of(kMath);
  static constexpr int kWeightBits = traits_of(kRecipe).weight_bits;
  static constexpr int kActivationBits = traits_of(kRecipe).activation_bits;
  static constexpr bool kWidensBytes = kMathBits == 16 && kWeightBits == 8;
  static constexpr bool kWidensNibbles = kMathBits == 16 && kWeightBits == 4;
  static constexpr bool kWidensToFp8 = kMathBits == 8 && kWeightBits == 4;
  static constexpr bool kWidensActivations = kActivationBits < kMathBits;
  static constexpr bool kHasTokenScales =
      kScaling != Scaling::kNone && kScaling != Scaling::kColumn && kScaling != Scaling::kFolded;
  static constexpr bool kHasZeros = kWidensNibbles && kScaling != Scaling::kFolded;
  static constexpr bool kIsNvfp4 = traits_of(kRecipe).is_nvfp4();
  // Whether FP4 and its scale widen through an Nvfp4Table. The interleaved loop has no other way.
  static constexpr bool kLooksUpFp4 =
      kIsNvfp4 || (kScaling == Scaling::kFolded && kShape.is_pipelined());
  static constexpr bool kShufflesNibbles =
      kWidensNibbles && (kLooksUpFp4 || !kNibblesComeInOrder<kMath>);
  static constexpr bool kTakesFp8Scales =
      traits_of(kRecipe).takes_fp8_scales() && has_fp8(kArchitecture);
  static constexpr int kColumnsPerScale = kScaling == Scaling::kTokenAndBlock ? kTileRows : 1;

  static constexpr int kTileM = kShape.m;
  static constexpr int kTileN = kShape.n();
  static constexpr int kWaveM = kTileM / kShape.waves_m;
  static constexpr int kFragmentsM = kWaveM / Lanes::kTokens;
  static constexpr int kFragmentsN = kShape.fragments_n;
  static constexpr int kWavesN = kShape.waves_n;
  static constexpr int kWavesK = kShape.waves_k;
  static constexpr int kWavesM = kShape.waves_m;
  static constexpr int kStages = kShape.stages;
  static constexpr int kThreads = kShape.waves() * kWaveSize;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kTileK = kShape.k();

  // A step is the stretch of K that is summed before scales apply, or two such groups of 16.
  static constexpr int kGroup = lesser(kDepth, traits_of(kRecipe).group);
  static constexpr bool kMicroscaled = traits_of(kRecipe).is_microscaled();
  static constexpr int kStep = kMicroscaled ? lesser(kDepth, kBlockK) : greater(kGroup, 32);
  static constexpr int kStepGroups = kMicroscaled ? 1 : kStep / kGroup;
  static constexpr int kSteps = kDepth / kStep;

  // A fragment is a lane's share of a step, for one column or token. It is loaded in pieces of 16
  // bytes, or of less where a step is short, and the lanes that share it take turns at them.
  static constexpr int kFragmentElements = kStep / Lanes::kGroups;
  static constexpr int kFragmentWords = kFragmentElements * kMathBits / 32;
  // On NVIDIA the lanes that load together share a column, whose preshuffled chunks lie in the same
  // banks of the L1 cache. Shorter pieces halve those conflicts, which would hold 4-bit decode up.
  static constexpr int kLongestPiece =
      is_nvidia(kArchitecture) && kWidensNibbles && kTileM <= 16 ? 8 : kChunkBytes;
  static constexpr int kPieceBytes = lesser(kLongestPiece, kFragmentElements* kWeightBits / 8);
  static constexpr int kPieces = kFragmentElements * kWeightBits / 8 / kPieceBytes;
  static constexpr int kCodeWords = kPieces * kPieceBytes / 4;

  // A lane's weights of one step, as they are stored and as the instruction takes them.
  using WeightCodes = Words<kCodeWords>[kFragmentsN][Lanes::kOperandRows];
  using Fragment = Words<kFragmentWords>;
  using WeightFragments = Fragment[kFragmentsN][Lanes::kOperandRows];

  static CK_DEVICE int wave_n() { return wave_id() & (kWavesN - 1); }
  static CK_DEVICE int wave_k() { return kWavesK == 1 ? 0 : wave_id() / kWavesN; }
  static CK_DEVICE int first_wave_token() {
    return kWavesM == 1 ? 0 : wave_id() / kWavesN * kWaveM;
  }
  static CK_DEVICE int first_wave_column() { return wave_n() * kFragmentsN * kTileRows; }
};

}  // namespace torch_ck::gpu::tile
