include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
                     DOWNLOAD_EXTRACT_TIMESTAMP OFF FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(falchion_tests ${test_sources})
target_include_directories(falchion_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(falchion_tests PRIVATE falchion GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(falchion_tests)

add_executable(example_layer "${PROJECT_SOURCE_DIR}/examples/layer.cpp")
target_link_libraries(example_layer PRIVATE falchion)
add_test(NAME example_layer COMMAND example_layer)
set_tests_properties(example_layer PROPERTIES PASS_REGULAR_EXPRESSION "y\\[0\\] = 96\n")
