# PyTorch's stable ABI as of 2.10.
add_library(ck_torch INTERFACE)
target_compile_definitions(ck_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(ck_torch SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_link_directories(ck_torch INTERFACE ${TORCH_ROOT}/lib)
# libtorch brings in the GPU library of whichever PyTorch is running, so a CPU-only one can build.
target_link_libraries(ck_torch INTERFACE -Wl,--push-state,--no-as-needed torch torch_cpu
                                         -Wl,--pop-state)

add_library(
  ck_ops STATIC
  explain.cpp
  gemm_call.cpp
  grouped_quant_gemm.cpp
  mhc.cpp
  operands.cpp
  overlap.cpp
  quant_gemm.cpp
  quant_gemm_list.cpp
  quant_moe.cpp
  quant_linear.cpp
  quantize.cpp
  scales.cpp
  tensor.cpp)
target_link_libraries(ck_ops PUBLIC ck_torch ck_planners)

function(add_backend name)
  add_library(torch_ck_${name} SHARED ${ARGN} tuning.cpp)
  target_link_libraries(torch_ck_${name} PRIVATE ck_ops)
  target_link_options(torch_ck_${name} PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS torch_ck_${name} LIBRARY DESTINATION .)
endfunction()

function(add_gpu_backend name targets)
  add_backend(${name} gpu_backend.cpp ../gpu/queue.cpp)
  list(JOIN targets " " targets)
  target_compile_definitions(torch_ck_${name} PRIVATE USE_CUDA TORCH_CK_TARGETS="${targets}")
  target_link_libraries(torch_ck_${name} PRIVATE ck_gpu_${name})
endfunction()

add_backend(cpu cpu_backend.cpp schemas.cpp)
target_link_libraries(torch_ck_cpu PRIVATE ck_cpu)

if(TORCH_CK_CUDA_ARCHITECTURES)
  list(TRANSFORM TORCH_CK_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE cuda_targets)
  add_gpu_backend(cuda "${cuda_targets}")
  if(TARGET ck_hopper)
    target_compile_definitions(torch_ck_cuda PRIVATE TORCH_CK_HOPPER)
    target_link_libraries(torch_ck_cuda PRIVATE ck_hopper ck_moe_hopper)
  endif()
endif()

if(TORCH_CK_HIP_ARCHITECTURES)
  add_gpu_backend(hip "${TORCH_CK_HIP_ARCHITECTURES}")
  target_sources(torch_ck_hip PRIVATE hip_identity.cpp)
  # A ROCm build of PyTorch has its headers rewritten to test this in place of USE_CUDA.
  target_compile_definitions(torch_ck_hip PRIVATE USE_ROCM)
  # Its wheels also bring their own HIP runtime. Streams and devices mean nothing to a second one.
  if(EXISTS ${TORCH_ROOT}/lib/libamdhip64.so)
    target_link_options(torch_ck_hip PRIVATE LINKER:--no-as-needed ${TORCH_ROOT}/lib/libamdhip64.so
                                             LINKER:--as-needed)
  endif()
endif()
