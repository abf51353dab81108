// Activations and their gradients, in one pass each. The arrays are in float32 or bfloat16.
#pragma once

#include "call.h"

namespace activations {

// A function at some point. The compiler drops whichever part a pass does not use.
struct Point {
  Vec value, slope;
};

INLINE Point logistic(Vec x) {
  const Vec y = sigmoid(x);
  return {y, y * (1 - y)};
}

INLINE Point silu(Vec x) {
  const auto [gate, slope] = logistic(x);
  return {x * gate, gate + x * slope};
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
  const auto [gate, slope] = logistic(near * (LINEAR + CUBIC * near * near));
  return {x * gate, gate + x * slope * (LINEAR + 3 * CUBIC * near * near)};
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
  return {x >= 3 ? x : inside * (inside * (1.f / 6) + 0.5f),
          x >= 3 ? splat(1) : x <= -3 ? Vec{} : slope};
}

// Calls use(place, count) for each vector of x.
template <class Use>
INLINE void by_vectors(Call& call, Array x, Use use) {
  constexpr Int LENGTH = 1 << 15;
  const Int size = x.rows() * x.last();
  call.each(parts(size, LENGTH), call.threads(16.0 * size), 0, [=](Int job, Scratch) {
    const Use own = use;  // The compiler can tell that no store changes a local copy.
    along(min(LENGTH, size - job * LENGTH),
          [&](Int j, Int count) INLINED { own(job * LENGTH + j, count); });
  });
}

template <class T, Point F(Vec)>
void forward(Call& call) {
  const T *x = call.operand(0).data<T>(), *factor = call.operand(1).data<T>();
  T* y = call.result(0).data<T>();
  by_vectors(call, call.operand(0), [=](Int at, Int count) INLINED {
    const Vec value = F(load(x + at, count)).value;
    store(y + at, factor ? value * load(factor + at, count) : value, count);
  });
}

template <class T, Point F(Vec)>
void backward(Call& call) {
  const T *x = call.operand(0).data<T>(), *factor = call.operand(1).data<T>();
  const T* given = call.operand(2).data<T>();
  T *of_x = call.result(0).data<T>(), *of_factor = call.result(1).data<T>();
  by_vectors(call, call.operand(0), [=](Int at, Int count) INLINED {
    const auto [value, slope] = F(load(x + at, count));
    const Vec g = load(given + at, count);
    if (factor) store(of_factor + at, g * value, count);
    store(of_x + at, (factor ? g * load(factor + at, count) : g) * slope, count);
  });
}

// Calls use<T, F>() for the dtype and the function of a call, in the order of activations.py.
template <class Use>
INLINE void with_function(Call& call, Use use) {
  with_type_of(call.operand(0), [&]<class T>(T) {
    const Int number = call.setting(0);
    if (number == 0) use.template operator()<T, logistic>();
    if (number == 1) use.template operator()<T, silu>();
    if (number == 2) use.template operator()<T, exact_gelu>();
    if (number == 3) use.template operator()<T, tanh_gelu>();
    if (number == 4) use.template operator()<T, softplus>();
    if (number == 5) use.template operator()<T, hard_swish>();
  });
}

}  // namespace activations

// (x, a factor like it or nothing; the function's number) -> function(x) * factor
KERNEL(activate) {
  using namespace activations;
  with_function(call, [&]<class T, Point F(Vec)> { forward<T, F>(call); });
}

// (the operands of `activate`, its result's gradient; its settings) -> those of x and of the factor
KERNEL(activate_backward) {
  using namespace activations;
  with_function(call, [&]<class T, Point F(Vec)> { backward<T, F>(call); });
}
