// Control over subnormal numbers, on which some CPUs spend a hundred cycles for each operation.
#pragma once

#include "vector.h"

namespace tokenmill::TOKENMILL_ISA {

// While one exists, its thread reads and writes subnormal numbers as zeros. Make one in each chunk,
// so that no bit depends on the thread. Do the arithmetic in a KERNEL, which the compiler cannot
// move out of its scope.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(read()) { write(saved_ | kFlags); }
  ~FlushSubnormals() { write(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  using Control = uint32_t;
  static constexpr Control kFlags = 1 << 15 | 1 << 6;  // FTZ and DAZ in MXCSR
  static Control read() { return __builtin_ia32_stmxcsr(); }
  static void write(Control control) { asm volatile("ldmxcsr %0" : : "m"(control) : "memory"); }
#elif defined(__aarch64__)
  using Control = uint64_t;
  static constexpr Control kFlags = 1 << 24;  // FZ in FPCR
  static Control read() {
    Control control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(Control control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#else
  using Control = int;
  static constexpr Control kFlags = 0;
  static Control read() { return 0; }
  static void write(Control) {}
#endif

  Control saved_;
};

}  // namespace tokenmill::TOKENMILL_ISA
