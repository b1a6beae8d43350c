# The planners need no GPU toolchain.
file(GLOB planners CONFIGURE_DEPENDS tile/*.cpp mhc/*.cpp moe/*.cpp moe/hopper/*.cpp
     hopper/*.cpp hopper/*/*.cpp)
add_library(ck_planners STATIC dispatch.cpp tuning.cpp ${planners})

# The same kernels become two libraries. A source has one language in a folder, hence two folders.
file(GLOB kernel_sources CONFIGURE_DEPENDS quantize/*.cu mhc/*.cu tile/*.cu moe/*.cu)

if(TORCH_CK_CUDA_ARCHITECTURES)
  add_subdirectory(platform/nvidia)
endif()
if(TORCH_CK_HIP_ARCHITECTURES)
  add_subdirectory(platform/amd)
endif()
if("90a" IN_LIST TORCH_CK_CUDA_ARCHITECTURES)
  add_subdirectory(hopper)
  add_subdirectory(moe/hopper)
endif()

add_executable(fit_tile_costs EXCLUDE_FROM_ALL ../../benchmarks/fit_tile_costs.cpp)
target_link_libraries(fit_tile_costs PRIVATE ck_planners)
