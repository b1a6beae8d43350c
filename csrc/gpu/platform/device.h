// What the planners know about a GPU.
#pragma once

#include <cstdint>

#include "core/format.h"

namespace torch_ck::gpu {

// Families of GPUs that share their matrix instructions.
enum class Architecture : uint8_t {
  kSm80,  // Ampere: no FP8
  kSm89,  // mma.sync with FP8: Ada, and Blackwell onwards
  kSm90,  // Hopper
  kGfx90a,
  kGfx942,
  kGfx950,
  kGfx11,
  kGfx12,
  kGfx1250,
};

struct DeviceInfo {
  Architecture architecture = Architecture::kSm90;
  int processors = 0;  // SMs or CUs
  int dies = 1;        // each with an L2 cache of its own; blocks are dealt to them in turn
};

// What a matrix instruction takes. kFp8 and kBf8 are the GPU's own e4m3 and e5m2.
enum class Math : uint8_t { kFp8, kBf8, kInt8, kFp4, kBFloat16, kFloat16 };

CK_HOST_DEVICE constexpr bool is_nvidia(Architecture architecture) {
  return architecture == Architecture::kSm80 || architecture == Architecture::kSm89 ||
         architecture == Architecture::kSm90;
}

CK_HOST_DEVICE constexpr int wave_size_of(Architecture architecture) {
  const bool cdna = architecture == Architecture::kGfx90a ||
                    architecture == Architecture::kGfx942 || architecture == Architecture::kGfx950;
  return cdna ? 64 : 32;
}

CK_HOST_DEVICE constexpr Format format_of(Math math, Architecture architecture) {
  const bool fnuz = architecture == Architecture::kGfx942;
  switch (math) {
    case Math::kFp8: return fnuz ? Format::kE4M3Fnuz : Format::kE4M3;
    case Math::kBf8: return fnuz ? Format::kE5M2Fnuz : Format::kE5M2;
    case Math::kInt8: return Format::kInt8;
    case Math::kFp4: return Format::kFp4;
    case Math::kBFloat16: return Format::kBFloat16;
    case Math::kFloat16: break;
  }
  return Format::kFloat16;
}

CK_HOST_DEVICE constexpr int bits_of(Math math) {
  return bits_of(format_of(math, Architecture::kSm90));
}

CK_HOST_DEVICE constexpr bool has_fp8(Architecture architecture) {
  return architecture != Architecture::kSm80 && architecture != Architecture::kGfx90a &&
         architecture != Architecture::kGfx11;
}

// The largest K that matrix instructions may add up by themselves. NVIDIA's truncate as they add.
CK_HOST_DEVICE constexpr int longest_chain(Architecture architecture) {
  return is_nvidia(architecture) ? 1 << 16 : INT32_MAX;
}

// Cached for each device. Throws, saying how to rebuild, if the build has no code for it.
const DeviceInfo& device_info(int device);

}  // namespace torch_ck::gpu
