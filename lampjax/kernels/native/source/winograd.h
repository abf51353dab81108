// 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 products for a square of four cells, not 36.
//
// Each cell of the result still depends only on its own window, so a NaN spreads no further. The
// numbers of channels are multiples of LANES. A volume is passed as one tall image, and the weights
// as (layers, 9, C, O).
#pragma once

#include "call.h"
#include "tiles.h"

namespace winograd {

// A job holds two factors and their product, each as 16 planes of up to SIDE channels by SIDE
// channels or SQUARES squares. The planes are padded, or they would collide in the cache.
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

// The operands begin with the source, and tables for the squares' rows and columns. Each row of a
// table has the two indices that a square covers in the result, and then for each layer of the
// kernel the four that it reads in the source. An index beyond the edge is -1.
struct Squares {
  const Call& call;
  Array cells;  // The result, or its gradient.
  const Array source = call.operand(0), rows = call.operand(1), columns = call.operand(2);
  const int32_t *const row_table = rows.data<int32_t>(), *const column_table =
                                                             columns.data<int32_t>();
  const Int down = rows[0], across = columns[0], count = cells[0] * down * across;
  const Int channels = source[3], layers = rows[1] / 4, depth = layers * channels;

  // The layers' channels follow one another. Calls use(layer, its channel, how many, their place
  // in the slab) for each layer's part of a slab of them.
  template <class Use>
  INLINE void each_layer(Int k, Int deep, Use use) const {
    for (Int at = 0, length; at < deep; at += length) {
      const Int channel = (k + at) % channels;
      use((k + at) / channels, channel, length = min(deep - at, channels - channel), at);
    }
  }

  // Calls use(i, example, its row's indices, its column's indices) for squares from `first` on.
  template <class Use>
  INLINE void each(Int first, Int squares, Use use) const {
    Int x = first % across, y = first / across % down, n = first / across / down;
    for (Int i = 0, step = rows[1]; i < squares; i++) {
      use(i, n, row_table + y * step, column_table + x * 6);
      if (++x == across && (x = 0, ++y == down)) y = 0, n++;
    }
  }

  // Sets `planes` (squares, channels) from a slab of the source's channels.
  void read(Int first, Int squares, Int k, Int deep, float* planes) const {
    static constexpr float ZEROS[SIDE] = {};
    const Int height = source[1], width = source[2];
    each_layer(k, deep, [&](Int layer, Int channel, Int length, Int at) INLINED {
      const float* data = source.data() + channel;
      each(first, squares, [&](Int i, Int n, const int32_t* row, const int32_t* column) INLINED {
        const float* from[16];
        UNROLLED for (int p = 0; p < 16; p++) {
          const Int y = row[2 + 4 * layer + p / 4], x = column[2 + p % 4];
          from[p] = (y | x) < 0 ? ZEROS : data + ((n * height + y) * width + x) * channels;
        }
        for (Int c = 0; c < length; c += LANES) {
          transform(
              from_image, [&](int p) INLINED { return load(from[p] + c); },
              [&](int p, Vec v) INLINED { store(planes + p * PLANE + i * deep + at + c, v); });
        }
      });
    });
  }

  // Calls use(i, square i's cells from channel j on, with null for those beyond the edge).
  template <class Use>
  INLINE void find(Int first, Int squares, Int j, Use use) const {
    float* const data = cells.data() + j;
    const Int height = cells[1], width = cells[2], outputs = cells[3];
    each(first, squares, [&](Int i, Int n, const int32_t* row, const int32_t* column) INLINED {
      float* found[4];
      UNROLLED for (int p = 0; p < 4; p++) {
        const Int y = row[p / 2], x = column[p % 2];
        found[p] = (y | x) < 0 ? nullptr : data + ((n * height + y) * width + x) * outputs;
      }
      use(i, found);
    });
  }
};

}  // namespace winograd

// (source, rows, columns, weights, bias; whether the weights are transposed and turned half round)
// -> result
KERNEL(winograd_convolve) {
  using namespace winograd;
  const Array weights = call.operand(3);
  const bool turns = call.setting(0);
  const float* const bias = call.operand(4).data();
  const Squares squares{call, call.result(0)};
  const Int depth = squares.depth, outputs = weights[3 - turns], blocks = parts(outputs, SIDE);
  const Int slab = padded(parts(depth, parts(depth, SIDE)));
  const Int threads = call.threads(16.0 * squares.count * depth * outputs);
  // Each job transforms its weights, so it gets many squares unless threads would then be idle.
  const Int shares = max(min(parts(8 * threads, blocks), parts(squares.count, 256)),
                         min(parts(threads, blocks), parts(squares.count, SQUARES)));
  call.each(shares * blocks, threads, SCRATCH, [&](Int job, Scratch scratch) {
    const Int first = squares.count * (job / blocks) / shares,
              end = squares.count * (job / blocks + 1) / shares;
    const Int j = job % blocks * SIDE, columns = min(SIDE, outputs - j);
    float *left = scratch.take(16 * PLANE), *right = scratch.take(16 * PLANE), *sums = scratch.next;
    for (Int k = 0; k < depth; k += slab) {
      const Int deep = min(slab, depth - k);
      const Panels layout{right, deep, columns};
      squares.each_layer(k, deep, [&](Int layer, Int channel, Int length, Int at) {
        for (Int tap = 0; tap < 9; tap++) {
          const Int number = turns ? 9 * (squares.layers - layer) - 1 - tap : 9 * layer + tap;
          const Matrix<> weight{weights.data() + number * weights[2] * weights[3], weights[3]};
          Panels{right + tap * PLANE + at * PANEL, deep, columns}.fill(
              (turns ? weight.transposed() : weight).from(channel, j), length);
        }
      });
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
          Panels{right + at, deep, columns}.after({left + at, deep}, {sums + at, columns}, count,
                                                  deep, false);
        }
        squares.find(start, count, j, [&](Int i, float* const* to) INLINED {
          for (Int c = 0; c < columns; c += LANES) {
            const Vec added = bias ? load(bias + j + c) : Vec{};
            transform(
                to_result, [&](int p) INLINED { return load(sums + p * PLANE + i * columns + c); },
                [&](int p, Vec v) INLINED {
                  if (to[p]) store(to[p] + c, (k ? load(to[p] + c) : added) + v);
                });
          }
        });
      }
    }
  });
}

// (source, rows, columns, the result's gradient) -> the weights' gradient
KERNEL(winograd_convolve_backward) {
  using namespace winograd;
  const Array result = call.result(0);
  const Squares squares{call, call.operand(3)};
  const Int depth = squares.depth, outputs = result[3], size = 9 * depth * outputs;
  const Int slab = padded(parts(depth, parts(depth, SIDE)));
  const Int slabs = parts(depth, slab), blocks = parts(outputs, SIDE);
  const Sums totals(call, result.data(), size,
                    clamp(min((1 << 20) / size, squares.count / 256), 1, 64));
  const Int shares = totals.shares, threads = call.threads(16.0 * squares.count * depth * outputs);
  call.each(shares * slabs * blocks, threads, SCRATCH, [&](Int job, Scratch scratch) {
    const Int share = job / blocks / slabs;
    const Int first = squares.count * share / shares, end = squares.count * (share + 1) / shares;
    const Int k = job / blocks % slabs * slab, deep = min(slab, depth - k);
    const Int j = job % blocks * SIDE, columns = min(SIDE, outputs - j);
    float *left = scratch.take(16 * PLANE), *right = scratch.take(16 * PLANE), *sums = scratch.next;
    for (Int start = first; start < end; start += SIDE) {
      const Int count = min(SIDE, end - start);
      const Panels layout{right, count, columns};
      squares.read(start, count, k, deep, left);
      squares.find(start, count, j, [&](Int i, const float* const* from) INLINED {
        for (Int c = 0; c < columns; c += LANES) {
          transform(
              from_result, [&](int p) INLINED { return from[p] ? load(from[p] + c) : Vec{}; },
              [&](int p, Vec v) INLINED { store(layout.at(i, c) + p * PLANE, v); });
        }
      });
      for (Int at = 0; at < 16 * PLANE; at += PLANE) {
        Panels{right + at, count, columns}.after({left + at, 1, deep}, {sums + at, columns}, deep,
                                                 count, start > first);
      }
    }
    for (Int i = 0; i < deep; i++) {
      const Int layer = (k + i) / squares.channels, tap = squares.channels * outputs;
      float* to = totals.share(share) + 8 * layer * tap + (k + i) * outputs + j;
      for (Int c = 0; c < columns; c += LANES) {
        transform(
            to_weights, [&](int p) INLINED { return load(sums + p * PLANE + i * columns + c); },
            [&](int p, Vec v) INLINED { store(to + p * tap + c, v); });
      }
    }
  });
  totals.finish(call);
}
