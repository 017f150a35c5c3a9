cmake_minimum_required(VERSION 3.20)
project(tokenmill LANGUAGES CXX)

set(TOKENMILL_SKIP "" CACHE STRING "Instruction sets to leave out, such as avx512;avxvnni")
option(TOKENMILL_EMULATE "For tests: the kernels of other CPUs, translated to AVX2" OFF)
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

add_library(kernels STATIC csrc/dispatch.cpp)
target_link_libraries(kernels PUBLIC pool)

# The same kernels, once per instruction set. Add the fastest first.
function(add_kernels name)
  if(name IN_LIST TOKENMILL_SKIP)
    return()
  endif()
  set_property(GLOBAL APPEND_STRING PROPERTY instruction_sets " X(${name})")
  add_library(kernels_${name} OBJECT ${PROJECT_SOURCE_DIR}/csrc/kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(kernels_${name} PRIVATE TOKENMILL_ISA=${name} $<$<CONFIG:Debug>:UNROLL=>)
  target_compile_options(kernels_${name} PRIVATE ${flags} -fno-math-errno ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Leaves a set out unless the compiler and the assembler can build this use of it.
include(CheckCXXSourceCompiles)
function(add_newer_kernels name probe flag)
  set(CMAKE_REQUIRED_FLAGS ${flag})
  check_cxx_source_compiles("${probe}\nint main() {}" BUILDS_${name})
  if(BUILDS_${name})
    add_kernels(${name} ${flag} ${ARGN})
  else()
    message(WARNING "This compiler cannot build the ${name} kernels, so they are left out")
  endif()
endfunction()

if(TOKENMILL_EMULATE)
  add_subdirectory(tests/native/emulation)
else()
  # GCC's partial redundancy elimination keeps a tile's sums in two types at once, and they spill.
  set(no_pre $<$<CXX_COMPILER_ID:GNU>:-fno-tree-pre>)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    # The default tuning splits unaligned 256-bit loads in two.
    set(x86 -mavx2 -mfma -mf16c -mtune=skylake)
    # GCC 12 warns about its own AVX-512 headers.
    add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni ${x86} ${no_pre}
      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    add_newer_kernels(avxvnni
      "#include <immintrin.h>\n__m256i f(__m256i x) { return _mm256_dpbusd_avx_epi32(x, x, x); }"
      -mavxvnni ${x86} ${no_pre})
    add_kernels(avx2 ${x86})
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    # GCC notes each struct that it passes otherwise than before 10.1. No such struct is exported.
    add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>)
    # Scheduling before register allocation hoists a whole tile's loads, and the sums then spill.
    set(arm $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns> ${no_pre})
    add_newer_kernels(i8mm
      "#include <arm_neon.h>\nint32x4_t f(int32x4_t s, int8x16_t x) { return vmmlaq_s32(s, x, x); }"
      -march=armv8.2-a+dotprod+i8mm ${arm})
    add_kernels(neon -march=armv8.2-a+dotprod ${arm})
  endif()
  add_kernels(portable)
endif()
get_property(sets GLOBAL PROPERTY instruction_sets)
file(CONFIGURE OUTPUT generated/instruction_sets.h CONTENT "#define TOKENMILL_SETS(X)${sets}\n")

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
