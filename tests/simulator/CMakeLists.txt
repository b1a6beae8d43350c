# The self-test on a simulated GPU: simulate_<target> for each family of matrix instructions.
# A project of its own, because the kernels' vector types need Clang as the host compiler:
#   CXX=clang++ cmake -S tests/simulator -B build/simulator && cmake --build build/simulator
#   ctest --test-dir build/simulator
cmake_minimum_required(VERSION 3.25)
project(torch_ck_simulator LANGUAGES CXX)
enable_testing()

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "The simulator needs Clang on x86-64. Set CXX to clang++.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
cmake_path(SET csrc NORMALIZE ${PROJECT_SOURCE_DIR}/../../csrc)
# Headers in shadow/ take the place of those that only a GPU compiler can read.
include_directories(shadow ${csrc} ..)

add_subdirectory(${csrc}/gpu gpu)
add_subdirectory(../selftest selftest)

add_library(ck_simulator STATIC instructions.cpp machine.cpp)
target_compile_options(ck_simulator PRIVATE -O2)

file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/gpu/quantize/*.cu ${csrc}/gpu/mhc/*.cu
     ${csrc}/gpu/tile/*.cu ${csrc}/gpu/moe/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)

# The macros after the wave size are those of the GPU compiler's device pass.
function(simulate target architecture wave_size)
  add_executable(simulate_${target} device.cpp ${kernels})
  target_compile_definitions(simulate_${target} PRIVATE ${ARGN} SIMULATED_TARGET="${target}"
                             SIMULATED_ARCHITECTURE=${architecture} SIMULATED_WAVE_SIZE=${wave_size})
  # Unrolling the loops as the GPUs do would take most of the build time.
  target_compile_options(simulate_${target} PRIVATE -mllvm -pragma-unroll-threshold=1
                         ${sanitizers} -O1 -gline-tables-only
                         -fno-strict-aliasing -Wno-ignored-attributes -Wno-pass-failed -Wno-psabi)
  target_link_options(simulate_${target} PRIVATE ${sanitizers})
  target_link_libraries(simulate_${target} PRIVATE ck_simulator ck_selftest ck_planners)
  add_test(NAME ${target} COMMAND simulate_${target})
endfunction()

set(hip __HIP__ __HIP_DEVICE_COMPILE__)
simulate(gfx90a kGfx90a 64 ${hip} __GFX9__ __gfx90a__)
simulate(gfx942 kGfx942 64 ${hip} __GFX9__ __gfx942__)
simulate(gfx950 kGfx950 64 ${hip} __GFX9__ __gfx950__)
simulate(gfx1100 kGfx11 32 ${hip} __GFX11__ __gfx1100__)
simulate(gfx1201 kGfx12 32 ${hip} __GFX12__ __gfx1201__)
simulate(gfx1250 kGfx1250 32 ${hip} __GFX12__ __gfx1250__)
simulate(sm_80 kSm80 32 __CUDA_ARCH__=800)
simulate(sm_90 kSm90 32 __CUDA_ARCH__=900)

add_executable(lane_maps_test lane_maps_test.cpp)
add_test(NAME lane_maps COMMAND lane_maps_test ${PROJECT_SOURCE_DIR}/../data/lane_layouts)
