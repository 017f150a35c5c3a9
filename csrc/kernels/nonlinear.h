// Activation functions. Each is within 3e-7 of the exact one, relative to max(1, |x|).
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// x * sigmoid(gate)
INLINE F32 gated_by(F32 x, F32 gate) { return x / (1 + exp2(min(gate * -kLog2E, splat(126)))); }

INLINE F32 tanh(F32 x) {
  const F32 decay = exp2(abs(x) * (-2 * kLog2E));
  const F32 magnitude = (1 - decay) / (1 + decay);
  return F32(U32(magnitude) | (U32(x) & 0x80000000)) + x * 0;  // A NaN stays one.
}

// log(1 + e^x), by the series of log((1 + z) / (1 - z)) for z up to a third.
INLINE F32 softplus(F32 x) {
  const F32 small = exp2(abs(x) * -kLog2E), z = small / (2 + small);
  F32 sum = splat(2.f / 13);
  UNROLL
  for (int n = 11; n > 0; n -= 2) sum = fma(sum, z * z, splat(2.f / n));
  return fma(sum, z, max(splat(0), x));
}

INLINE F32 soft_cap(F32 x, float cap) { return tanh(x * (1 / cap)) * cap; }

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun.
INLINE F32 gelu(F32 x) {
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                               0.254829592f};
  const F32 t = 1 / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  F32 sum = splat(kSeries[0] / 2);
  UNROLL
  for (int n = 1; n < 5; ++n) sum = fma(sum, t, splat(kSeries[n] / 2));
  const F32 tail = sum * t * exp2(x * x * (-kLog2E / 2));
  return max(splat(0), x) - abs(x) * tail;
}

INLINE F32 swiglu(ClampedSwiglu form, F32 gate, F32 up) {
  const F32 limit = splat(form.limit);
  gate = min(limit, gate);
  return gated_by(gate, gate * form.alpha) * (max(-limit, min(limit, up)) + 1);
}

// Calls `f(function)` with the activation's function of a vector.
template <class F>
INLINE void with_activation(Activation activation, const F& f) {
  switch (activation) {
    case Activation::kNone:
      return f([](F32 x) { return x; });
    case Activation::kSilu:
      return f([](F32 x) { return gated_by(x, x); });
    case Activation::kGelu:
      return f([](F32 x) { return gelu(x); });
    case Activation::kGeluTanh:
      return f([](F32 x) { return gated_by(x, x * (1.59576912f + 0.07135481627f * x * x)); });
    case Activation::kRelu:
      return f([](F32 x) { return max(splat(0), x); });
    case Activation::kRelu2:
      return f([](F32 x) { return max(splat(0), x) * max(splat(0), x); });
    case Activation::kTanh:
      return f([](F32 x) { return tanh(x); });
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
