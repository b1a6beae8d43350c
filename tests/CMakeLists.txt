# The C++ tests, which need neither PyTorch nor a GPU.
find_package(GTest REQUIRED)

file(GLOB planner_tests CONFIGURE_DEPENDS cpp/*_test.cpp)
add_executable(ck_core_tests ${planner_tests})
target_link_libraries(ck_core_tests PRIVATE ck_planners GTest::gtest_main)
add_test(NAME core COMMAND ck_core_tests)
