// Products with a matrix of 8-bit or 4-bit integers, which is widened only in registers and cache.
#pragma once

#include "call.h"
#include "tiles.h"

namespace integers {

// GROUP is as in reference/integers.py. A slab of the depth is a whole number of groups.
constexpr Int GROUP = 16, SLAB = 10 * GROUP, FEW_ROWS = 4, MOST_ROWS = 384, MOST_COLUMNS = 1024;
// With few rows, the time goes to reading the matrix. So a job reads one contiguous STRETCH of it,
// and prefetches AHEAD bytes ahead.
constexpr Int STRETCH = 1 << 17, AHEAD = 4096, LINE = 64;

// The first `count` bytes, one in each lane.
INLINE Ints bytes_at(const int8_t* from, Int count) {
  int8_t x __attribute__((vector_size(LANES))) = {};
  if (__builtin_expect(count >= LANES, 1)) {
    memcpy(&x, from, sizeof x);
  } else {
    for (Int i = 0; i < count; i++) x[i] = from[i];
  }
  return __builtin_convertvector(x, Ints);
}

INLINE Vec as_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// An IntegerMatrix of reference/integers.py, without its scale.
template <int BITS>
struct Weight {
  static constexpr int PACKED = 8 / BITS;  // How many rows share a byte.
  const int8_t *values, *multipliers;
  Int rows, columns;

  Weight of_stack(Int i) const {
    const Int size = i * rows * columns;
    return {values + size / PACKED, BITS == 4 ? multipliers + size / GROUP : nullptr, rows,
            columns};
  }

  // The bytes that hold row i, from column j on.
  INLINE const int8_t* at(Int i, Int j) const { return values + (i >> (PACKED - 1)) * columns + j; }

  // The first or the second of the rows that those bytes hold.
  INLINE static Vec row(Ints bytes, int which) {
    return as_floats(BITS == 8 ? bytes : which ? bytes >> 4 : (Ints)((Words)bytes << 28) >> 28);
  }

  INLINE Vec multiplier(Int i, Int j, Int count) const {
    return BITS == 8 ? splat(1) : as_floats(bytes_at(multipliers + i / GROUP * columns + j, count));
  }

  // Copies a block that starts at the first row of a group, in whole vectors.
  void widen(Int top, Int left, Int height, Int width, Matrix<float> to) const {
    for (Int first = 0; first < height; first += GROUP) {
      along(width, [&](Int j, Int count) INLINED {
        const Vec factor = multiplier(top + first, left + j, count);
        for (Int i = first; i < min(first + GROUP, height); i += PACKED) {
          prefetch(at(top + i, left + j), 2 * LINE);
          const Ints bytes = bytes_at(at(top + i, left + j), count);
          UNROLLED for (int k = 0; k < PACKED; k++) store(to.at(i + k, j), row(bytes, k) * factor);
        }
      });
    }
  }
};

// A job is a block of the result, so no sum depends on the number of threads.
template <int BITS>
void in_blocks(Call& call, const float* left, Weight<BITS> weight, bool transposed, float* result,
               Int rows) {
  const Int depth = transposed ? weight.columns : weight.rows;
  const Int columns = transposed ? weight.rows : weight.columns;
  const Int threads = call.threads(1.0 * (rows + 8) * depth * columns);
  const Int height = parts(parts(rows, parts(rows, MOST_ROWS)), TILE_ROWS) * TILE_ROWS;
  constexpr Int UNIT = max(PANEL, GROUP), SIZE = SLAB * UNIT;
  const Int width = parts(columns, threads * parts(columns, threads * MOST_COLUMNS) * UNIT) * UNIT;
  const Int across = parts(columns, width);
  call.each(parts(rows, height) * across, threads, 2 * SIZE, [&](Int job, Scratch scratch) {
    const Int top = job / across * height, first = job % across * width;
    const Int end = min(first + width, columns);
    float *panel = scratch.take(SIZE), *block = scratch.take(SIZE);
    for (Int k = 0; k < depth; k += SLAB) {
      const Int deep = min(SLAB, depth - k);
      for (Int j = first; j < end; j += PANEL) {
        const Int wide = min(PANEL, end - j);
        if (transposed) {
          weight.widen(j, k, wide, deep, {block, SLAB});
          pack({block, 1, SLAB}, deep, wide, panel);
        } else {
          weight.widen(k, j, deep, wide, {panel, PANEL});
        }
        multiply({left + top * depth + k, depth}, panel, {result + top * columns + j, columns},
                 min(height, rows - top), deep, wide, k > 0);
      }
    }
  });
}

// Adds to `total` the products of one group of the weight's rows, for V vectors of columns from j.
template <int R, int V, int BITS>
INLINE void add_group(const float* left, Weight<BITS> weight, Int first, Int j, Int count,
                      float* total) {
  constexpr int PACKED = weight.PACKED, BYTE_ROWS = GROUP / PACKED;
  const int8_t* ahead = weight.at(first, BYTE_ROWS * j);
  Vec sums[R][V] = {};
  for (Int k = first; k < min(first + GROUP, weight.rows); k += PACKED, ahead += V * LANES) {
    UNROLLED for (int v = 0; v < V; v++) {
      if (v * LANES % LINE == 0) prefetch(ahead, v * LANES + BYTE_ROWS * weight.columns + AHEAD);
      const Ints bytes = bytes_at(weight.at(k, j + v * LANES), count);
      UNROLLED for (int which = 0; which < PACKED; which++) {
        const Vec row = weight.row(bytes, which);
        UNROLLED for (int i = 0; i < R; i++) sums[i][v] += left[i * weight.rows + k + which] * row;
      }
    }
  }
  UNROLLED for (int v = 0; v < V; v++) {
    const Vec factor = weight.multiplier(first, j + v * LANES, count);
    UNROLLED for (int i = 0; i < R; i++) {
      float* to = total + i * weight.columns + j + v * LANES;
      store(to, load(to, count) + sums[i][v] * factor, count);
    }
  }
}

template <int R, int BITS>
void by_rows(Call& call, const float* left, Weight<BITS> weight, float* result) {
  constexpr int V = 8 / (R > 2 ? 4 : R);
  const Int depth = weight.rows, columns = weight.columns;
  const Int height = GROUP * max(parts(STRETCH, GROUP * columns), parts(depth, GROUP * 32));
  const Sums sums(call, result, R * columns, parts(depth, height));
  call.each(sums.shares, call.threads(8.0 * depth * columns), 0, [&](Int job, Scratch) {
    float* total = sums.share(job);
    memset(total, 0, 4 * R * columns);
    for (Int k = job * height; k < min((job + 1) * height, depth); k += GROUP) {
      Int j = 0;
      for (; j + V * LANES <= columns; j += V * LANES) {
        add_group<R, V>(left, weight, k, j, LANES, total);
      }
      for (; j < columns; j += LANES) add_group<R, 1>(left, weight, k, j, columns - j, total);
    }
  });
  sums.finish(call);
}

// For a transposed weight, such as a table of tokens. C of its rows are read side by side.
template <int R>
void by_dots(Call& call, const float* left, Weight<8> weight, float* result) {
  constexpr int C = R > 2 ? 2 : 4;
  const Int depth = weight.columns, columns = weight.rows, width = C * parts(STRETCH, C * depth);
  call.each(parts(columns, width), call.threads(8.0 * depth * columns), 0, [=](Int job, Scratch) {
    for (Int j = job * width; j < min((job + 1) * width, columns); j += C) {
      const int8_t* starts[C];
      UNROLLED for (int c = 0; c < C; c++) starts[c] = weight.at(min(j + c, columns - 1), 0);
      Vec sums[R][C] = {};
      along(depth, [&](Int k, Int count) INLINED {
        prefetch(starts[0], C * (k + depth) + AHEAD);
        UNROLLED for (int c = 0; c < C; c++) {
          const Vec x = as_floats(bytes_at(starts[c] + k, count));
          UNROLLED for (int i = 0; i < R; i++) sums[i][c] += load(left + i * depth + k, count) * x;
        }
      });
      UNROLLED for (int i = 0; i < R * C; i++) {
        if (j + i % C < columns) result[i / C * columns + j + i % C] = sum(sums[i / C][i % C]);
      }
    }
  });
}

template <int BITS, int R = FEW_ROWS>
void multiply_rows(Call& call, const float* left, Weight<BITS> weight, bool transposed,
                   float* result, Int rows) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_rows<BITS, R - 1>(call, left, weight, transposed, result, rows);
  }
  if (rows == R && !transposed) return by_rows<R>(call, left, weight, result);
  if constexpr (BITS == 8) {
    if (rows == R) return by_dots<R>(call, left, weight, result);
  }
  in_blocks(call, left, weight, transposed, result, rows);
}

template <int BITS>
void by_groups(Call& call) {
  const Array left = call.operand(0), values = call.operand(1), result = call.result(0);
  const int rank = values.buffer.rank;
  const Weight<BITS> stack{values.data<int8_t>(), call.operand(2).data<int8_t>(),
                           values[rank - 2] * 8 / BITS, values[rank - 1]};
  const int32_t* sizes = call.operand(3).data<int32_t>();
  Int done = 0;
  for (Int i = 0; i < (sizes ? values[0] : 1); i++) {
    const Int rows = sizes ? clamp(sizes[i], 0, left[0] - done) : left[0];
    if (!rows) continue;
    multiply_rows(call, left.data() + done * left[1], stack.of_stack(i), call.setting(0),
                  result.data() + done * result[1], rows);
    done += rows;
  }
  memset(result.data() + done * result[1], 0, 4 * (result[0] - done) * result[1]);
}

}  // namespace integers

// (rows, a stack of values, their multipliers at 4 bits, how many rows each matrix takes unless
// there is only one; whether the matrices are transposed) -> the products, without the scales
KERNEL(integer_product) {
  call.operand(2).data<int8_t>() ? integers::by_groups<4>(call) : integers::by_groups<8>(call);
}
