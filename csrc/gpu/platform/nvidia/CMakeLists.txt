find_package(CUDAToolkit REQUIRED)

add_library(ck_gpu_cuda STATIC ${kernel_sources} runtime.cu)
target_compile_options(ck_gpu_cuda PRIVATE --expt-relaxed-constexpr)
# The static runtime leaves the library independent of the one that PyTorch brings.
target_link_libraries(ck_gpu_cuda PUBLIC ck_planners CUDA::cudart_static)

list(TRANSFORM TORCH_CK_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE targets)
list(JOIN targets " " targets)
set_source_files_properties(runtime.cu PROPERTIES COMPILE_DEFINITIONS TORCH_CK_TARGETS="${targets}")
