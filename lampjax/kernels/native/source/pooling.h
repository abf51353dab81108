// The maximum or the sum of each window of images (N, H, W, C), in float32 or bfloat16. Both passes
// gather: a cell's gradient comes from the windows that cover it, so no two jobs write to one
// place.
#pragma once

#include "call.h"

namespace pooling {

// The cells or the windows from `first` up to `end`.
struct Range {
  Int first, end;
};

struct Axis {
  Int size, stride, before, cells, windows;

  // Where a cell is within a window.
  Int place(Int cell, Int window) const { return cell + before - window * stride; }

  Range cells_of(Int window) const {
    return {max(window * stride - before, 0), min(window * stride - before + size, cells)};
  }
  Range windows_over(Int cell) const {
    const Int first = parts(max(cell + before - size + 1, 0), stride);
    return {first, min((cell + before) / stride + 1, windows)};
  }
};

struct Pool {
  Axis down, across;
  Int channels;
  float divisor;

  Pool(const Call& call, Array x, Array y)
      : down{call.setting(0), call.setting(2), call.setting(4), x[1], y[1]},
        across{call.setting(1), call.setting(3), call.setting(5), x[2], y[2]},
        channels(x[3]),
        divisor(call.setting(6)) {}

  // The row-major index of a cell within its window.
  INLINE Vec number(Int row, Int column) const { return splat(row * across.size + column); }
};

// One cell of the array that a pass writes, and the rows and columns that it reads.
struct Place {
  Int example, row, column;
  Range rows, columns;
};

// Calls use<V>(place, channel, count) for V vectors of channels at a time, all over `target`. The
// last of the vectors has `count` channels, or is full. READS is the method of Axis that gives a
// place's ranges.
template <auto READS, class Use>
INLINE void by_cells(Call& call, Pool p, Array target, Int reads, Use use) {
  const Int height = target[1], width = target[2], channels = target[3], rows = target[0] * height;
  const Int jobs = clamp(rows * width * channels * reads >> 16, 1, rows);
  const Int threads = call.threads(6.0 * rows * width * channels * reads);
  call.each(jobs, threads, width * sizeof(Range) / 4, [=](Int job, Scratch scratch) {
    const Use own = use;  // The compiler can tell that no store changes a local copy.
    Range* const columns = reinterpret_cast<Range*>(scratch.next);
    for (Int i = 0; i < width; i++) columns[i] = (p.across.*READS)(i);
    for (Int i = rows * job / jobs; i < rows * (job + 1) / jobs; i++) {
      Place place{i / height, i % height, 0, (p.down.*READS)(i % height), {}};
      for (; place.column < width; place.column++) {
        place.columns = columns[place.column];
        Int j = 0;
        for (; j + 4 * LANES <= channels; j += 4 * LANES) {
          own.template operator()<4>(place, j, LANES);
        }
        for (; j + LANES < channels; j += 2 * LANES) {
          own.template operator()<2>(place, j, channels - j - LANES);
        }
        if (j < channels) own.template operator()<1>(place, j, channels - j);
      }
    }
  });
}

template <class T, bool IS_MAXIMUM>
void forward(Call& call) {
  const Pool p(call, call.operand(0), call.result(0));
  const T* x = call.operand(0).data<T>();
  T* y = call.result(0).data<T>();
  uint8_t* winners = call.result(1).data<uint8_t>();
  const auto gather = [=]<int V>(Place place, Int j, Int last) INLINED {
    const auto [example, row, column, rows, columns] = place;
    const Vec first =
        p.number(p.down.place(rows.first, row), p.across.place(columns.first, column));
    Vec results[V], numbers[V];
    UNROLLED for (int v = 0; v < V; v++) {
      results[v] = splat(IS_MAXIMUM ? -INFINITE : 0), numbers[v] = first;
    }
    Vec start = first;
    for (Int a = rows.first; a < rows.end; a++, start += float(p.across.size)) {
      const T* line = x + (example * p.down.cells + a) * p.across.cells * p.channels + j;
      Vec number = start;
      for (Int b = columns.first; b < columns.end; b++, number += 1) {
        UNROLLED for (int v = 0; v < V; v++) {
          const Vec cell = load(line + b * p.channels + v * LANES, v < V - 1 ? LANES : last);
          const Ints wins = (cell > results[v]) | (cell != cell);
          results[v] = IS_MAXIMUM ? (wins ? cell : results[v]) : results[v] + cell;
          numbers[v] = wins ? number : numbers[v];
        }
      }
    }
    const Int at = ((example * p.down.windows + row) * p.across.windows + column) * p.channels + j;
    UNROLLED for (int v = 0; v < V; v++) {
      store(y + at + v * LANES, IS_MAXIMUM ? results[v] : results[v] / p.divisor,
            v < V - 1 ? LANES : last);
      if (IS_MAXIMUM) store(winners + at + v * LANES, numbers[v], v < V - 1 ? LANES : last);
    }
  };
  by_cells<&Axis::cells_of>(call, p, call.result(0), p.down.size * p.across.size, gather);
}

template <class T, bool IS_MAXIMUM>
void backward(Call& call) {
  const Pool p(call, call.result(0), call.operand(0));
  const T* g = call.operand(0).data<T>();
  const uint8_t* winners = call.operand(1).data<uint8_t>();
  T* of_x = call.result(0).data<T>();
  const auto gather = [=]<int V>(Place place, Int j, Int last) INLINED {
    const auto [example, row, column, rows, columns] = place;
    Vec sums[V] = {};
    for (Int a = rows.first; a < rows.end; a++) {
      const Int line = (example * p.down.windows + a) * p.across.windows * p.channels + j;
      for (Int b = columns.first; b < columns.end; b++) {
        const Vec number = p.number(p.down.place(row, a), p.across.place(column, b));
        UNROLLED for (int v = 0; v < V; v++) {
          const Int at = line + b * p.channels + v * LANES;
          const Vec share = load(g + at, v < V - 1 ? LANES : last);
          sums[v] += !IS_MAXIMUM                                              ? share
                     : load(winners + at, v < V - 1 ? LANES : last) == number ? share
                                                                              : Vec{};
        }
      }
    }
    T* target = of_x + ((example * p.down.cells + row) * p.across.cells + column) * p.channels + j;
    UNROLLED for (int v = 0; v < V; v++) {
      store(target + v * LANES, IS_MAXIMUM ? sums[v] : sums[v] / p.divisor,
            v < V - 1 ? LANES : last);
    }
  };
  const Int reads = parts(p.down.size, p.down.stride) * parts(p.across.size, p.across.stride);
  by_cells<&Axis::windows_over>(call, p, call.result(0), reads, gather);
}

}  // namespace pooling

// (x; the windows' sizes, strides and leading padding, a sum's divisor) -> (y, the number of the
// cell that holds each maximum, or nothing for sums)
KERNEL(pool) {
  using namespace pooling;
  with_type_of(call.operand(0), [&]<class T>(T) {
    call.result(1).data() ? forward<T, true>(call) : forward<T, false>(call);
  });
}

// (the gradient of y, the second result of `pool`; its settings) -> the gradient of x
KERNEL(pool_backward) {
  using namespace pooling;
  with_type_of(call.operand(0), [&]<class T>(T) {
    call.operand(1).data() ? backward<T, true>(call) : backward<T, false>(call);
  });
}
