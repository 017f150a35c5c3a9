// A short convolution.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline void short_conv(Tape& tape, Array<Half, 3> cache, int group, int first_channel, int channels,
                       Array<const float, 2> weight, Maybe<float> bias, Buffer gated, Buffer out) {
  const size_t width = out.width, block_stride = cache.shape(2);
  const size_t page_width = block_stride / kBlockSize / kRowAlignment * kRowAlignment;
  require(size_t(gated.width) == 3 * width && gated.axis == Axis::kToken &&
              out.axis == Axis::kToken && weight.shape(1) == width &&
              (!bias || bias->size() == width) && first_channel >= 0 && channels >= 0 &&
              channels <= out.width - first_channel,
          "short_conv: wrong shape");
  require(size_t(channels) <= cache.shape(0) * page_width, "short_conv: wrong cache shape");
  const int taps = int(weight.shape(0)), blocks = int(cache.shape(1));
  tape.use_cache(group, blocks);
  tape.record({gated, out}, [=](const Step& step) {
    const ShortConv layer = {first_channel, channels,        taps,
                             weight.data(), data_of(bias),   cache.data(),
                             blocks,        int(page_width), block_stride};
    step.kernels.short_conv(step.pool, layer, step.batch(group), step.rows(gated), step.rows(out));
  });
}

inline const Binding kShortConv([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("short_conv", short_conv, "cache"_a.noconvert(), "group"_a, "first_channel"_a,
           "channels"_a, "weight"_a.noconvert(), "bias"_a.noconvert().none(), "gated"_a, "out"_a,
           "Fills some columns of `out`. `weight` is [taps, all channels].");
});

}  // namespace tokenmill::ops
