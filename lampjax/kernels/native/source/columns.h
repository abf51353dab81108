// Batch norm's sums and all of group norm. Both see x (..., channels) as a stack of matrices
// (cells, channels), in float32 or bfloat16, and start from a pair of sums down each column.
#pragma once

#include "call.h"

namespace columns {

// Rows are added a band at a time, which also keeps the rounding small.
constexpr Int BAND = 8;

// The hardware prefetcher misses reads down a band. So each vector of columns prefetches its part
// of the next band, in memory order.
template <class T>
INLINE void prefetch_next(const T* band, Int width, Int j) {
  UNROLLED for (Int at = 0; at < Int(BAND * LANES * sizeof(T)); at += 64) {
    prefetch(band, BAND * (width + j) * sizeof(T) + at);
  }
}

// A matrix is cut into pieces, whose number depends on its shape alone.
struct Stack {
  Int matrices, width, rows, pieces = clamp(rows * width >> 16, 1, min(rows, 256));

  Stack(Array x, Int matrices) : matrices(matrices), width(x.last()), rows(x.rows() / matrices) {}

  Int at(Int matrix, Int row = 0) const { return (matrix * rows + row) * width; }
  Int start(Int piece) const { return rows * piece / pieces; }

  // Calls use(first row, rows) for each band of a piece.
  template <class Use>
  INLINE void by_bands(Int piece, Use use) const {
    Int top = start(piece);
    const Int end = start(piece + 1);
    for (; top + BAND <= end; top += BAND) use(top, BAND);
    if (top < end) use(top, end - top);
  }

  // Calls use(place in the matrix, column, count) for each vector of a piece.
  template <class Use>
  INLINE void by_vectors(Int piece, Use use) const {
    const Int step = width, end = start(piece + 1) * step;
    for (Int row = start(piece) * step; row < end; row += step) {
      along(step, [&](Int j, Int count) INLINED { use(row + j, j, count); });
    }
  }
};

// Each column's mean minus its first value, and the sum of its squared deviations. Partial results
// are merged by the formula of Chan, Golub and LeVeque, so a large offset costs no accuracy.
template <class T>
struct Moments {
  const T* x;

  struct Merger {
    float share, weight;

    Merger(Int rows, Int before) : share(1.f * rows / (rows + before)), weight(share * before) {}

    INLINE void operator()(Vec mean, Vec squares, float* pair, Int width, Int count) const {
      const Vec old = load(pair, count), gap = mean - old;
      store(pair, old + gap * share, count);
      store(pair + width, load(pair + width, count) + squares + gap * weight * gap, count);
    }
  };

  void measure(const Stack stack, Int matrix, Int piece, float* pair) const {
    const T* first = x + stack.at(matrix);
    const Int width = stack.width, start = stack.start(piece);
    stack.by_bands(piece, [=](Int top, Int rows) INLINED {
      const Merger merge(rows, top - start);
      along(width, [=](Int j, Int count) INLINED {
        prefetch_next(first + top * width, width, j);
        const Vec own = load(first + top * width + j, count);
        Vec total = {}, squares = {};
        for (Int i = 1; i < rows; i++) {
          const Vec gap = load(first + (top + i) * width + j, count) - own;
          total += gap, squares += gap * gap;
        }
        const Vec mean = total * (1.f / rows);
        merge(own - load(first + j, count) + mean, squares - total * mean, pair + j, width, count);
      });
    });
  }

  static void join(const float* other, Int rows, Int before, float* pair, Int width) {
    const Merger merge(rows, before);
    along(width, [&](Int j, Int count) INLINED {
      merge(load(other + j, count), load(other + width + j, count), pair + j, width, count);
    });
  }
};

// The sums of g, and of g * (x - centre). The centres of successive matrices are `step` apart.
template <class T>
struct Alignments {
  const T *x, *g;
  const float* centres;
  Int step;

  void measure(const Stack stack, Int matrix, Int piece, float* pair) const {
    const T *values = x + stack.at(matrix), *weights = g + stack.at(matrix);
    const float* own = centres + matrix * step;
    const Int width = stack.width;
    stack.by_bands(piece, [=](Int top, Int rows) INLINED {
      along(width, [=](Int j, Int count) INLINED {
        prefetch_next(values + top * width, width, j);
        prefetch_next(weights + top * width, width, j);
        const Vec centre = load(own + j, count);
        Vec total = {}, aligned = {};
        for (Int i = 0, at = top * width + j; i < rows; i++, at += width) {
          const Vec weight = load(weights + at, count);
          total += weight, aligned += weight * (load(values + at, count) - centre);
        }
        store(pair + j, load(pair + j, count) + total, count);
        store(pair + width + j, load(pair + width + j, count) + aligned, count);
      });
    });
  }

  static void join(const float* other, Int, Int, float* pair, Int width) {
    along(2 * width, [&](Int j, Int count) INLINED {
      store(pair + j, load(pair + j, count) + load(other + j, count), count);
    });
  }
};

// Puts each matrix's pair of `sums` at the start of its block of `result` (matrices, ..., width).
// Then it calls settle(matrix, that block), and after that write(matrix, piece) for each piece.
template <class Sums, class Settle, class Write>
void sweep(Call& call, Stack stack, Sums sums, Array result, Settle settle, Write write) {
  const Int pieces = stack.pieces, pair = 2 * stack.width, jobs = stack.matrices * pieces;
  const Int block = result.rows() / stack.matrices * stack.width;
  const Int threads = call.threads(8.0 * stack.at(stack.matrices));
  const Memory later(stack.matrices * (pieces - 1) * pair);
  if (!call.has(later)) return;
  const auto pair_of = [&](Int matrix, Int piece) {
    return piece ? later.floats + (matrix * (pieces - 1) + piece - 1) * pair
                 : result.data() + matrix * block;
  };
  const auto measure = [&](Int matrix, Int piece) {
    memset(pair_of(matrix, piece), 0, 4 * pair);
    sums.measure(stack, matrix, piece, pair_of(matrix, piece));
  };
  const auto join = [&](Int matrix) {
    for (Int i = 1; i < pieces; i++) {
      const Int before = stack.start(i), rows = stack.start(i + 1) - before;
      sums.join(pair_of(matrix, i), rows, before, pair_of(matrix, 0), stack.width);
    }
    settle(matrix, pair_of(matrix, 0));
  };
  if (threads == 1 || pieces == 1 || stack.matrices >= 4 * threads) {
    // A thread that takes a whole matrix finds it in the cache the second time.
    return call.each(stack.matrices, threads, 0, [&](Int matrix, Scratch) {
      for (Int i = 0; i < pieces; i++) measure(matrix, i);
      join(matrix);
      for (Int i = pieces - 1; i >= 0; i--) write(matrix, i);
    });
  }
  call.each(jobs, threads, 0, [&](Int job, Scratch) { measure(job / pieces, job % pieces); });
  call.each(stack.matrices, 1, 0, [&](Int matrix, Scratch) { join(matrix); });
  call.each(jobs, threads, 0, [&](Int job, Scratch) { write(job / pieces, job % pieces); });
}

constexpr auto NOTHING = [](auto...) {};

// For each example and channel, `saved` has the group's first value, its mean minus that value, and
// 1 / its standard deviation.
template <class T>
void normalize(Call& call) {
  const Array x = call.operand(0), saved = call.result(1);
  const Stack stack(x, x[0]);
  const Int width = stack.width, size = width / call.setting(0);
  const float *gain = call.operand(1).data(), *bias = call.operand(2).data();
  const float eps = *call.operand(3).data();
  const auto settle = [&](Int example, float* own) {
    const T* first = x.data<T>() + stack.at(example);
    for (Int group = 0; group < width; group += size) {
      const float centre = widened(first[group]);
      float mean = 0, squares = 0, gaps = 0;
      for (Int j = group; j < group + size; j++) {
        mean += own[j] += widened(first[j]) - centre;
        squares += own[width + j];
      }
      mean /= size;
      for (Int j = group; j < group + size; j++) gaps += (own[j] - mean) * (own[j] - mean);
      const float spread = (squares / stack.rows + gaps) / size + eps;
      const float scale = 1 / __builtin_sqrtf(spread) + spread * 0;  // NaN if it overflowed.
      for (Int j = group; j < group + size; j++) {
        own[j] = centre, own[width + j] = mean, own[2 * width + j] = scale;
      }
    }
  };
  sweep(call, stack, Moments<T>{x.data<T>()}, saved, settle, [&](Int example, Int piece) {
    const T* input = x.data<T>() + stack.at(example);
    T* output = call.result(0).data<T>() + stack.at(example);
    const float* own = saved.data() + example * 3 * width;
    stack.by_vectors(piece, [=](Int at, Int j, Int count) INLINED {
      const Vec gap = load(input + at, count) - load(own + j, count) - load(own + width + j, count);
      const Vec slope = load(own + 2 * width + j, count) * load(gain + j, count);
      store(output + at, gap * slope + load(bias + j, count), count);
    });
  });
}

// For each example and channel, `sums` has the gradients of the bias and of the gain, and then the
// two terms of x's gradient that its group shares.
template <class T>
void normalize_backward(Call& call) {
  const Array x = call.operand(0), g = call.operand(3), sums = call.result(1);
  const Stack stack(x, x[0]);
  const Int width = stack.width, size = width / call.setting(0);
  const float *gain = call.operand(1).data(), *saved = call.operand(2).data();
  const auto settle = [&](Int example, float* own) {
    for (Int group = 0; group < width; group += size) {
      const float* known = saved + example * 3 * width + group;
      const float mean = known[width], scale = known[2 * width];
      float total = 0, aligned = 0;
      for (Int j = group; j < group + size; j++) {
        own[width + j] = (own[width + j] - mean * own[j]) * scale;
        total += own[j] * gain[j], aligned += own[width + j] * gain[j];
      }
      const float share = scale / (stack.rows * size), tilt = aligned * share * scale;
      for (Int j = group; j < group + size; j++) {
        own[2 * width + j] = tilt, own[3 * width + j] = total * share - mean * tilt;
      }
    }
  };
  const Alignments<T> alignments{x.data<T>(), g.data<T>(), saved, 3 * width};
  sweep(call, stack, alignments, sums, settle, [&](Int example, Int piece) {
    const T *input = x.data<T>() + stack.at(example), *given = g.data<T>() + stack.at(example);
    T* of_x = call.result(0).data<T>() + stack.at(example);
    const float *known = saved + example * 3 * width, *own = sums.data() + example * 4 * width;
    stack.by_vectors(piece, [=](Int at, Int j, Int count) INLINED {
      const Vec gap = load(input + at, count) - load(known + j, count);
      const Vec slope = load(known + 2 * width + j, count) * load(gain + j, count);
      const Vec shared = gap * load(own + 2 * width + j, count) + load(own + 3 * width + j, count);
      store(of_x + at, load(given + at, count) * slope - shared, count);
    });
  });
}

}  // namespace columns

// x -> (each channel's mean, its variance), as a pair
KERNEL(column_moments) {
  using namespace columns;
  const Array x = call.operand(0);
  const Stack stack(x, 1);
  with_type_of(x, [&]<class T>(T) {
    const auto settle = [&](Int, float* pair) {
      for (Int j = 0; j < stack.width; j++) {
        pair[j] += widened(x.data<T>()[j]), pair[stack.width + j] /= stack.rows;
      }
    };
    sweep(call, stack, Moments<T>{x.data<T>()}, call.result(0), settle, NOTHING);
  });
}

// (x, a centre for each channel, g like x) -> the sums of (g, g * (x - centre)), as a pair
KERNEL(column_sums) {
  using namespace columns;
  const Array x = call.operand(0);
  with_type_of(x, [&]<class T>(T) {
    const Alignments<T> sums{x.data<T>(), call.operand(2).data<T>(), call.operand(1).data(), 0};
    sweep(call, Stack(x, 1), sums, call.result(0), NOTHING, NOTHING);
  });
}

// (x, and for each channel a centre, a slope and a bias) -> (x - centre) * slope + bias
KERNEL(rescale_columns) {
  const Array x = call.operand(0);
  const columns::Stack stack(x, 1);
  with_type_of(x, [&]<class T>(T) {
    call.each(stack.pieces, call.threads(8.0 * stack.at(1)), 0, [&](Int piece, Scratch) {
      const float *centre = call.operand(1).data(), *slope = call.operand(2).data();
      const float* bias = call.operand(3).data();
      const T* input = x.data<T>();
      T* output = call.result(0).data<T>();
      stack.by_vectors(piece, [=](Int at, Int j, Int count) INLINED {
        const Vec gap = load(input + at, count) - load(centre + j, count);
        store(output + at, gap * load(slope + j, count) + load(bias + j, count), count);
      });
    });
  });
}

// (x, gain, bias, eps; groups) -> (y, saved)
KERNEL(normalize_groups) {
  with_type_of(call.operand(0), [&]<class T>(T) { columns::normalize<T>(call); });
}

// (x, gain, saved, the gradient of y; groups) -> (the gradient of x, sums)
KERNEL(normalize_groups_backward) {
  with_type_of(call.operand(0), [&]<class T>(T) { columns::normalize_backward<T>(call); });
}
