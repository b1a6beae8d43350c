# Distributions split Clang into packages, and its errors do not say which one is missing.
# Takes the command in `clang`, and its flags in `freestanding`.

# Sets `answer` to what Clang prints, and `failed`.
macro(ask_clang)
  execute_process(COMMAND ${clang} ${ARGN} OUTPUT_VARIABLE answer ERROR_VARIABLE answer
                  RESULT_VARIABLE failed OUTPUT_STRIP_TRAILING_WHITESPACE)
endmacro()

ask_clang(--version)
if(NOT answer MATCHES "clang version ([0-9]+)")
  message(FATAL_ERROR "${clang} is no Clang. Set HIPCXX to a clang++.")
endif()
set(clang_major ${CMAKE_MATCH_1})

set(missing "")
list(TRANSFORM TORCH_CK_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE offload)
ask_clang(-x hip ${offload} ${freestanding} -c /dev/null -o ${CMAKE_BINARY_DIR}/empty.o)
if(answer MATCHES "(invalid target ID|unsupported HIP gpu architecture):? '?(gfx[0-9a-z]+)")
  message(FATAL_ERROR "${clang}, version ${clang_major}, does not know ${CMAKE_MATCH_2}. Leave it "
                      "out of PYTORCH_ROCM_ARCH, or set HIPCXX to a newer clang++.")
elseif(failed)
  set(programs clang-offload-bundler ld.lld llvm-objcopy)
  set(packages clang-tools lld llvm)
  foreach(program package IN ZIP_LISTS programs packages)
    ask_clang(-print-prog-name=${program})
    if(NOT IS_ABSOLUTE "${answer}")
      list(APPEND missing ${package}-${clang_major})
    endif()
  endforeach()
endif()
ask_clang(-print-libgcc-file-name --rtlib=compiler-rt)
if(NOT EXISTS "${answer}")
  list(APPEND missing libclang-rt-${clang_major}-dev)
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "${clang} lacks parts that HIP needs. Install what Debian and Ubuntu call\n"
                      "  ${missing}\nor set HIPCXX to ROCm's clang++.")
endif()
