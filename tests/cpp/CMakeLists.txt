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

# Each C++ block of the manual becomes a file, which manual_test.cpp includes.
include("${PROJECT_SOURCE_DIR}/cmake/code_blocks.cmake")
write_code_blocks("${PROJECT_SOURCE_DIR}/docs/cpp.md" "${CMAKE_CURRENT_BINARY_DIR}/manual")
target_include_directories(falchion_tests PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

include(GoogleTest)
gtest_discover_tests(falchion_tests)

add_test(NAME installed_package
         COMMAND "${CMAKE_COMMAND}" "-DLIBRARY_BUILD=${PROJECT_BINARY_DIR}" "-DEXAMPLES=${PROJECT_SOURCE_DIR}/examples"
                 "-DCONFIG=$<CONFIG>" "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DGENERATOR=${CMAKE_GENERATOR}"
                 "-DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake")

# The test above builds the example. This target gives clang-tidy and editors its compile command.
add_library(example_layer OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/layer.cpp")
target_link_libraries(example_layer PRIVATE falchion)
