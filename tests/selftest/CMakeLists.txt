# selftest_hip and selftest_cuda, for whichever backends are enabled. They build on request.
add_library(ck_selftest STATIC EXCLUDE_FROM_ALL
            gemm_cases.cpp gemm_check.cpp gemm_data.cpp grouped_check.cpp main.cpp mhc_cases.cpp
            moe_cases.cpp numbers.cpp quantize_cases.cpp)
target_include_directories(ck_selftest PUBLIC ..)
target_compile_options(ck_selftest PRIVATE -O2)

foreach(backend hip cuda)
  if(TARGET ck_gpu_${backend})
    add_executable(selftest_${backend} EXCLUDE_FROM_ALL device.cpp)
    target_link_libraries(selftest_${backend} PRIVATE ck_selftest ck_gpu_${backend})
    set_target_properties(selftest_${backend} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                         ${PROJECT_BINARY_DIR})
  endif()
endforeach()
# CMake takes the runtime's folder for a system one, and would leave it out.
if(TARGET selftest_hip)
  target_link_options(selftest_hip PRIVATE LINKER:-rpath,${TORCH_CK_ROCM_ROOT}/lib)
endif()
