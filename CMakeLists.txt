cmake_minimum_required(VERSION 3.18...3.31)
project(leyden LANGUAGES CXX)

option(LEYDEN_CHECKED "For tests: every x86 tier through SIMDe, under ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_kernels NOMINSIZE
  csrc/runtime/bindings.cpp csrc/runtime/mapping_guard.cpp csrc/runtime/pool.cpp
  csrc/tiers/select.cpp csrc/tiers/portable.cpp)
if(LEYDEN_CHECKED OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_kernels PRIVATE csrc/tiers/avx512.cpp csrc/tiers/avx2.cpp csrc/tiers/avxvnni.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(_kernels PRIVATE csrc/tiers/neon.cpp)
endif()
target_include_directories(_kernels PRIVATE csrc)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# The compiler may not fuse or reorder arithmetic: two copies of a loop must round alike.
target_compile_options(_kernels PRIVATE -O2 -fno-fast-math -ffp-contract=off -fno-math-errno -falign-loops=64 -Wall -Wextra)

if(LEYDEN_CHECKED)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_definitions(_kernels PRIVATE LEYDEN_SIMDE)
  target_compile_options(_kernels PRIVATE ${sanitizers} -Og -g1 -Wno-psabi)
  target_link_options(_kernels PRIVATE ${sanitizers})
endif()

install(TARGETS _kernels LIBRARY DESTINATION leyden/backends/cpu)
