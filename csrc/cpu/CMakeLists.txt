add_library(
  ck_cpu STATIC
  gemm.cpp
  instruction_set.cpp
  mhc.cpp
  moe.cpp
  plan.cpp
  quantize.cpp
  schedule.cpp
  tiles.cpp
  simd/avx2.cpp
  simd/avx512.cpp
  simd/portable.cpp)
# Where a multiply and an add fuse decides the bits, so the code says it and the compiler does not.
target_compile_options(ck_cpu PRIVATE -ffp-contract=off)
