# A project of its own, which needs only an installed Falchion.
cmake_minimum_required(VERSION 3.24)
project(falchion_examples LANGUAGES CXX)

find_package(falchion 0.2 REQUIRED)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE falchion::falchion ${CMAKE_DL_LIBS})
