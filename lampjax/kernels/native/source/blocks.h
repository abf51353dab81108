// One thread's product of two blocks, which are in float32 or bfloat16 and are read as they are
// stored. The result is in float32.
#pragma once

#include "tiles.h"

// How a product is cut. That changes its sums, so it follows from the shapes of the whole product,
// and not from those of a thread's block.
template <class T>
struct Blocking {
  // A block has up to MOST_ROWS rows. Up to DEEPEST by WIDEST of the right factor is packed at once.
  static constexpr Int MOST_ROWS = 384, DEEPEST = 256, WIDEST = 128, PACKED = DEEPEST * WIDEST;
  // The floats of memory that a thread needs.
  static constexpr Int ROOM = PACKED + MOST_ROWS * (DEEPEST + 2 * LANES);

  // Whether neighbours along the depth are multiplied as pairs. Few rows would not repay that.
  const bool in_pairs;
  // The depth that is taken at a time.
  const Int slab;

  Blocking(Int rows, Int depth)
      : in_pairs(HAS_PAIRS && sizeof(T) == 2 && rows >= 16),
        slab(2 * parts(depth, 2 * parts(depth, DEEPEST))) {}

  // result (rows, columns) = left (rows, depth) * right (depth, columns)
  APART void multiply(Matrix<const T> left, Matrix<const T> right, Matrix<float> result, Int rows,
                      Int depth, Int columns, float* room) const {
    const Int span = right.across == 1 ? WIDEST : PANEL;
    for (Int k = 0; k < depth; k += slab) {
      const Int deep = min(slab, depth - k);
      const Matrix<> block = prepared(left.from(0, k), rows, deep, room + PACKED);
      for (Int j = 0; j < columns; j += span) {
        const Panels panels{room, deep, min(span, columns - j)};
        panels.fill(right.from(k, j), deep);
        if constexpr (HAS_PAIRS) {
          if (in_pairs) {
            panels.in_pairs_after(block, result.from(0, j), rows, k > 0);
            continue;
          }
        }
        panels.after(block, result.from(0, j), rows, deep, k > 0);
      }
    }
  }

 private:
  // A slab of the left factor as the inner loop reads it: floats, or pairs.
  Matrix<> prepared(Matrix<const T> left, Int rows, Int depth, float* copy) const {
    const bool is_turned = left.across != 1;
    if constexpr (sizeof(T) == 4) {
      // If it is turned, its columns lie far apart, and would fall in few sets of the cache.
      if (!is_turned) return left;
    }
    const Matrix<const T> stored = is_turned ? left.transposed() : left;
    const Int lines = is_turned ? depth : rows, length = is_turned ? rows : depth;
    const Matrix<float> to{copy, padded(length) | LANES};
    for (Int i = 0; i < lines; i++) {
      if (in_pairs && !is_turned) {
        *to.at(i, (length - 1) / 2) = 0;  // The last value may have no neighbour.
        memcpy(to.at(i), stored.at(i), 2 * length);
        continue;
      }
      along(length, [&](Int j, Int count) INLINED {
        prefetch(stored.at(i) + j, 2 * stored.down * sizeof(T));
        store(to.at(i) + j, load(stored.at(i) + j, count));
      });
    }
    if (in_pairs && is_turned) pair_rows(to, depth, rows);
    return is_turned ? to.transposed() : to;
  }
};
