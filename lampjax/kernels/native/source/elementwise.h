// Elementwise functions of one array or two, and their gradients, in one pass each. The arrays are
// in float32 or bfloat16.
#pragma once

#include "call.h"

namespace elementwise {

// A function's value and derivatives at one point. The compiler drops what a pass does not use.
struct Point {
  Vec value, slope, other_slope = {};
};

INLINE Point logistic(Vec x) {
  const Vec y = sigmoid(x);
  return {y, y * (1 - y)};
}

INLINE Point silu(Vec x) {
  const Point gate = logistic(x);
  return {x * gate.value, gate.value + x * gate.slope};
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
INLINE Point exact_gelu(Vec x) {
  const Vec bell = power_of_2(x * x * (-LOG2_E / 2)), t = 1 / (1 + 0.23164189f * magnitude(x));
  const Vec tail =
      bell * t *
      (0.127414796f +
       t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
  const Vec gate = x < 0 ? tail : 1 - tail;
  return {x * gate, gate + x * bell * 0.39894228f};
}

// (1 + tanh(z)) / 2 is sigmoid(2 z).
INLINE Point tanh_gelu(Vec x) {
  constexpr float LINEAR = 1.59576912f, CUBIC = LINEAR * 0.044715f;
  const Vec near = at_most(at_least(x, splat(-11)), splat(11));  // The cube must not overflow.
  const Point gate = logistic(near * (LINEAR + CUBIC * near * near));
  return {x * gate.value, gate.value + x * gate.slope * (LINEAR + 3 * CUBIC * near * near)};
}

// log(1 + u) is 2 atanh(s) for s = u / (2 + u), whose series is short as s is at most 1/3.
INLINE Point softplus(Vec x) {
  const Vec u = power_of_2(magnitude(x) * -LOG2_E), s = u / (2 + u);
  Vec series = {};
  UNROLLED for (int n = 13; n > 0; n -= 2) series = series * (s * s) + 2.f / n;
  return {at_least(x, Vec{}) + s * series, (x < 0 ? u : splat(1)) / (1 + u)};
}

INLINE Point hard_swish(Vec x) {
  const Vec inside = magnitude(x) >= 3 ? Vec{} : x, slope = inside * (1.f / 3) + 0.5f;
  return {x >= 3 ? x : inside * (inside * (1.f / 6) + 0.5f), x >= 3    ? splat(1)
                                                             : x <= -3 ? Vec{}
                                                                       : slope};
}

INLINE Point leaky_relu(Vec x, float negative_slope) {
  const Vec slope = x >= 0 ? splat(1) : splat(negative_slope);
  return {x * slope, slope};
}

INLINE Point gated(Vec gate, Vec up) {
  const Point y = silu(gate);
  return {y.value * up, y.slope * up, y.value};
}

INLINE Point squared_error(Vec x, Vec target) {
  const Vec gap = x - target;
  return {gap * gap, 2 * gap, -2 * gap};
}

INLINE Point absolute_error(Vec x, Vec target) {
  const Vec gap = x - target, sign = gap > 0 ? splat(1) : gap < 0 ? splat(-1) : gap;
  return {magnitude(gap), sign, -sign};
}

INLINE Point smooth_error(Vec x, Vec target) {
  const Vec gap = x - target, slope = at_most(at_least(gap, splat(-1)), splat(1));
  return {slope * (gap - slope / 2), slope, -slope};
}

// A weight of 0 cancels an infinite term.
INLINE Point binary_cross_entropy(Vec x, Vec target) {
  const auto term = [](Vec weight, Vec y)
                        INLINED { return (weight == 0) & (y == INFINITE) ? Vec{} : y; };
  const Point if_true = softplus(-x), if_false = softplus(x);
  const Vec first = term(target, if_true.value), second = term(1 - target, if_false.value);
  return {target * first + (1 - target) * second,
          (1 - target) * if_false.slope - target * if_true.slope, first - second};
}

// How many values one job takes. elementwise.py has the same number.
constexpr Int LENGTH = 1 << 15;

// Calls use(place, count) for each vector of x.
template <class Use>
INLINE void by_vectors(Call& call, Array x, Use use) {
  const Int size = x.rows() * x.last();
  call.each(parts(size, LENGTH), call.threads(16.0 * size), 0, [=](Int job, Scratch) {
    const Use own = use;  // The compiler can tell that no store changes a local copy.
    along(min(LENGTH, size - job * LENGTH),
          [&](Int j, Int count) INLINED { own(job * LENGTH + j, count); });
  });
}

template <auto F>
constexpr bool TAKES_TWO = requires { F(Vec{}, Vec{}); };

template <auto F>
constexpr bool TAKES_A_NUMBER = requires { F(Vec{}, 0.f); };

// A function from (place, count) to F at that vector of the call's operands.
template <auto F, class T>
INLINE auto points(const Call& call) {
  const T *x = call.operand(0).data<T>(), *other = call.operand(1).data<T>();
  // Only a function that takes a number has that setting.
  const float number = __builtin_bit_cast(float, uint32_t(TAKES_A_NUMBER<F> ? call.setting(2) : 0));
  return [=](Int at, Int count) INLINED {
    if constexpr (TAKES_TWO<F>) {
      return F(load(x + at, count), load(other + at, count));
    } else if constexpr (TAKES_A_NUMBER<F>) {
      return F(load(x + at, count), number);
    } else {
      return F(load(x + at, count));
    }
  };
}

// Writes one sum of the function's values for each job.
template <class T, auto F>
void add_up(Call& call) {
  const Int size = call.operand(0).rows() * call.operand(0).last();
  call.each(parts(size, LENGTH), call.threads(16.0 * size), 0, [&](Int job, Scratch) {
    const auto point = points<F, T>(call);
    Vec total = {};
    along(min(LENGTH, size - job * LENGTH), [&](Int j, Int count) INLINED {
      const Vec y = point(job * LENGTH + j, count).value;
      total += count == LANES ? y : lane_numbers() < int(count) ? y : Vec{};
    });
    call.result(0).data()[job] = sum(total);
  });
}

// R is the type of the function's result.
template <class T, class R, auto F>
void run(Call& call) {
  const auto point = points<F, T>(call);
  const R* given = call.operand(2).data<R>();
  const bool is_summed = call.setting(1);
  if (!given && is_summed) return add_up<T, F>(call);
  if (!given) {
    R* y = call.result(0).data<R>();
    return by_vectors(call, call.operand(0), [=](Int at, Int count) INLINED {
      store(y + at, point(at, count).value, count);
    });
  }
  T *of_x = call.result(0).data<T>(), *of_other = call.result(TAKES_TWO<F>).template data<T>();
  by_vectors(call, call.operand(0), [=](Int at, Int count) INLINED {
    const Point y = point(at, count);
    const Vec g = is_summed ? splat(widened(*given)) : load(given + at, count);
    store(of_x + at, g * y.slope, count);
    if (TAKES_TWO<F>) store(of_other + at, g * y.other_slope, count);
  });
}

template <class T, class R, auto... F>
constexpr void (*RUNS[sizeof...(F)])(Call&) = {run<T, R, F>...};

}  // namespace elementwise

// (x, another like it or nothing, the result's gradient or nothing; the function's number in
// elementwise.py, whether the result is summed, the bits of any float that the function takes) ->
// the result, or else the gradient of each array
KERNEL(activate) {
  using namespace elementwise;
  with_type_of(call.operand(0), [&]<class T>(T) {
    RUNS<T, T, logistic, silu, exact_gelu, tanh_gelu, softplus, hard_swish, gated,
         leaky_relu>[call.setting(0)](call);
  });
}

// Like `activate`, for a loss, whose result is in float32.
KERNEL(compare) {
  using namespace elementwise;
  with_type_of(call.operand(0), [&]<class T>(T) {
    RUNS<T, float, squared_error, absolute_error, smooth_error, binary_cross_entropy>[call.setting(
        0)](call);
  });
}
