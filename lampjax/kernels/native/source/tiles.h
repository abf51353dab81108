// The inner loop of every product: a tile of the result that stays in registers.
//
// The left factor is read a number at a time, so it may have any strides. The right one is a panel:
// up to PANEL columns, whose rows are padded to whole vectors.
#pragma once

#include "vectors.h"

constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8;
constexpr Int PANEL = TILE_VECTORS * LANES;

template <int R, int V>
struct Tile {
  static constexpr int ROWS = R;
  Vec sums[R][V];

  INLINE Tile() {
    UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < V; j++) sums[i][j] = Vec{};
  }

  // Adds left(i) * right[j] to each element (i, j). With PAIRS, the bits of each are a pair.
  template <bool PAIRS = false, class Left>
  INLINE void add(Left left, const float* right) {
    Vec row[V];
    UNROLLED for (int j = 0; j < V; j++) row[j] = load(right + j * LANES);
    UNROLLED for (int i = 0; i < R; i++) {
      if constexpr (PAIRS) {
        const Words x = __builtin_bit_cast(uint32_t, left(i)) + Words{};
        UNROLLED for (int j = 0; j < V; j++) sums[i][j] = add_pairs(sums[i][j], x, (Words)row[j]);
      } else {
        const Vec x = splat(left(i));
        UNROLLED for (int j = 0; j < V; j++) sums[i][j] += x * row[j];
      }
    }
  }

  // Stores row i at target(i). With `adds`, it first adds the row at start(i).
  template <class Target, class Start>
  INLINE void write(Target target, Int columns, bool adds, Start start) const {
    UNROLLED for (int i = 0; i < R; i++) {
      UNROLLED for (int j = 0; j < V; j++) {
        const Int count = j < V - 1 ? LANES : columns - j * LANES;
        const Vec x = adds ? load(start(i) + j * LANES, count) + sums[i][j] : sums[i][j];
        store(target(i) + j * LANES, x, count);
      }
    }
  }

  template <class Target>
  INLINE void write(Target target, Int columns, bool adds) const {
    write(target, columns, adds, target);
  }
};

// Calls use(tile) with an empty Tile of that size.
template <int R = TILE_ROWS, int V = TILE_VECTORS, class Use>
INLINE void with_tile(Int rows, Int columns, Use use) {
  if constexpr (V > 1) {
    if (columns <= (V - 1) * LANES) return with_tile<R, V - 1>(rows, columns, use);
  }
  if constexpr (R > 1) {
    if (rows < R) return with_tile<R - 1, V>(rows, columns, use);
  }
  use(Tile<R, V>());
}

// Calls use(tile, its first row) for tiles of nearly equal height that cover the rows.
template <class Use>
INLINE void by_tiles(Int rows, Int columns, Use use) {
  for (Int row = 0, left = parts(rows, TILE_ROWS); left; left--) {
    const Int height = left > TILE_ROWS ? TILE_ROWS : parts(rows - row, left);
    with_tile(height, columns, [&](auto tile) INLINED { use(tile, row); });
    row += height;
  }
}

// Element (i, j) is at data[i * down + j * across].
template <class T = const float>
struct Matrix {
  T* data;
  Int down, across = 1;

  T* at(Int i, Int j = 0) const { return data + i * down + j * across; }
  Matrix from(Int i, Int j = 0) const { return {at(i, j), down, across}; }
  Matrix<const T> transposed() const { return {data, across, down}; }
  operator Matrix<const T>() const { return {data, down, across}; }
};

// result (rows, columns) = start + left (rows, depth) * panel (depth, columns). `start` may be the
// result itself, or have no data.
template <bool PAIRS = false, class R>
APART void multiply(Matrix<> start, Matrix<> left, const float* panel, Matrix<R> result, Int rows,
                    Int depth, Int columns) {
  by_tiles(rows, columns, [&](auto tile, Int row) INLINED {
    const float* starts[tile.ROWS];
    UNROLLED for (int i = 0; i < tile.ROWS; i++) {
      starts[i] = left.at(row + i);
      // Otherwise the compiler adds each address to the one before, inside the loop.
      asm("" : "+r"(starts[i]));
    }
    _Pragma("GCC unroll 2") for (Int k = 0; k < depth; k++) {
      tile.template add<PAIRS>([&](int i) { return starts[i][k * left.across]; },
                               panel + k * PANEL);
    }
    tile.write([&](int i) { return result.at(row + i); }, columns, start.data,
               [&](int i) { return start.at(row + i); });
  });
}

// The same, where the product is the result, or is added to it.
template <bool PAIRS = false>
INLINE void multiply(Matrix<> left, const float* panel, Matrix<float> result, Int rows, Int depth,
                     Int columns, bool adds) {
  multiply<PAIRS>(adds ? Matrix<>(result) : Matrix<>{}, left, panel, result, rows, depth, columns);
}

// Copies (depth, columns) of a matrix into panels, which are `step` apart if there are several. One
// of the matrix's strides is 1, and it is read along that.
template <class T = const float>
APART void pack(Matrix<T> from, Int depth, Int columns, float* panels, Int step = 0) {
  for (Int j = 0; j < columns && from.across != 1; j += PANEL) {
    float* panel = panels + j / PANEL * step;
    by_columns(from.at(0, j), from.across, min(PANEL, columns - j), depth,
               [=](Int k, Int i, Vec x) { store(panel + k * PANEL + i, x); });
  }
  for (Int k = 0; k < depth && from.across == 1; k++) {
    const T* row = from.data + k * from.down;
    float* to = panels + k * PANEL;
    Int j = 0;
    for (; j + PANEL <= columns; j += PANEL, to += step) {
      UNROLLED for (int i = 0; i < PANEL; i += LANES) {
        if (i * sizeof(T) % 64 == 0) prefetch(row + j + i, 4 * from.down * sizeof(T));
        store(to + i, load(row + j + i));
      }
    }
    for (; j < columns; j += LANES, to += LANES) store(to, load(row + j, columns - j));
  }
}

// Rows k and k + 1 of a matrix with `depth` rows, from column j on, as pairs.
INLINE Vec paired_rows(Matrix<const BFloat16> x, Int depth, Int k, Int j, Int count) {
  const BFloat16* first = x.data + k * x.down + j;
  return paired(load(first, count), k + 1 < depth ? load(first + x.down, count) : Vec{});
}

// As `pack`, but each two rows become one row of pairs.
APART void pack_pairs(Matrix<const BFloat16> from, Int depth, Int columns, float* panels,
                      Int step = 0) {
  for (Int j = 0; j < columns && from.across != 1; j += PANEL) {
    float* panel = panels + j / PANEL * step;
    const auto read = [=](Int i, Int k, Int) INLINED {
      const BFloat16* at = from.data + (j + i) * from.across + 2 * k;
      prefetch(at, LANES * from.across * 2);
      return load_pairs(at, depth - 2 * k);
    };
    by_columns(read, min(PANEL, columns - j), parts(depth, 2),
               [=](Int k, Int i, Vec x) { store(panel + k * PANEL + i, x); });
  }
  for (Int k = 0; k < depth && from.across == 1; k += 2) {
    float* to = panels + k / 2 * PANEL;
    Int j = 0;
    for (; j + PANEL <= columns; j += PANEL, to += step) {
      UNROLLED for (int i = 0; i < PANEL; i += LANES) {
        // Every second vector starts a cache line, so the vectors alternate between the two rows.
        prefetch(from.data + j + i, (k + 8 + i / LANES % 2) * from.down * 2);
        store(to + i, paired_rows(from, depth, k, j + i, LANES));
      }
    }
    for (; j < columns; j += LANES, to += LANES) {
      store(to, paired_rows(from, depth, k, j, columns - j));
    }
  }
}

// All of a right factor, as panels one after another.
struct Panels {
  float* data;
  Int depth, columns;

  static Int size(Int depth, Int columns) { return depth * parts(columns, PANEL) * PANEL; }

  float* at(Int i, Int j) const { return data + j / PANEL * PANEL * depth + i * PANEL + j % PANEL; }

  template <class T = const float>
  void fill(Matrix<T> from, Int rows) const {
    pack(from, rows, columns, data, PANEL * depth);
  }

  // result = left (rows, used) * the first `used` rows of this factor. With `adds`, it is `+=`.
  template <bool PAIRS = false>
  void after(Matrix<> left, Matrix<float> result, Int rows, Int used, bool adds) const {
    for (Int j = 0; j < columns; j += PANEL) {
      multiply<PAIRS>(left, data + j * depth, result.from(0, j), rows, used,
                      min(PANEL, columns - j), adds);
    }
  }
};
