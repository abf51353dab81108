// Convolution of NHWC images with HWIO weights, as products whose left factor is read in place.
//
// The geometry comes as two tables: for each row, and for each column, of the result, which row or
// column of the source each tap reads, or -1. Taps that read nothing are skipped.
#pragma once

#include "call.h"
#include "tiles.h"

namespace convolving {

struct Source {
  Array image, rows, columns;
  // How many values a tap reads. If that is more than the channels, they run on into the next
  // cells.
  Int depth;
  const float* const data = image.data();
  const int32_t *const row_table = rows.data<int32_t>(), *const column_table =
                                                             columns.data<int32_t>();
  const Int height = image[1], width = image[2], channels = image[3];
  const Int tall = rows[1], wide = columns[1], taps = tall * wide;

  // What tap (a, b) reads for the result's cell (y, x) in example n, or null.
  INLINE const float* at(Int n, Int y, Int x, Int a, Int b) const {
    const Int row = row_table[y * tall + a], column = column_table[x * wide + b];
    return (row | column) < 0 ? nullptr : data + ((n * height + row) * width + column) * channels;
  }
};

}  // namespace convolving

// (source, rows, columns, weights, an order of the result's columns; whether the weights' last two
// axes are transposed) -> result
//
// A tile's rows are one cell of several examples, so that they skip the same taps.
KERNEL(convolve) {
  using namespace convolving;
  const Array weights = call.operand(3), result = call.result(0);
  const bool turns = call.setting(0);
  const Source source{call.operand(0), call.operand(1), call.operand(2), weights[2 + turns]};
  const int32_t* const order = call.operand(4).data<int32_t>();
  const Int batch = result[0], height = result[1], width = result[2], outputs = result[3];
  const Int cells = batch * height * width, depth = source.depth, panels = parts(outputs, PANEL);
  const Int threads = call.threads(1.0 * cells * source.taps * depth * outputs);
  // Each job packs its weights, so it gets many cells unless threads would then be idle.
  const Int wanted = max(clamp(parts(8 * threads, panels), parts(cells, 2048), parts(cells, 512)),
                         min(parts(threads, panels), parts(cells, 48)));
  const Int length = parts(parts(cells, wanted), TILE_ROWS) * TILE_ROWS;
  const Int slab = min(depth, padded(parts(depth, parts(source.taps * depth, 1536))));
  const Int size = source.taps * slab * PANEL + padded(slab);
  float* const target = result.data();
  call.each(parts(cells, length) * panels, threads, size, [&](Int job, Scratch scratch) {
    const Int first = job / panels * length, j = job % panels * PANEL,
              columns = min(PANEL, outputs - j);
    float *zeros = scratch.take(slab), *packed = scratch.next;
    memset(zeros, 0, 4 * slab);
    for (Int k = 0; k < depth; k += slab) {
      const Int deep = min(slab, depth - k);
      for (Int tap = 0; tap < source.taps; tap++) {
        const Matrix<> weight{weights.data() + tap * depth * outputs, weights[3]};
        pack((turns ? weight.transposed() : weight).from(k, j), deep, columns,
             packed + tap * deep * PANEL);
      }
      Int n = first % batch, place = first / batch % width, y = first / batch / width;
      by_tiles(min(length, cells - first), columns, [&](auto tile, Int) INLINED {
        constexpr int ROWS = decltype(tile)::ROWS;
        Int ns[ROWS], ys[ROWS], xs[ROWS];
        for (int i = 0; i < ROWS; i++) {
          ns[i] = n, ys[i] = y, xs[i] = order[place];
          if (++n == batch && (n = 0, ++place == width)) place = 0, y++;
        }
        const float* panel = packed;
        for (Int a = 0; a < source.tall; a++) {
          for (Int b = 0; b < source.wide; b++, panel += deep * PANEL) {
            const float* rows[ROWS];
            bool reads = false;
            UNROLLED for (int i = 0; i < ROWS; i++) {
              const float* row = source.at(ns[i], ys[i], xs[i], a, b);
              rows[i] = row ? row + k : zeros;
              reads |= row != nullptr;
            }
            for (Int c = 0; c < deep * reads; c++) {
              tile.add([&](int i) { return rows[i][c]; }, panel + c * PANEL);
            }
          }
        }
        const auto row = [&](int i) {
          return target + ((ns[i] * height + ys[i]) * width + xs[i]) * outputs + j;
        };
        tile.write(row, columns, k > 0);
      });
    }
  });
}

// (source, rows, columns, the result's gradient) -> the weights' gradient
KERNEL(convolve_backward) {
  using namespace convolving;
  constexpr Int CELLS = 128, SLAB = 132;
  const Array given = call.operand(3), result = call.result(0);
  const Source source{call.operand(0), call.operand(1), call.operand(2), result[2]};
  const Int height = given[1], width = given[2], outputs = given[3],
            cells = given[0] * height * width;
  const Int depth = source.depth, panels = parts(outputs, PANEL), slabs = parts(depth, SLAB);
  // Small weights have too few blocks to go round, so the cells are shared out too.
  const Int size = source.taps * depth * outputs;
  const Sums sums(call, result.data(), size, clamp(min((1 << 20) / size, cells / 512), 1, 64));
  const Int shares = sums.shares;
  const Int threads = call.threads(1.0 * cells * source.taps * depth * outputs);
  call.each(shares * slabs * panels, threads, CELLS * PANEL, [&](Int job, Scratch scratch) {
    const Int share = job / panels / slabs, slab = job / panels % slabs;
    const Int first = cells * share / shares, end = cells * (share + 1) / shares;
    const Int k = depth * slab / slabs, deep = depth * (slab + 1) / slabs - k;
    const Int j = job % panels * PANEL, columns = min(PANEL, outputs - j);
    for (Int start = first; start < end; start += CELLS) {
      const Int count = min(CELLS, end - start);
      pack(Matrix<>{given.data() + start * outputs + j, outputs}, count, columns, scratch.next);
      for (Int tap = 0; tap < source.taps; tap++) {
        const float *lefts[CELLS], *rights[CELLS];
        const Int a = tap / source.wide, b = tap % source.wide;
        Int pairs = 0, x = start % width, y = start / width % height, n = start / width / height;
        for (Int i = 0; i < count; i++) {
          if (const float* left = source.at(n, y, x, a, b)) {
            lefts[pairs] = left + k, rights[pairs++] = scratch.next + i * PANEL;
          }
          if (++x == width && (x = 0, ++y == height)) y = 0, n++;
        }
        const Matrix<float> total{sums.share(share) + (tap * depth + k) * outputs + j, outputs};
        by_tiles(deep, columns, [&](auto tile, Int row) INLINED {
          for (Int p = 0; p < pairs; p++)
            tile.add([&](int i) { return lefts[p][row + i]; }, rights[p]);
          tile.write([&](int i) { return total.at(row + i); }, columns, start > first);
        });
      }
    }
  });
  sums.finish(call);
}
