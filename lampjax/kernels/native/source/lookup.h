// Rows of a table in float32 or bfloat16, and the table's gradient. An id is clamped to the table,
// and the row of an invalid id is multiplied by NaN.
#pragma once

#include "call.h"

namespace lookups {

// How many lookups ahead a row is prefetched.
constexpr Int AHEAD = 8;

struct Lookup {
  const int32_t* ids;
  const uint8_t* valid;
  Int count, rows, width;

  Lookup(const Call& call, Array table, Array vectors)
      : ids(call.operand(1).data<int32_t>()),
        valid(call.operand(2).data<uint8_t>()),
        count(vectors.rows()),
        rows(table[0]),
        width(table[1]) {}

  Int row(Int i) const { return clamp(ids[i], 0, rows - 1); }
  float factor(Int i) const { return valid[i] ? 1 : __builtin_nanf(""); }

  // Calls use(i) for each i below `total`, in parallel.
  template <class Use>
  INLINE void by_rows(Call& call, Int total, Use use) const {
    const Int jobs = clamp(total * width >> 15, 1, total);
    call.each(jobs, call.threads(8.0 * total * width), 0, [=](Int job, Scratch) {
      const Use own = use;  // The compiler can tell that no store changes a local copy.
      for (Int i = total * job / jobs, end = total * (job + 1) / jobs; i < end; i++) own(i);
    });
  }
};

template <class T>
void forward(Call& call) {
  const Lookup lookup(call, call.operand(0), call.result(0));
  const T* table = call.operand(0).data<T>();
  T* vectors = call.result(0).data<T>();
  lookup.by_rows(call, lookup.count, [=](Int i) INLINED {
    constexpr Int IN_A_LINE = 64 / sizeof(T);
    const Int width = lookup.width;
    const T *from = table + lookup.row(i) * width,
            *later = table + lookup.row(min(i + AHEAD, lookup.count - 1)) * width;
    T* to = vectors + i * width;
    Int j = 0;
    for (; j + IN_A_LINE <= width && lookup.valid[i]; j += IN_A_LINE) {
      prefetch(later + j, 0);
      memcpy(to + j, from + j, 64);
    }
    for (; j < width; j += LANES) {
      store(to + j, load(from + j, width - j) * lookup.factor(i), width - j);
    }
  });
}

// The lookups are sorted by their rows, and each row of the table sums its own. So it is written
// once, and its sum has a fixed order.
template <class T>
void backward(Call& call) {
  const Lookup lookup(call, call.result(0), call.operand(0));
  const Memory lists(lookup.rows + 1 + lookup.count);
  if (!call.has(lists)) return;
  int32_t *starts = (int32_t*)lists.floats, *sorted = starts + lookup.rows + 1;
  memset(starts, 0, 4 * (lookup.rows + 1));
  for (Int i = 0; i < lookup.count; i++) starts[lookup.row(i)]++;
  for (Int row = 0, end = 0; row <= lookup.rows; row++) starts[row] = end += starts[row];
  for (Int i = lookup.count - 1; i >= 0; i--) sorted[--starts[lookup.row(i)]] = i;
  const T* given = call.operand(0).data<T>();
  T* table = call.result(0).data<T>();
  lookup.by_rows(call, lookup.rows, [=](Int row) INLINED {
    constexpr int V = 8;
    const Int width = lookup.width;
    for (Int j = 0; j < width; j += V * LANES) {
      Vec sums[V] = {};
      for (Int k = starts[row], end = starts[row + 1]; k < end; k++) {
        const Int i = sorted[k];
        const T* later = given + sorted[min(k + AHEAD, lookup.count - 1)] * width;
        UNROLLED for (int v = 0; v < V; v++) {
          const Int at = j + v * LANES;
          if (at >= width) break;
          prefetch(later + at, 0);
          sums[v] += load(given + i * width + at, width - at) * lookup.factor(i);
        }
      }
      UNROLLED for (int v = 0; v < V; v++) {
        const Int at = j + v * LANES;
        if (at < width) store(table + row * width + at, sums[v], width - at);
      }
    }
  });
}

}  // namespace lookups

// (table, ids, which of them are valid) -> their rows
KERNEL(look_up) {
  with_type_of(call.operand(0), [&]<class T>(T) { lookups::forward<T>(call); });
}

// (the gradient of the rows, ids, which of them are valid) -> the table's gradient
KERNEL(look_up_backward) {
  with_type_of(call.operand(0), [&]<class T>(T) { lookups::backward<T>(call); });
}
