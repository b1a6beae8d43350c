# Finds a HIP runtime and a Clang, and enables the HIP language. An ordinary ROCm install needs no
# settings. Otherwise ROCM_PATH names the runtime's folder, and HIPCXX the compiler.
#
# setup.py sets TORCH_HIP_VERSION for a ROCm PyTorch, and TORCH_CK_PIP_ROCM for a ROCm from pip.

foreach(target IN LISTS TORCH_CK_HIP_ARCHITECTURES)
  if(NOT target MATCHES "^gfx(90a|942|950|11[05][0-9]|120[0-9]|1250)(:.*)?$")
    message(FATAL_ERROR "torch_ck has no kernels for ${target}. It supports gfx90a, gfx942, "
                        "gfx950, gfx110x, gfx115x, gfx120x and gfx1250.")
  endif()
endforeach()

if(NOT DEFINED TORCH_CK_PIP_ROCM)
  execute_process(COMMAND rocm-sdk path --root OUTPUT_VARIABLE TORCH_CK_PIP_ROCM
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
execute_process(COMMAND hipconfig --rocmpath OUTPUT_VARIABLE packaged_root
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(TORCH_CK_ROCM_ROOT
          NAMES lib/cmake/hip-lang lib64/cmake/hip-lang
                lib/${CMAKE_LIBRARY_ARCHITECTURE}/cmake/hip-lang
          PATHS ${CMAKE_HIP_COMPILER_ROCM_ROOT} ENV ROCM_PATH ENV ROCM_HOME ${TORCH_CK_PIP_ROCM}
                ${packaged_root} /opt/rocm /usr
          NO_DEFAULT_PATH)
set(rocm_root ${TORCH_CK_ROCM_ROOT})
find_path(TORCH_CK_HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm_root}/include)

if(TORCH_CK_PIP_ROCM STREQUAL "incomplete")
  set(remedy "Your ROCm is from pip: install rocm[devel] of the same version from the same index")
else()
  set(remedy "Install ROCm's HIP development package")
endif()
string(APPEND remedy ", or set ROCM_PATH to the folder that holds lib/cmake/hip-lang.")
if(NOT rocm_root OR NOT TORCH_CK_HIP_INCLUDE_DIR)
  message(FATAL_ERROR "Found no HIP development files. ${remedy}")
endif()

# HIP's structures and symbols change between major versions.
file(STRINGS ${TORCH_CK_HIP_INCLUDE_DIR}/hip/hip_version.h hip_major
     REGEX "^#define HIP_VERSION_MAJOR")
string(REGEX MATCH "[0-9]+" hip_major "${hip_major}")
if(TORCH_HIP_VERSION AND NOT TORCH_HIP_VERSION MATCHES "^${hip_major}\\.")
  message(FATAL_ERROR "PyTorch uses HIP ${TORCH_HIP_VERSION}, but ${rocm_root} holds HIP "
                      "${hip_major}; the major versions must agree. ${remedy}")
endif()

if(CMAKE_HIP_COMPILER)
  set(clang ${CMAKE_HIP_COMPILER})
elseif(DEFINED ENV{HIPCXX})
  separate_arguments(clang UNIX_COMMAND "$ENV{HIPCXX}")
else()
  find_program(clang clang++ PATHS ${rocm_root}/llvm/bin ${rocm_root}/lib/llvm/bin
               NO_DEFAULT_PATH NO_CACHE)
  find_program(clang NAMES amdclang++ clang++-22 clang++-23 clang++ NO_CACHE)
  if(NOT clang)
    message(FATAL_ERROR "Found no Clang for the HIP kernels. Install ROCm's or your "
                        "distribution's, or set HIPCXX to a clang++.")
  endif()
  set(CMAKE_HIP_COMPILER ${clang})
endif()

# The kernels use neither ROCm's device libraries nor its device headers, so a plain Clang will do.
# One that detects ROCm would still wrap <algorithm> and <new> in headers that need them.
set(freestanding -nogpulib -nogpuinc -nohipwrapperinc)
include(${CMAKE_CURRENT_LIST_DIR}/check_clang.cmake)

# CMake links a program to identify the compiler; if that cannot find the runtime, it silently drops
# the optimization flags.
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${rocm_root})
set(CMAKE_HIP_ARCHITECTURES ${TORCH_CK_HIP_ARCHITECTURES})
list(JOIN freestanding " " freestanding)
string(APPEND CMAKE_HIP_FLAGS " $ENV{HIPFLAGS} ${freestanding} -Wno-unused-command-line-argument"
       " -L${rocm_root}/lib -Wl,-rpath-link,${rocm_root}/lib")
enable_language(HIP)
if(NOT CMAKE_HIP_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "${CMAKE_HIP_COMPILER} cannot build a HIP program against ${rocm_root}. Set "
                      "HIPCXX to ROCm's clang++.")
endif()
