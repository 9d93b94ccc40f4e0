# Builds compare_kernels.cpp natively, for another processor, or with sanitizers: see test_native.py.
cmake_minimum_required(VERSION 3.20)
project(compare_kernels LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(EMULATE "" CACHE STRING "An x86 table to run through SIMDe: avx512 or avxvnni")

add_subdirectory(../.. qwenlet)
add_executable(compare_kernels compare_kernels.cpp)
target_link_libraries(compare_kernels PRIVATE core)

if(EMULATE)
  add_library(emulated OBJECT ../../csrc/kernels/table.cpp)
  target_include_directories(emulated PRIVATE ../../csrc)
  target_compile_definitions(emulated PRIVATE QWENLET_TARGET=emulated
                             "$<IF:$<STREQUAL:${EMULATE},avx512>,QWENLET_AVX512,QWENLET_AVX2;QWENLET_VNNI>")
  target_compile_options(emulated PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/emulate.h -O1 -mavx2 -mfma -mf16c -Wno-psabi)
  target_compile_definitions(compare_kernels PRIVATE WITH_EMULATED)
  target_link_libraries(compare_kernels PRIVATE emulated)
endif()
