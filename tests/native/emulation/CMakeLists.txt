# The headers in include/ shadow the compiler's, so csrc compiles unchanged.
find_path(SIMDE_DIR simde/arm/neon.h)
if(NOT SIMDE_DIR)
  message(FATAL_ERROR "Emulation needs the SIMDe headers. On Debian: apt-get install libsimde-dev")
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  message(FATAL_ERROR "Emulation needs an x86-64 machine with AVX2")
endif()

include_directories(SYSTEM include ${SIMDE_DIR})
target_compile_definitions(kernels PRIVATE TOKENMILL_EMULATE)
foreach(set avx512 avxvnni i8mm neon)
  add_kernels(${set} -mavx2 -mfma -mf16c -Wno-psabi)
endforeach()
