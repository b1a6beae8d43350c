# Finds a HIP runtime and a Clang, and enables the HIP language. An ordinary ROCm install needs no
# settings. Otherwise ROCM_PATH names the runtime's folder, and HIPCXX the compiler.

foreach(target IN LISTS TORCH_CK_HIP_ARCHITECTURES)
  if(NOT target MATCHES "^gfx(90a|942|950|11[05][0-9]|120[0-9]|1250)(:.*)?$")
    message(FATAL_ERROR "torch_ck has no kernels for ${target}. It supports gfx90a, gfx942, "
                        "gfx950, gfx110x, gfx115x, gfx120x and gfx1250.")
  endif()
endforeach()

# ROCm from pip answers to rocm-sdk, and a packaged one to hipconfig.
execute_process(COMMAND rocm-sdk path --root OUTPUT_VARIABLE pip_root
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
execute_process(COMMAND hipconfig --rocmpath OUTPUT_VARIABLE packaged_root
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(TORCH_CK_ROCM_ROOT
          NAMES lib/cmake/hip-lang lib64/cmake/hip-lang
                lib/${CMAKE_LIBRARY_ARCHITECTURE}/cmake/hip-lang
          PATHS ${CMAKE_HIP_COMPILER_ROCM_ROOT} ENV ROCM_PATH ENV ROCM_HOME ${pip_root}
                ${packaged_root} /opt/rocm /usr
          NO_DEFAULT_PATH)
if(NOT TORCH_CK_ROCM_ROOT)
  message(FATAL_ERROR "Found no HIP runtime to build ${TORCH_CK_HIP_ARCHITECTURES} with. Install "
                      "ROCm, or set ROCM_PATH to the folder that holds lib/cmake/hip-lang.")
endif()
set(rocm_root ${TORCH_CK_ROCM_ROOT})

find_path(TORCH_CK_HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm_root}/include)
if(NOT TORCH_CK_HIP_INCLUDE_DIR)
  message(FATAL_ERROR "Found no hip/hip_runtime_api.h. Install ROCm's HIP development package.")
endif()

if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
  find_program(rocm_clang clang++ PATHS ${rocm_root}/llvm/bin ${rocm_root}/lib/llvm/bin
               NO_DEFAULT_PATH NO_CACHE)
  if(NOT rocm_clang)
    find_program(rocm_clang NAMES amdclang++ clang++-22 clang++ NO_CACHE REQUIRED)
  endif()
  set(CMAKE_HIP_COMPILER ${rocm_clang})
endif()

# The kernels use neither ROCm's device libraries nor its device headers, so a plain Clang will do.
# CMake links a program to identify the compiler; if that cannot find the runtime, it silently drops
# the optimization flags.
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${rocm_root})
set(CMAKE_HIP_ARCHITECTURES ${TORCH_CK_HIP_ARCHITECTURES})
string(APPEND CMAKE_HIP_FLAGS " $ENV{HIPFLAGS} -nogpulib -nogpuinc -Wno-unused-command-line-argument"
       " -L${rocm_root}/lib -Wl,-rpath-link,${rocm_root}/lib")
enable_language(HIP)
if(NOT CMAKE_HIP_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "${CMAKE_HIP_COMPILER} cannot build a HIP program against ${rocm_root}. Set "
                      "HIPCXX to ROCm's clang++.")
endif()
