add_library(ck_hopper STATIC hopper.cu fp8/fp8.cu mixed/mixed.cu skinny/skinny.cu)
target_link_libraries(ck_hopper PUBLIC ck_planners)
set_target_properties(ck_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
# A spill would cost these kernels their speed without a word.
target_compile_options(ck_hopper PRIVATE -Xptxas=--warn-on-spills)
# Kernels call the constexpr functions that the planners do.
target_compile_options(ck_hopper PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

add_executable(plans EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/plans.cu)
target_link_libraries(plans PRIVATE ck_hopper)
set_target_properties(plans PROPERTIES CUDA_ARCHITECTURES 90a-real)
