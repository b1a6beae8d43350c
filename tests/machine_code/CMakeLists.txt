# `cmake --build BUILD --target check_machine_code` checks every AMD target of that build.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(REAL_PATH ${CMAKE_HIP_COMPILER} compiler)
cmake_path(GET compiler PARENT_PATH llvm_tools)

add_executable(kernel_table EXCLUDE_FROM_ALL kernel_table.cpp)
target_link_libraries(kernel_table PRIVATE ck_planners)

add_custom_target(check_machine_code
                  COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/check.py
                          $<TARGET_FILE:ck_gpu_hip> $<TARGET_FILE:kernel_table> ${llvm_tools}
                          ${TORCH_CK_HIP_ARCHITECTURES}
                  DEPENDS ck_gpu_hip kernel_table
                  USES_TERMINAL)
