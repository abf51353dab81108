// Cross-entropy's passes over the logits (..., classes), which are in float32 or bfloat16.
#pragma once

#include "call.h"

namespace entropies {

// Calls use(row, how many values there are from its start to the end of the job) for each row.
// With few classes, most vectors run past their row's end. Within a job, they are still read and
// written whole: the next row then overwrites what was written to it.
template <class Use>
INLINE void by_rows(Call& call, Array x, Use use) {
  const Int rows = x.rows(), width = x.last(), jobs = clamp(rows * width >> 15, 1, rows);
  call.each(jobs, call.threads(32.0 * rows * width), 0, [=](Int job, Scratch) {
    const Use own = use;  // The compiler can tell that no store changes a local copy.
    const Int end = rows * (job + 1) / jobs;
    for (Int i = rows * job / jobs; i < end; i++) own(i, (end - i) * width);
  });
}

template <class T>
void forward(Call& call) {
  const Array x = call.operand(0);
  const T* logits = x.data<T>();
  const Int width = x.last();
  float *tops = call.result(0).data(), *totals = call.result(1).data();
  by_rows(call, x, [=](Int i, Int room) INLINED {
    const auto read = [&](Int j, Int count) INLINED {
      const Vec y = load(logits + i * width + j, count == LANES ? LANES : room - j);
      return count == LANES ? y : lane_numbers() < int(count) ? y : splat(-INFINITE);
    };
    Vec top = splat(-INFINITE), total = {};
    along(width, [&](Int j, Int count) INLINED { top = at_least(top, read(j, count)); });
    top = splat(largest(top));
    along(width,
          [&](Int j, Int count) INLINED { total += power_of_2((read(j, count) - top) * LOG2_E); });
    tops[i] = top[0], totals[i] = sum(total);
  });
}

template <class T>
void backward(Call& call) {
  const Array x = call.operand(0);
  const T* logits = x.data<T>();
  const Int width = x.last();
  const float *tops = call.operand(1).data(), *totals = call.operand(2).data();
  const int32_t* labels = call.operand(3).data<int32_t>();
  const uint8_t* kept = call.operand(4).data<uint8_t>();
  const float* given = call.operand(5).data();
  T* slopes = call.result(0).data<T>();
  by_rows(call, x, [=](Int i, Int room) INLINED {
    if (!kept[i]) return void(memset(slopes + i * width, 0, width * sizeof(T)));
    const float top = tops[i], share = 1 / totals[i], g = given[i];
    const Ints label = labels[i] - lane_numbers();
    for (Int j = 0; j < width; j += LANES) {
      const Vec chance =
          power_of_2((load(logits + i * width + j, room - j) - top) * LOG2_E) * share;
      store(slopes + i * width + j, (label == int(j) ? chance - 1 : chance) * g, room - j);
    }
  });
}

}  // namespace entropies

// logits -> (each row's maximum, each row's sum of exp(logit - maximum))
KERNEL(exponential_sums) {
  with_type_of(call.operand(0), [&]<class T>(T) { entropies::forward<T>(call); });
}

// (logits, the results of `exponential_sums`, labels, which rows are kept, the losses' gradient) ->
// the logits' gradient
KERNEL(cross_entropy_backward) {
  with_type_of(call.operand(0), [&]<class T>(T) { entropies::backward<T>(call); });
}
