add_library(ck_moe_hopper STATIC fused.cu stream.cu)
target_link_libraries(ck_moe_hopper PUBLIC ck_gpu_cuda)
set_target_properties(ck_moe_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_compile_options(ck_moe_hopper PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
