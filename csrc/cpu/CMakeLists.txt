add_library(ck_cpu STATIC gemm.cpp quantize.cpp)
