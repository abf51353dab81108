// 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 products for a square of four cells, not 36.
//
// The Source's cells are those squares, and its taps the 4 x 4 cells that each reads. Each cell of
// the result still depends on its own window alone, so a NaN spreads no further. The
// channels are whole vectors.
#pragma once

#include "convolution.h"

namespace winograd {

using convolving::Source;

// A job holds three factors, each as 16 planes of up to SIDE channels by SIDE channels or SQUARES.
// The planes are a little apart, or they would share their sets in the cache.
constexpr Int SIDE = 64, SQUARES = 48, PLANE = SIDE * SIDE + 16, SCRATCH = 3 * 16 * PLANE;

template <int N>
struct Line {
  Vec at[N];

  INLINE Vec operator[](int i) const { return at[i]; }
};

// The three transforms along one axis, and the transposes of the last two.
INLINE Line<4> from_image(Line<4> x) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}
INLINE Line<4> from_weights(Line<3> x) {
  return {x[0], (x[0] + x[2] + x[1]) / 2, (x[0] + x[2] - x[1]) / 2, x[2]};
}
INLINE Line<2> to_result(Line<4> x) { return {x[0] + x[1] + x[2], x[1] - x[2] - x[3]}; }
INLINE Line<3> to_weights(Line<4> x) {
  return {x[0] + (x[1] + x[2]) / 2, (x[1] - x[2]) / 2, (x[1] + x[2]) / 2 + x[3]};
}
INLINE Line<4> from_result(Line<2> x) { return {x[0], x[0] + x[1], x[0] - x[1], -x[1]}; }

// Transforms get(i) along both axes, and calls put(i, value). The numbers i go row by row.
template <int I, int O, class Get, class Put>
INLINE void transform(Line<O> (&f)(Line<I>), Get get, Put put) {
  Line<O> rows[I];
  Line<I> x;
  UNROLLED for (int a = 0; a < I; a++) {
    UNROLLED for (int b = 0; b < I; b++) x.at[b] = get(a * I + b);
    rows[a] = f(x);
  }
  UNROLLED for (int b = 0; b < O; b++) {
    UNROLLED for (int a = 0; a < I; a++) x.at[a] = rows[a][b];
    const Line<O> y = f(x);
    UNROLLED for (int a = 0; a < O; a++) put(a * O + b, y[a]);
  }
}

// `cells` is the result, or its gradient.
struct Squares {
  Source source;
  Array cells;
  const Int down = source.rows[0], across = source.columns[0], count = cells[0] * down * across;

  // Sets `planes` (squares, channels) from `deep` of the source's channels, from k on.
  void read(Int first, Int squares, Int k, Int deep, float* planes) const {
    static constexpr float ZEROS[SIDE] = {};
    for (Int i = 0; i < squares; i++) {
      const Int x = (first + i) % across, y = (first + i) / across % down,
                n = (first + i) / across / down;
      const float* from[16];
      UNROLLED for (int p = 0; p < 16; p++) {
        const float* cell = source.at(n, y, x, p / 4, p % 4);
        from[p] = cell ? cell + k : ZEROS;
      }
      for (Int c = 0; c < deep; c += LANES) {
        transform(
            from_image, [&](int p) INLINED { return load(from[p] + c); },
            [&](int p, Vec v) INLINED { store(planes + p * PLANE + i * SIDE + c, v); });
      }
    }
  }

  // A square's cells from channel j on, or null for those beyond the edge.
  INLINE void find(Int square, Int j, float* (&found)[4]) const {
    const Int x = square % across * 2, y = square / across % down * 2, n = square / across / down;
    UNROLLED for (int p = 0; p < 4; p++) {
      const Int row = y + p / 2, column = x + p % 2;
      const Int cell = (n * cells[1] + row) * cells[2] + column;
      found[p] = row < cells[1] && column < cells[2] ? cells.data() + cell * cells[3] + j : nullptr;
    }
  }
};

}  // namespace winograd

// (source, rows, columns, weights; whether those are transposed and turned half round) -> result
KERNEL(winograd_convolve) {
  using namespace winograd;
  const Array weights = call.operand(3);
  const bool turns = call.setting(0);
  const Int depth = weights[2 + turns], outputs = weights[3 - turns], blocks = parts(outputs, SIDE);
  const Squares squares{{call.operand(0), call.operand(1), call.operand(2), depth}, call.result(0)};
  const Int threads = call.threads(16.0 * squares.count * depth * outputs);
  // Each job transforms its weights, so it gets many squares unless threads would then be idle.
  const Int shares = max(min(parts(8 * threads, blocks), parts(squares.count, 256)),
                         min(parts(threads, blocks), parts(squares.count, SQUARES)));
  call.each(shares * blocks, threads, SCRATCH, [&](Int job, Scratch scratch) {
    const Int first = squares.count * (job / blocks) / shares,
              end = squares.count * (job / blocks + 1) / shares;
    const Int j = job % blocks * SIDE, columns = min(SIDE, outputs - j);
    float *left = scratch.take(16 * PLANE), *right = scratch.take(16 * PLANE), *sums = scratch.next;
    for (Int k = 0; k < depth; k += SIDE) {
      const Int deep = min(SIDE, depth - k);
      const Panels layout{right, deep, columns};
      for (Int tap = 0; tap < 9; tap++) {
        const Matrix<> weight{weights.data() + (turns ? 8 - tap : tap) * depth * outputs,
                              weights[3]};
        Panels{right + tap * PLANE, deep, columns}.fill(
            (turns ? weight.transposed() : weight).from(k, j), deep);
      }
      for (Int i = 0; i < deep; i++) {
        for (Int c = 0; c < columns; c += LANES) {
          float* at = layout.at(i, c);
          transform(
              from_weights, [&](int p) INLINED { return load(at + p * PLANE); },
              [&](int p, Vec v) INLINED { store(at + p * PLANE, v); });
        }
      }
      for (Int start = first, count; start < end; start += count) {
        count = end - start <= SIDE ? end - start : SQUARES;
        squares.read(start, count, k, deep, left);
        for (Int at = 0; at < 16 * PLANE; at += PLANE) {
          Panels{right + at, deep, columns}.after({left + at, SIDE}, {sums + at, SIDE}, count, deep,
                                                  false);
        }
        for (Int i = 0; i < count; i++) {
          float* to[4];
          squares.find(start + i, j, to);
          for (Int c = 0; c < columns; c += LANES) {
            transform(
                to_result, [&](int p) INLINED { return load(sums + p * PLANE + i * SIDE + c); },
                [&](int p, Vec v) INLINED {
                  if (to[p]) store(to[p] + c, k ? load(to[p] + c) + v : v);
                });
          }
        }
      }
    }
  });
}

// (source, rows, columns, the result's gradient) -> the weights' gradient
KERNEL(winograd_convolve_backward) {
  using namespace winograd;
  const Array result = call.result(0);
  const Int depth = result[2], outputs = result[3], size = 9 * depth * outputs;
  const Int slabs = parts(depth, SIDE), blocks = parts(outputs, SIDE);
  const Squares squares{{call.operand(0), call.operand(1), call.operand(2), depth},
                        call.operand(3)};
  const Sums totals(call, result.data(), size,
                    clamp(min((1 << 20) / size, squares.count / 256), 1, 64));
  const Int shares = totals.shares, threads = call.threads(16.0 * squares.count * depth * outputs);
  call.each(shares * slabs * blocks, threads, SCRATCH, [&](Int job, Scratch scratch) {
    const Int share = job / blocks / slabs;
    const Int first = squares.count * share / shares, end = squares.count * (share + 1) / shares;
    const Int k = job / blocks % slabs * SIDE, deep = min(SIDE, depth - k);
    const Int j = job % blocks * SIDE, columns = min(SIDE, outputs - j);
    float *left = scratch.take(16 * PLANE), *right = scratch.take(16 * PLANE), *sums = scratch.next;
    for (Int start = first; start < end; start += SIDE) {
      const Int count = min(SIDE, end - start);
      const Panels layout{right, count, columns};
      squares.read(start, count, k, deep, left);
      for (Int i = 0; i < count; i++) {
        float* from[4];
        squares.find(start + i, j, from);
        for (Int c = 0; c < columns; c += LANES) {
          transform(
              from_result, [&](int p) INLINED { return from[p] ? load(from[p] + c) : Vec{}; },
              [&](int p, Vec v) INLINED { store(layout.at(i, c) + p * PLANE, v); });
        }
      }
      for (Int at = 0; at < 16 * PLANE; at += PLANE) {
        Panels{right + at, count, columns}.after({left + at, 1, SIDE}, {sums + at, SIDE}, deep,
                                                 count, start > first);
      }
    }
    for (Int i = 0; i < deep; i++) {
      float* to = totals.share(share) + (k + i) * outputs + j;
      for (Int c = 0; c < columns; c += LANES) {
        transform(
            to_weights, [&](int p) INLINED { return load(sums + p * PLANE + i * SIDE + c); },
            [&](int p, Vec v) INLINED { store(to + p * depth * outputs + c, v); });
      }
    }
  });
  totals.finish(call);
}
