cmake_minimum_required(VERSION 3.20)
project(qwenlet LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(QWENLET_WERROR "Treat compiler warnings as errors" OFF)

include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
if(MSVC)
  target_compile_options(settings INTERFACE /W3 /bigobj $<$<BOOL:${QWENLET_WERROR}>:/WX>)
else()
  # Contraction is off so that a result does not depend on which tile shape computed it.
  target_compile_options(settings INTERFACE -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno
                         $<$<BOOL:${QWENLET_WERROR}>:-Werror>)
endif()

add_library(core STATIC csrc/kernels/dispatch.cpp csrc/kernels/sample.cpp csrc/quant/pack.cpp
            csrc/runtime/buffer.cpp csrc/runtime/experts.cpp csrc/runtime/head.cpp csrc/runtime/program.cpp
            csrc/runtime/workers.cpp)
target_link_libraries(core PUBLIC settings Threads::Threads)

# The kernels, once per instruction set. dispatch.cpp chooses among them at run time.
function(add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "DEFINE;FLAGS;MSVC")
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_link_libraries(kernels_${name} PRIVATE settings)
  target_compile_definitions(kernels_${name} PRIVATE QWENLET_TARGET=${name} ${arg_DEFINE})
  if(MSVC)
    target_compile_options(kernels_${name} PRIVATE ${arg_MSVC})
  else()
    # The tiles are unrolled by hand, so -O3 only adds compile time.
    target_compile_options(kernels_${name} PRIVATE $<$<CONFIG:Release>:-O2> ${arg_FLAGS})
  endif()
  if(MINGW)  # GCC on Windows spills wide vectors to a stack that it has not aligned
    target_compile_options(kernels_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  endif()
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

add_kernels(portable)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 DEFINE QWENLET_AVX2 FLAGS ${avx2} MSVC /arch:AVX2)
  add_kernels(avx512 DEFINE QWENLET_AVX512 FLAGS ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni MSVC /arch:AVX512)
  check_cxx_compiler_flag(-mavxvnni has_avxvnni)
  if(has_avxvnni OR MSVC)
    add_kernels(avxvnni DEFINE QWENLET_AVX2 QWENLET_VNNI FLAGS ${avx2} -mavxvnni MSVC /arch:AVX2)
    target_compile_definitions(core PRIVATE QWENLET_HAS_AVXVNNI)
  endif()
elseif(processor MATCHES "^(aarch64|arm64|ARM64)$" AND NOT MSVC)
  add_kernels(neon DEFINE QWENLET_NEON)
  # GCC would move a tile's loads to its start, and then keep its sums on the stack.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(dotprod DEFINE QWENLET_NEON QWENLET_DOTPROD FLAGS -march=armv8.2-a+dotprod ${in_order})
  add_kernels(i8mm DEFINE QWENLET_NEON QWENLET_DOTPROD QWENLET_I8MM FLAGS -march=armv8.2-a+dotprod+i8mm ${in_order})
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NOSTRIP NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core LIBRARY DESTINATION qwenlet/backends/native)
endif()
