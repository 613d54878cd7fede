cmake_minimum_required(VERSION 3.24)
file(STRINGS include/falchion/version.hpp version REGEX "^#define FALCHION_VERSION_[A-Z]+ [0-9]+$")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/falchion/version.hpp)
project(falchion VERSION ${version} LANGUAGES CXX)
include(GNUInstallDirs)

option(FALCHION_PYTHON "Build the Python package's native module" OFF)
option(FALCHION_TESTS "Build the C++ tests and examples" OFF)
option(FALCHION_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

file(GLOB_RECURSE device_code CONFIGURE_DEPENDS include/falchion/common/*.hpp common/*.hpp kernels/*.cuh)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" -DOUTPUT=embedded.cpp -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${device_code} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/api/*.cpp src/core/*.cpp src/cpu/*.cpp src/cuda/*.cpp)
add_library(falchion STATIC ${sources} embedded.cpp)
add_library(falchion::falchion ALIAS falchion)
target_compile_features(falchion PUBLIC cxx_std_20)
target_include_directories(falchion PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE . src)
find_package(OpenMP REQUIRED COMPONENTS CXX)
# An installed library names the OpenMP that it was built for, so that its users' compiler needs none of its own.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(openmp ${OpenMP_CXX_LIB_NAMES})
else()
  set(openmp ${OpenMP_CXX_LIBRARIES})
endif()
target_link_libraries(falchion PRIVATE "$<BUILD_INTERFACE:OpenMP::OpenMP_CXX>" "$<INSTALL_INTERFACE:${openmp}>"
                                       ${CMAKE_DL_LIBS})
# Quantizers must round after every operation to give the GPU's bytes; only dot products may fuse. Nothing reads the
# floating-point flags, and selects between computed values vectorise only if the compiler knows that.
target_compile_options(falchion PRIVATE -ffp-contract=off -fno-trapping-math)
set_source_files_properties(src/cpu/plain_product.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
include(cmake/highway.cmake)

if(FALCHION_SANITIZE)
  # Public, since whatever links the library needs the runtimes, and compiles its headers.
  target_compile_options(falchion PUBLIC -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_link_options(falchion PUBLIC -fsanitize=address,undefined)
endif()

include(cmake/package.cmake)

if(FALCHION_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  find_package(tvm_ffi CONFIG REQUIRED)
  file(GLOB ffi_sources CONFIGURE_DEPENDS src/ffi/*.cpp)
  add_library(falchion_ffi MODULE ${ffi_sources})
  target_include_directories(falchion_ffi PRIVATE . src)
  # `import tvm_ffi` makes its library's symbols global, as Python does its own, so the wheel names no outside library.
  target_link_libraries(falchion_ffi PRIVATE falchion tvm_ffi::header)
  install(TARGETS falchion_ffi LIBRARY DESTINATION falchion)
  install(FILES "${highway}/LICENSE-BSD3" DESTINATION falchion/licenses RENAME highway.txt)
  if(OpenMP_gomp_LIBRARY)
    # The copy keeps its name, where auditwheel would give it a new one. So a process has one libgomp, PyTorch's if that
    # is installed, and torch.set_num_threads applies to Falchion too.
    file(REAL_PATH "${OpenMP_gomp_LIBRARY}" libgomp)
    install(FILES "${libgomp}" DESTINATION falchion/libs RENAME libgomp.so.1)
    set_target_properties(falchion_ffi PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;$ORIGIN/libs")
  endif()
endif()

if(FALCHION_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
