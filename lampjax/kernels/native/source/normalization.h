// Layer norm and RMS norm of each row, and the sums of batch norm, by the formulas of
// reference/normalization.py.
#pragma once

#include "call.h"

namespace normalizing {

// How many jobs share the rows.
inline Int shares(Array x) { return clamp(x[0] * x[1] >> 15, 1, min(x[0], 64)); }

// A row about its mean. That is kept in two parts, so that an offset costs no accuracy.
struct Row {
  const float* x;
  float first, mean;

  INLINE Vec centred(Int j, Int count) const {
    const Vec y = load(x + j, count) - first - mean;
    return count == LANES ? y : lane_numbers() < int(count) ? y : Vec{};
  }
};

}  // namespace normalizing

// (x, gain, bias, eps; whether to centre) -> (y, each row's first value, mean and scale)
KERNEL(normalize) {
  using namespace normalizing;
  const Array x = call.operand(0);
  const Int rows = x[0], width = x[1], jobs = shares(x), centres = call.setting(0);
  const float *inputs = x.data(), *gain = call.operand(1).data(), *bias = call.operand(2).data();
  const float eps = *call.operand(3).data();
  float *outputs = call.result(0).data(), *saved = call.result(1).data();
  call.each(jobs, call.threads(16.0 * rows * width), 0, [=](Int job, Scratch) {
    for (Int i = rows * job / jobs; i < rows * (job + 1) / jobs; i++) {
      Row row{inputs + i * width, centres ? inputs[i * width] : 0, 0};
      Vec total = {}, squares = {};
      if (centres) along(width, [&](Int j, Int count) INLINED { total += row.centred(j, count); });
      row.mean = sum(total) / width;
      along(width, [&](Int j, Int count)
                       INLINED { squares += row.centred(j, count) * row.centred(j, count); });
      const float spread = sum(squares) / width + eps;
      const float scale =
          1 / __builtin_sqrtf(spread) + spread * 0;  // NaN if the squares overflowed.
      along(width, [&](Int j, Int count) INLINED {
        const Vec y = row.centred(j, count) * scale * load(gain + j, count);
        store(outputs + i * width + j, y + load(bias + j, count), count);
      });
      saved[3 * i] = row.first, saved[3 * i + 1] = row.mean, saved[3 * i + 2] = scale;
    }
  });
}

// (x, gain, saved, the gradient of y; whether to centre) -> those of x, and of gain and bias as a
// pair
KERNEL(normalize_backward) {
  using namespace normalizing;
  const Array x = call.operand(0);
  const Int rows = x[0], width = x[1], jobs = shares(x), centres = call.setting(0);
  const float *inputs = x.data(), *gain = call.operand(1).data(), *saved = call.operand(2).data();
  const float* given = call.operand(3).data();
  float* of_x = call.result(0).data();
  const Sums sums(call, call.result(1).data(), 2 * width, jobs);
  call.each(jobs, call.threads(16.0 * rows * width), 0, [&](Int job, Scratch) {
    float *of_gain = sums.share(job), *of_bias = of_gain + width;
    memset(of_gain, 0, 8 * width);
    for (Int i = rows * job / jobs; i < rows * (job + 1) / jobs; i++) {
      const Row row{inputs + i * width, saved[3 * i], saved[3 * i + 1]};
      const float scale = saved[3 * i + 2], *g = given + i * width;
      Vec total = {}, aligned = {};
      along(width, [&](Int j, Int count) INLINED {
        const Vec plain = load(g + j, count), weighted = plain * row.centred(j, count) * scale;
        total += plain * load(gain + j, count);
        aligned += weighted * load(gain + j, count);
        store(of_gain + j, load(of_gain + j, count) + weighted, count);
        store(of_bias + j, load(of_bias + j, count) + plain, count);
      });
      const float shift = centres ? sum(total) / width : 0, tilt = sum(aligned) / width * scale;
      along(width, [&](Int j, Int count) INLINED {
        const Vec slope = load(g + j, count) * load(gain + j, count);
        store(of_x + i * width + j, (slope - shift - row.centred(j, count) * tilt) * scale, count);
      });
    }
  });
  sums.finish(call);
}

// (x, a centre for each column, weights like x or nothing) -> over the rows, the sums of w and of
// w * (x - centre), as a pair. Without weights, w is x - centre.
KERNEL(column_sums) {
  using namespace normalizing;
  constexpr Int AT_ONCE = 16;  // Adding in stages also keeps the rounding small.
  const Array x = call.operand(0);
  const Int rows = x[0], width = x[1], jobs = clamp(rows * width >> 16, 1, min(rows, 256));
  const float *inputs = x.data(), *centres = call.operand(1).data(),
              *weights = call.operand(2).data();
  const Sums sums(call, call.result(0).data(), 2 * width, jobs);
  call.each(jobs, call.threads(8.0 * rows * width), 0, [&](Int job, Scratch) {
    float *firsts = sums.share(job), *seconds = firsts + width;
    memset(firsts, 0, 8 * width);
    for (Int top = rows * job / jobs, end = rows * (job + 1) / jobs; top < end; top += AT_ONCE) {
      along(width, [&](Int j, Int count) INLINED {
        const Vec centre = load(centres + j, count);
        Vec first = {}, second = {};
        for (Int at = top * width + j; at < min(top + AT_ONCE, end) * width; at += width) {
          const Vec gap = load(inputs + at, count) - centre;
          const Vec weight = weights ? load(weights + at, count) : gap;
          first += weight;
          second += weight * gap;
        }
        store(firsts + j, load(firsts + j, count) + first, count);
        store(seconds + j, load(seconds + j, count) + second, count);
      });
    }
  });
  sums.finish(call);
}
