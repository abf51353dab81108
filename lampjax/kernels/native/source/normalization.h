// Layer norm and RMS norm of each row, by the formulas of reference/normalization.py. The rows and
// their gradients are in float32 or bfloat16.
#pragma once

#include "call.h"

namespace normalizing {

// How many jobs share the rows.
inline Int shares(Array x) { return clamp(x.rows() * x.last() >> 15, 1, min(x.rows(), 64)); }

// Calls use<R>(first row) for a job's rows, R at a time. Each addition to a row's sum waits for the
// one before, so the processor needs several rows to keep busy.
template <int R, class Use>
INLINE void by_rows(Int rows, Int job, Int jobs, Use use) {
  Int i = rows * job / jobs;
  const Int end = rows * (job + 1) / jobs;
  for (; i + R <= end; i += R) use.template operator()<R>(i);
  for (; i < end; i++) use.template operator()<1>(i);
}

// A row and its mean. The mean is kept as `first + mean`, so a large offset costs no accuracy.
template <class T>
struct Row {
  const T* x;
  float first, mean;

  INLINE Vec centred(Int j, Int count) const {
    const Vec y = load(x + j, count) - first - mean;
    return count == LANES ? y : lane_numbers() < int(count) ? y : Vec{};
  }
};

template <class T>
void forward(Call& call) {
  const Array x = call.operand(0);
  const Int width = x.last(), jobs = shares(x), centres = call.setting(0);
  const float *gain = call.operand(1).data(), *bias = call.operand(2).data();
  const float eps = *call.operand(3).data();
  const T* inputs = x.data<T>();
  T* outputs = call.result(0).data<T>();
  float* saved = call.result(1).data();
  const auto run = [=]<int R>(Int top) {
    Row<T> rows[R];
    Vec totals[R] = {}, squares[R] = {};
    float scales[R];
    UNROLLED for (int i = 0; i < R; i++) {
      const T* start = inputs + (top + i) * width;
      rows[i] = {start, centres ? widened(*start) : 0, 0};
    }
    if (centres) {
      along(width, [&](Int j, Int count) INLINED {
        UNROLLED for (int i = 0; i < R; i++) totals[i] += rows[i].centred(j, count);
      });
      UNROLLED for (int i = 0; i < R; i++) rows[i].mean = sum(totals[i]) / width;
    }
    along(width, [&](Int j, Int count) INLINED {
      UNROLLED for (int i = 0; i < R; i++) {
        const Vec y = rows[i].centred(j, count);
        squares[i] += y * y;
      }
    });
    UNROLLED for (int i = 0; i < R; i++) {
      const float spread = sum(squares[i]) / width + eps;
      scales[i] = 1 / __builtin_sqrtf(spread) + spread * 0;  // NaN if the squares overflowed.
    }
    UNROLLED for (int i = 0; i < R; i++) {
      T* output = outputs + (top + i) * width;
      along(width, [&, gain, bias](Int j, Int count) INLINED {
        const Vec y = rows[i].centred(j, count) * scales[i] * load(gain + j, count);
        store(output + j, y + load(bias + j, count), count);
      });
      float* own = saved + 3 * (top + i);
      own[0] = rows[i].first, own[1] = rows[i].mean, own[2] = scales[i];
    }
  };
  call.each(jobs, call.threads(16.0 * x.rows() * width), 0,
            [&](Int job, Scratch) { by_rows<4>(x.rows(), job, jobs, run); });
}

template <class T>
void backward(Call& call) {
  const Array x = call.operand(0);
  const Int rows = x.rows(), jobs = shares(x), centres = call.setting(0);
  const Sums sums(call, call.result(1).data(), 2 * x.last(), jobs);
  call.each(jobs, call.threads(16.0 * rows * x.last()), 0, [&](Int job, Scratch) {
    const Int width = x.last();
    const T *inputs = x.data<T>(), *given = call.operand(3).data<T>();
    const float *gain = call.operand(1).data(), *saved = call.operand(2).data();
    T* of_x = call.result(0).data<T>();
    float *of_gain = sums.share(job), *of_bias = of_gain + width;
    memset(of_gain, 0, 8 * width);
    by_rows<2>(rows, job, jobs, [&]<int R>(Int top) INLINED {
      Row<T> rows[R];
      float scales[R];
      Vec totals[R] = {}, aligned[R] = {};
      UNROLLED for (int i = 0; i < R; i++) {
        const float* own = saved + 3 * (top + i);
        rows[i] = {inputs + (top + i) * width, own[0], own[1]}, scales[i] = own[2];
      }
      along(width, [&](Int j, Int count) INLINED {
        const Vec factor = load(gain + j, count);
        Vec for_gain = load(of_gain + j, count), for_bias = load(of_bias + j, count);
        UNROLLED for (int i = 0; i < R; i++) {
          const Vec plain = load(given + (top + i) * width + j, count);
          const Vec weighted = plain * rows[i].centred(j, count) * scales[i];
          totals[i] += plain * factor, aligned[i] += weighted * factor;
          for_gain += weighted, for_bias += plain;
        }
        store(of_gain + j, for_gain, count), store(of_bias + j, for_bias, count);
      });
      UNROLLED for (int i = 0; i < R; i++) {
        const Int at = (top + i) * width;
        const float shift = centres ? sum(totals[i]) / width : 0;
        const float tilt = sum(aligned[i]) / width * scales[i];
        along(width, [&](Int j, Int count) INLINED {
          const Vec slope = load(given + at + j, count) * load(gain + j, count);
          const Vec y = slope - shift - rows[i].centred(j, count) * tilt;
          store(of_x + at + j, y * scales[i], count);
        });
      }
    });
  });
  sums.finish(call);
}

}  // namespace normalizing

// (x, gain, bias, eps; whether to centre) -> (y, each row's first value, mean and scale)
KERNEL(normalize) {
  with_type_of(call.operand(0), [&]<class T>(T) { normalizing::forward<T>(call); });
}

// (x, gain, saved, the gradient of y; whether to centre) -> (the gradient of x, the stacked
// gradients of the gain and the bias)
KERNEL(normalize_backward) {
  with_type_of(call.operand(0), [&]<class T>(T) { normalizing::backward<T>(call); });
}
