set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE HIP)

add_library(ck_gpu_hip STATIC ${kernel_sources} modules.cpp runtime.cpp)
# Packed fp32 arithmetic stalls the matrix cores, and costs moves to pair its operands up.
target_compile_options(ck_gpu_hip PRIVATE $<$<COMPILE_LANGUAGE:HIP>:-fno-slp-vectorize>)
# That pass would hoist the set-up of a tile out of the loop over tiles, at a cost of 25 registers.
# A pipelined stage is too long for the default limit on unrolling until it has been unrolled.
set_source_files_properties(../../tile/gemm.cu PROPERTIES COMPILE_OPTIONS
                            "-mllvm;-disable-machine-licm;-mllvm;-pragma-unroll-threshold=1000000")
target_compile_definitions(ck_gpu_hip PUBLIC __HIP_PLATFORM_AMD__)
target_include_directories(ck_gpu_hip SYSTEM PUBLIC ${TORCH_CK_HIP_INCLUDE_DIR})
target_link_libraries(ck_gpu_hip PUBLIC ck_planners hip-lang::host)

list(JOIN TORCH_CK_HIP_ARCHITECTURES " " targets)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS TORCH_CK_TARGETS="${targets}")
