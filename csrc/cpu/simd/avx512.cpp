// AVX-512 with BF16, VNNI and VBMI (Zen 4, Sapphire Rapids and later), without AMX and with it.
#ifdef __x86_64__
#include "cpu/simd/target.h"

CK_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,avx512bf16")

#include "cpu/simd/amx.h"
#include "cpu/simd/avx512_dots.h"
#include "cpu/simd/float32.h"

namespace torch_ck::cpu::avx512 {
namespace {

constexpr InstructionSet kAvx512 = instruction_set_of<Avx512>(
    "avx512", &Microkernels<Bfloat16Dot>::kTable, &Microkernels<Int8Dot>::kTable);

constexpr InstructionSet kAvx512WithoutPairs =
    instruction_set_of<Avx512>("avx512", nullptr, &Microkernels<Int8Dot>::kTable);

constexpr InstructionSet kAmx = instruction_set_of<Avx512>("amx", &TileKernels<Bfloat16Dot>::kTable,
                                                           &TileKernels<Int8Dot>::kTable);

}  // namespace
}  // namespace torch_ck::cpu::avx512

CK_END_TARGET

// Intel's vdpbf16ps has half the rate of its float32 multiply-adds.
const torch_ck::cpu::InstructionSet& torch_ck::cpu::avx512_kernels() {
  return __builtin_cpu_is("intel") ? avx512::kAvx512WithoutPairs : avx512::kAvx512;
}

const torch_ck::cpu::InstructionSet& torch_ck::cpu::amx_kernels() { return avx512::kAmx; }
#endif
