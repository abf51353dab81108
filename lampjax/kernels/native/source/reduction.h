// The sum, the maximum or the minimum along the middle axis of x (outer, length, inner). A NaN
// always reaches the result.
#pragma once

#include "call.h"

namespace reducing {

// A job reads up to COLUMNS columns, a BAND of rows at a time.
constexpr Int COLUMNS = 1024, BAND = 8;

struct Sum {
  static constexpr float START = 0;
  static INLINE Vec of(Vec a, Vec b) { return a + b; }
};

struct Maximum {
  static constexpr float START = -INFINITE;
  static INLINE Vec of(Vec a, Vec b) { return b == b ? at_least(a, b) : b; }
};

struct Minimum {
  static constexpr float START = INFINITE;
  static INLINE Vec of(Vec a, Vec b) { return b == b ? at_most(a, b) : b; }
};

// Reduces `length` numbers that follow each other.
template <class Join, class T>
INLINE float along_row(const T* x, Int length) {
  const Vec start = splat(Join::START);
  Vec totals[4] = {start, start, start, start};
  Int j = 0;
  for (; j + 4 * LANES <= length; j += 4 * LANES) {
    UNROLLED for (int i = 0; i < 4; i++) totals[i] = Join::of(totals[i], load(x + j + i * LANES));
  }
  Vec total = Join::of(Join::of(totals[0], totals[1]), Join::of(totals[2], totals[3]));
  along(length - j, [&](Int i, Int count) INLINED {
    total = Join::of(total, lane_numbers() < int(count) ? load(x + j + i, count) : start);
  });
  UNROLLED for (int left = LANES; left > 1; left /= 2) {
    total = Join::of(low_halves(total, total), high_halves(total, total));
  }
  return total[0];
}

// Reduces each column of x (rows, columns), whose rows are `step` apart.
template <class Join, class T>
INLINE void down_columns(const T* x, Int rows, Int columns, Int step, float* result) {
  const auto band = [=](Int top, Int height) INLINED {
    along(columns, [&](Int j, Int count) INLINED {
      Vec total = load(x + top * step + j, count);
      UNROLLED for (Int i = 1; i < height; i++) {
        total = Join::of(total, load(x + (top + i) * step + j, count));
      }
      store(result + j, top ? Join::of(load(result + j, count), total) : total, count);
    });
    // The hardware prefetcher misses reads down a band of short rows.
    for (Int at = 0; at < height * step && step < 256; at += 64 / sizeof(T)) {
      prefetch(x + top * step + at, 4096);
    }
  };
  Int top = 0;
  for (; top + BAND <= rows; top += BAND) band(top, BAND);
  for (; top < rows; top++) band(top, 1);
}

template <class Join, class T>
void run(Call& call) {
  const Array result = call.result(0);
  const Int outer = result[0], pieces = result[1], inner = result[2], length = call.setting(1);
  const Int blocks = parts(inner, COLUMNS), count = outer * pieces * blocks;
  const Int together = parts(count << 14, outer * length * inner);  // Small ones share a job.
  const Int threads = call.threads(8.0 * outer * length * inner);
  const T* input = call.operand(0).data<T>();
  float* output = result.data();
  call.each(parts(count, together), threads, 0, [=](Int job, Scratch) {
    const Int end = min((job + 1) * together, count);
    for (Int i = job * together; i < end; i++) {
      if (inner == 1 && pieces == 1) {  // The usual case needs none of the divisions below.
        output[i] = along_row<Join>(input + i * length, length);
        continue;
      }
      const Int matrix = i / blocks / pieces, piece = i / blocks % pieces, j = i % blocks * COLUMNS;
      const Int top = length * piece / pieces, rows = length * (piece + 1) / pieces - top;
      const T* x = input + (matrix * length + top) * inner + j;
      float* y = output + i / blocks * inner + j;
      if (inner == 1) {
        *y = along_row<Join>(x, rows);
      } else {
        down_columns<Join>(x, rows, min(COLUMNS, inner - j), inner, y);
      }
    }
  });
}

}  // namespace reducing

// (x in float32 or bfloat16; 0, 1 or 2 for the sum, the maximum or the minimum, length) -> the
// results (outer, pieces, inner) of as many pieces of the middle axis, which is at least that long
KERNEL(reduce) {
  using namespace reducing;
  with_type_of(call.operand(0), [&]<class T>(T) {
    const Int kind = call.setting(0);
    kind == 0 ? run<Sum, T>(call) : kind == 1 ? run<Maximum, T>(call) : run<Minimum, T>(call);
  });
}
