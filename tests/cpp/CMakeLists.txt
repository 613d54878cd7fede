include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
                     DOWNLOAD_EXTRACT_TIMESTAMP OFF FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(falchion_tests ${test_sources})
target_include_directories(falchion_tests PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(falchion_tests PRIVATE falchion GTest::gtest_main OpenMP::OpenMP_CXX)
set_source_files_properties(vector_kernels_test.cpp PROPERTIES COMPILE_OPTIONS "${highway_options}")

# Each C++ block of the manual becomes a file, which manual_test.cpp includes.
include("${PROJECT_SOURCE_DIR}/cmake/code_blocks.cmake")
write_code_blocks("${PROJECT_SOURCE_DIR}/docs/cpp.md" "${CMAKE_CURRENT_BINARY_DIR}/manual")
target_include_directories(falchion_tests PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

include(GoogleTest)
gtest_discover_tests(falchion_tests TEST_FILTER -MockGpu.*)

# Those tests get a driver and a compiler that run nothing, whatever this machine has.
enable_language(C)
set(mocks "${CMAKE_CURRENT_BINARY_DIR}/mocks")
foreach(mock IN ITEMS cuda nvrtc)
  add_library(mock_${mock} MODULE "../mocks/lib${mock}.c")
  target_compile_definitions(mock_${mock} PRIVATE MAJOR=13 MINOR=0)
  target_compile_options(mock_${mock} PRIVATE -w)
  set_target_properties(mock_${mock} PROPERTIES OUTPUT_NAME ${mock} SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY "$<1:${mocks}>")
  add_dependencies(falchion_tests mock_${mock})
endforeach()
add_test(NAME mock_gpu COMMAND falchion_tests --gtest_filter=MockGpu.*)
set(environment "LD_LIBRARY_PATH=${mocks}" "FALCHION_NVRTC=${mocks}/libnvrtc.so.1" FALCHION_NO_COMPILE=0
                ASAN_OPTIONS=detect_leaks=0)  # the mock driver never frees its kernels' names
set_tests_properties(mock_gpu PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED ENVIRONMENT "${environment}")

set(package_test "-DLIBRARY_BUILD=${PROJECT_BINARY_DIR}" "-DEXAMPLES=${PROJECT_SOURCE_DIR}/examples" "-DCONFIG=$<CONFIG>"
                 "-DGENERATOR=${CMAKE_GENERATOR}" "-DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
                 -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake")
add_test(NAME installed_package COMMAND "${CMAKE_COMMAND}" "-DCOMPILER=${CMAKE_CXX_COMPILER}" ${package_test})

# Users' code may be built by another compiler than the library is. The oldest that the manual names comes first.
find_program(CLANG NAMES clang++-14 clang++)
if(CLANG AND NOT FALCHION_SANITIZE)
  add_test(NAME installed_package_with_clang COMMAND "${CMAKE_COMMAND}" "-DCOMPILER=${CLANG}" ${package_test})
endif()

# The tests above build the example. This target gives clang-tidy and editors its compile command.
add_library(example_layer OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/layer.cpp")
target_link_libraries(example_layer PRIVATE falchion)

add_executable(fit_cost_model EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tools/cost_model/fit.cpp")
target_include_directories(fit_cost_model PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(fit_cost_model PRIVATE falchion)
