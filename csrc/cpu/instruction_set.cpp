// Chooses the microkernels, once for the process.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace torch_ck::cpu {
namespace {

constexpr std::string_view kNone = "none: ";
// The fastest comes first.
constexpr std::array<std::string_view, 4> kNames = {"amx", "avx512", "avx2", "portable"};

#ifdef __x86_64__
// Older compilers have no names for F16C and AMX in __builtin_cpu_supports.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Cpuid(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
};

bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         (Cpuid(1).ecx & bit_F16C) != 0;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
         __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16");
}

// Linux lets a process use the tiles only after it has asked.
bool has_amx() {
  constexpr unsigned kBfloat16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return has_avx512() && (Cpuid(7).edx & kBfloat16TileAndInt8) == kBfloat16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

const InstructionSet* kernels_named(std::string_view name) {
  if (name == "amx") return has_amx() ? &amx_kernels() : nullptr;
  if (name == "avx512") return has_avx512() ? &avx512_kernels() : nullptr;
  if (name == "avx2") return has_avx2() ? &avx2_kernels() : nullptr;
  return name == "portable" ? &portable_kernels() : nullptr;
}
#else
const InstructionSet* kernels_named(std::string_view name) {
  return name == "portable" ? &portable_kernels() : nullptr;
}
#endif

const InstructionSet* best_kernels() {
  for (const std::string_view name : kNames) {
    if (const InstructionSet* kernels = kernels_named(name)) return kernels;
  }
  return &portable_kernels();
}

// Allocates nothing, so that instruction_set() cannot throw.
struct Choice {
  const InstructionSet* kernels = nullptr;
  std::array<char, 256> refusal{};

  Choice() {
    const char* forced = std::getenv("TORCH_CK_CPU");
    const bool automatic = forced == nullptr || *forced == '\0';
    kernels = automatic ? best_kernels() : kernels_named(forced);
    if (automatic || kernels != nullptr) return;
    const bool known = std::ranges::find(kNames, forced) != kNames.end();
    std::snprintf(refusal.data(), refusal.size(),
                  "none: torch_ck: TORCH_CK_CPU is '%.64s'%s. Unset it to use %s", forced,
                  known ? ", which this CPU lacks or may not use"
                        : "; expected portable, avx2, avx512 or amx",
                  best_kernels()->name);
  }
};

const Choice& choice() {
  static const Choice made;
  return made;
}

}  // namespace

const InstructionSet& chosen_kernels() {
  if (choice().kernels == nullptr) throw std::runtime_error(&choice().refusal[kNone.size()]);
  return *choice().kernels;
}

const char* instruction_set() noexcept {
  return choice().kernels != nullptr ? choice().kernels->name : choice().refusal.data();
}

}  // namespace torch_ck::cpu
