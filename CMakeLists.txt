cmake_minimum_required(VERSION 3.20)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE NOSTRIP
  csrc/module.cpp csrc/tape.cpp csrc/pool.cpp csrc/dispatch.cpp)
target_compile_options(_native PRIVATE -O2 -ffp-contract=off -Wall)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION tokenmill/backends/cpu)

# The same kernels, once per instruction set. With contraction off, the compiler never decides
# where a multiply and an add fuse, so every copy of a loop rounds alike.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE csrc)
  target_compile_definitions(kernels_${name} PRIVATE TOKENMILL_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # The default tuning splits unaligned 256-bit loads in two.
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  # GCC 12 warns about its own AVX-512 headers.
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
    -mtune=skylake -Wno-uninitialized -Wno-maybe-uninitialized)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
