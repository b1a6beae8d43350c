add_library(ck_hopper STATIC hopper.cu)
target_link_libraries(ck_hopper PUBLIC ck_core)
set_target_properties(ck_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
# A spill would cost these kernels their speed without a word.
target_compile_options(ck_hopper PRIVATE -Xptxas=--warn-on-spills)

add_executable(hopper_plans EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/hopper_plans.cu)
target_link_libraries(hopper_plans PRIVATE ck_hopper)
set_target_properties(hopper_plans PROPERTIES CUDA_ARCHITECTURES 90a-real)
