// Functions of each row of an array in float32 or bfloat16: cumulative sums, and softmax,
// log-softmax, L2 normalisation and cosines by the formulas of reference/rowwise.py. The last four
// recompute a row's scale in the backward pass.
#pragma once

#include "call.h"

namespace rowwise {

// One row. `terms` has room for a float for each of its values.
template <class T>
struct Row {
  const T* x;
  Int width;
  float* terms;

  // Lanes beyond the end of the row hold `filler`.
  INLINE Vec read(Int j, Int count, float filler) const {
    const Vec y = load(x + j, count);
    return count == LANES ? y : lane_numbers() < int(count) ? y : splat(filler);
  }

  // Stores y = term(x) in `terms` for each vector of the row, and returns the sum of addend(y).
  template <class Term, class Addend>
  INLINE float keep(float filler, Term term, Addend addend) const {
    Vec total = {};
    along(width, [&](Int j, Int count) INLINED {
      const Vec y = term(read(j, count, filler));
      store(terms + j, y);
      total += addend(y);
    });
    return sum(total);
  }

  template <class Measure>
  INLINE float top(float least, Measure measure) const {
    Vec tops = splat(least);
    along(width,
          [&](Int j, Int count) INLINED { tops = at_least(tops, measure(read(j, count, least))); });
    return largest(tops);
  }
};

constexpr auto SAME = [](Vec x) INLINED { return x; };

// Each function is constructed from a Row, and `value` then gives each vector of the result. The
// gradient of x is slope(term, g, the sum of share(term, g) along the row).
struct Softmax {
  float shift, total, scale;

  template <class T>
  INLINE explicit Softmax(Row<T> row) {
    const float top = row.top(-INFINITE, SAME);
    shift = top * 0 == 0 ? top : 0;
    const auto term = [&](Vec x) INLINED {
      const Vec power = (x - shift) * LOG2_E;
      return power > 127 ? splat(INFINITE) : power_of_2(power);
    };
    total = row.keep(-INFINITE, term, SAME);
    total += total == 0;
    scale = 1 / total;
  }

  INLINE Vec value(Vec, Vec term) const { return term * scale; }
  INLINE Vec share(Vec term, Vec g) const { return term * g; }
  INLINE Vec slope(Vec term, Vec g, float all) const { return term * scale * (g - all * scale); }
};

struct LogSoftmax : Softmax {
  using Softmax::Softmax;
  const float log_total = __builtin_logf(total);

  INLINE Vec value(Vec x, Vec) const { return x - shift - log_total; }
  INLINE Vec share(Vec, Vec g) const { return g; }
  INLINE Vec slope(Vec term, Vec g, float all) const { return g - term * (scale * all); }
};

struct Unit {
  // `shrink` divides by the row's largest magnitude, so that squaring cannot overflow.
  float shrink, scale;

  template <class T>
  INLINE explicit Unit(Row<T> row) {
    const float top = row.top(0, [](Vec x) INLINED { return magnitude(x); });
    shrink = top == 0 ? 0 : 1 / (top < 0x1p120f ? top : 0x1p120f);
    const float squares =
        row.keep(0, [&](Vec x) INLINED { return x * shrink; }, [](Vec x) INLINED { return x * x; });
    scale = 1 / __builtin_sqrtf(squares + (top == 0));
  }

  INLINE Vec value(Vec, Vec term) const { return term * scale; }
  INLINE Vec share(Vec term, Vec g) const { return term * g; }
  INLINE Vec slope(Vec term, Vec g, float all) const {
    return (g - term * (all * scale * scale)) * scale * shrink;
  }
};

// Computes the result or, if the result's gradient is given, the gradient of x.
template <class T, class Function>
void run(Call& call) {
  const Array x = call.operand(0);
  const Int rows = x.rows(), jobs = clamp(rows * x.last() >> 15, 1, rows);
  call.each(jobs, call.threads(32.0 * rows * x.last()), padded(x.last()),
            [&](Int job, Scratch own) {
              const Int width = x.last(), end = rows * (job + 1) / jobs * width;
              const T *inputs = x.data<T>(), *given = call.operand(1).data<T>();
              T* results = call.result(0).data<T>();
              for (Int at = rows * job / jobs * width; at < end; at += width) {
                const Function f(Row<T>{inputs + at, width, own.next});
                const auto write = [&](const T* from, auto result) INLINED {
                  along(width, [&](Int j, Int count) INLINED {
                    store(results + at + j, result(load(from + at + j, count), load(own.next + j)),
                          count);
                  });
                };
                if (!given) {
                  write(inputs, [&](Vec x, Vec term) INLINED { return f.value(x, term); });
                  continue;
                }
                Vec shares = {};
                along(width, [&](Int j, Int count) INLINED {
                  shares += f.share(load(own.next + j), load(given + at + j, count));
                });
                const float all = sum(shares);
                write(given, [&](Vec g, Vec term) INLINED { return f.slope(term, g, all); });
              }
            });
}

// Computes each cosine or, if their gradient is given, the gradients of x and y.
template <class T>
void compare_directions(Call& call) {
  const Array x = call.operand(0);
  const Int rows = x.rows(), jobs = clamp(rows * x.last() >> 15, 1, rows);
  const Int threads = call.threads(32.0 * rows * x.last());
  call.each(jobs, threads, 2 * padded(x.last()), [&](Int job, Scratch scratch) {
    const Int width = x.last();
    const T *xs = x.data<T>(), *ys = call.operand(1).data<T>();
    const float* given = call.operand(2).data();
    float *const of_x = scratch.take(width), *const of_y = scratch.take(width);
    for (Int i = rows * job / jobs; i < rows * (job + 1) / jobs; i++) {
      const Unit first(Row<T>{xs + i * width, width, of_x});
      const Unit second(Row<T>{ys + i * width, width, of_y});
      Vec products = {};
      for (Int j = 0; j < width; j += LANES) products += load(of_x + j) * load(of_y + j);
      const float dot = sum(products);
      if (!given) {
        call.result(0).data()[i] = dot * first.scale * second.scale;
        continue;
      }
      const auto write = [&](T* to, Unit own, const float* terms, const float* others, float g) {
        along(width, [&](Int j, Int count) INLINED {
          store(to + j, own.slope(load(terms + j), load(others + j) * g, dot * g), count);
        });
      };
      write(call.result(0).data<T>() + i * width, first, of_x, of_y, given[i] * second.scale);
      write(call.result(1).data<T>() + i * width, second, of_y, of_x, given[i] * first.scale);
    }
  });
}

// The cumulative sums of the lanes, from the first lane or, if BACKWARDS, from the last.
template <bool BACKWARDS>
INLINE Vec running(Vec x) {
  UNROLLED for (int gap = 1; gap < LANES; gap *= 2) {
    Vec moved = {};
    UNROLLED for (int i = gap; i < LANES; i++) {
      BACKWARDS ? moved[i - gap] = x[i] : moved[i] = x[i - gap];
    }
    x += moved;
  }
  return x;
}

// The total so far is a double, so a long row costs no accuracy.
template <bool BACKWARDS, class T>
void accumulate(const T* x, T* sums, Int width) {
  double total = 0;
  for (Int i = 0, count = parts(width, LANES); i < count; i++) {
    const Int j = (BACKWARDS ? count - 1 - i : i) * LANES;
    const Vec own = running<BACKWARDS>(load(x + j, width - j));
    store(sums + j, own + float(total), width - j);
    total += own[BACKWARDS ? 0 : LANES - 1];
  }
}

}  // namespace rowwise

// (x, y, nothing or the result's gradient) -> the cosine between each pair of rows in float32, or
// the gradients of x and y
KERNEL(cosines) {
  with_type_of(call.operand(0), [&]<class T>(T) { rowwise::compare_directions<T>(call); });
}

// (x; whether from the end) -> the running sums along each row
KERNEL(running_sums) {
  const Array x = call.operand(0);
  const Int rows = x.rows(), width = x.last(), jobs = clamp(rows * width >> 15, 1, rows);
  with_type_of(x, [&]<class T>(T) {
    call.each(jobs, call.threads(32.0 * rows * width), 0, [&](Int job, Scratch) {
      for (Int i = rows * job / jobs; i < rows * (job + 1) / jobs; i++) {
        const T* from = x.data<T>() + i * width;
        T* to = call.result(0).data<T>() + i * width;
        call.setting(0) ? rowwise::accumulate<true>(from, to, width)
                        : rowwise::accumulate<false>(from, to, width);
      }
    });
  });
}

// (x, nothing or the result's gradient; the function's number in rowwise.py) -> the result, or the
// gradient of x
KERNEL(scale_rows) {
  using namespace rowwise;
  with_type_of(call.operand(0), [&]<class T>(T) {
    constexpr void (*RUNS[])(Call&) = {run<T, Softmax>, run<T, LogSoftmax>, run<T, Unit>};
    RUNS[call.setting(0)](call);
  });
}
