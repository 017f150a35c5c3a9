cmake_minimum_required(VERSION 3.20)
project(tokenmill LANGUAGES CXX)

set(TOKENMILL_SKIP "" CACHE STRING "Instruction sets to leave out, of avx2, avx512 and neon")
option(TOKENMILL_EMULATE "For tests: the AVX-512 and NEON kernels, translated to AVX2" OFF)
option(TOKENMILL_DRIVERS "For tests: the programs of tests/native, and no Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# With contraction off, the compiler never decides where a multiply and an add fuse, so every copy
# of a loop rounds alike.
set(flags $<IF:$<CONFIG:Debug>,-Og,-O2> -ffp-contract=off -Wall)

find_package(Threads REQUIRED)
add_library(pool STATIC csrc/pool.cpp)
target_include_directories(pool PUBLIC csrc)
target_compile_options(pool PUBLIC ${flags})
target_link_libraries(pool PUBLIC Threads::Threads)

# all_kernels.h and all_ops.h include every header of their folder, so a new one is listed nowhere.
foreach(folder kernels ops)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc csrc/${folder}/*.h)
  list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" includes ${headers})
  file(CONFIGURE OUTPUT generated/all_${folder}.h CONTENT "${includes}")
endforeach()
include_directories(${PROJECT_BINARY_DIR}/generated)

add_library(kernels STATIC)
target_link_libraries(kernels PUBLIC pool)

# The same kernels, once per instruction set.
function(add_kernels name)
  if(name IN_LIST TOKENMILL_SKIP)
    target_compile_definitions(kernels PRIVATE TOKENMILL_SKIP_${name})
    return()
  endif()
  add_library(kernels_${name} OBJECT ${PROJECT_SOURCE_DIR}/csrc/kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(kernels_${name} PRIVATE TOKENMILL_ISA=${name} $<$<CONFIG:Debug>:UNROLL=>)
  target_compile_options(kernels_${name} PRIVATE ${flags} -fno-math-errno ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(TOKENMILL_EMULATE)
  add_subdirectory(tests/native/emulation)
else()
  target_sources(kernels PRIVATE csrc/dispatch.cpp)
  add_kernels(portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    # The default tuning splits unaligned 256-bit loads in two.
    add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
    # GCC 12 warns about its own AVX-512 headers.
    add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
      -mtune=skylake -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    # Scheduling before register allocation hoists a whole tile's loads, and the sums then spill.
    add_kernels(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  endif()
endif()

if(TOKENMILL_DRIVERS)
  add_subdirectory(tests/native)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NOSTRIP csrc/module.cpp csrc/tape.cpp)
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION tokenmill/backends/cpu)
  if(SKBUILD AND NOT CMAKE_CROSSCOMPILING)
    # The type stub comes from running the module. An editable install puts it where mypy looks.
    set(stub ${PROJECT_BINARY_DIR}/_native.pyi)
    nanobind_add_stub(stub MODULE _native OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_native>
      DEPENDS _native)
    set(package tokenmill/backends/cpu)
    if(SKBUILD_STATE STREQUAL "editable")
      set(package ${PROJECT_SOURCE_DIR}/src/${package})
    endif()
    install(FILES ${stub} DESTINATION ${package})
  endif()
endif()
