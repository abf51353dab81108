// One thread's product of two blocks, which are in float32 or bfloat16 and may be transposed. It
// accumulates in float32, and rounds the result once.
#pragma once

#include "tiles.h"

// How a product is cut into blocks. That affects rounding, so it depends only on the shapes of the
// whole product, and not on a thread's part of it.
template <class T>
struct Blocking {
  // Whether neighbours along the depth are multiplied as pairs. A word is a pair, or else a float.
  static constexpr bool IN_PAIRS = HAS_PAIRS && sizeof(T) == 2;
  static constexpr Int IN_A_WORD = 1 + IN_PAIRS;
  // The most rows of a block, and the words of the right factor that are packed at once.
  static constexpr Int MOST_ROWS = 384, PACKED = 32768 * IN_A_WORD;

  // How much of the depth, and how many columns, are taken at a time.
  Int slab, span;

  Blocking(Int rows, Int depth, bool turns_left, bool turns_right) {
    // With few rows, the time goes to reading the right factor, which is fastest along its rows.
    const bool waits = rows <= 48 && !turns_right;
    const Int deepest = waits ? 64 : !IN_PAIRS ? 256 : turns_left ? 512 : 2 * PACKED / PANEL;
    slab = 2 * parts(depth, 2 * parts(depth, deepest));
    span = turns_right ? PANEL : waits ? 512 * IN_A_WORD : 128;
    span = min(span, PACKED / words(slab) / PANEL * PANEL);
  }

  // The scratch floats that a block needs. For a result in bfloat16, also pass its `columns`.
  Int room(Int columns = 0) const { return PACKED + copied() + MOST_ROWS * padded(columns); }

  // result (rows, columns) = left (rows, depth) * right (depth, columns) + any bias (columns)
  template <class R>
  APART void multiply(Matrix<const T> left, Matrix<const T> right, const float* bias,
                      Matrix<R> result, Int rows, Int depth, Int columns, float* room) const {
    Matrix<float> so_far{room + PACKED + copied(), padded(columns)};
    if constexpr (sizeof(R) == 4) so_far = result;
    for (Int k = 0; k < depth; k += slab) {
      const Int deep = min(slab, depth - k), size = words(deep) * PANEL;
      const Matrix<> block = prepared(left.from(0, k), rows, deep, room + PACKED);
      for (Int j = 0; j < columns; j += PANEL) {
        if (j % span == 0) {
          const Int count = min(span, columns - j);
          if constexpr (IN_PAIRS) {
            pack_pairs(right.from(k, j), deep, count, room, size);
          } else {
            pack(right.from(k, j), deep, count, room, size);
          }
        }
        const Matrix<> start = k ? Matrix<>(so_far.from(0, j)) : Matrix<>{bias ? bias + j : bias};
        const auto into = [&](auto target) {
          ::multiply<IN_PAIRS>(start, block, room + j % span / PANEL * size, target.from(0, j),
                               rows, words(deep), min(PANEL, columns - j));
        };
        k + deep < depth ? into(so_far) : into(result);
      }
    }
  }

 private:
  static Int words(Int depth) { return parts(depth, IN_A_WORD); }
  Int copied() const { return (MOST_ROWS + LANES) * (padded(words(slab)) + LANES); }

  // A slab of the left factor as the inner loop reads it, in words.
  Matrix<> prepared(Matrix<const T> left, Int rows, Int depth, float* copy) const {
    // A transposed factor is copied, since its columns lie far apart and would share few cache
    // sets.
    const bool is_turned = left.across != 1;
    const bool has_words =
        IN_PAIRS ? (uintptr_t(left.data) / 2 | left.down | depth) % 2 == 0 : sizeof(T) == 4;
    if (has_words && !is_turned) return {(const float*)left.data, left.down / IN_A_WORD};
    const Matrix<const T> stored = is_turned ? left.transposed() : left;
    const Int lines = is_turned ? words(depth) : rows, length = is_turned ? rows : words(depth);
    const Matrix<float> to{copy, padded(length) | LANES};
    for (Int i = 0; i < lines; i++) {
      along(length, [&](Int j, Int count) INLINED {
        if constexpr (!IN_PAIRS) {
          prefetch(stored.at(i) + j, 2 * stored.down * sizeof(T));
          store(to.at(i) + j, load(stored.at(i) + j, count));
        } else if (is_turned) {
          prefetch(stored.at(2 * i) + j, (4 + j / LANES % 2) * stored.down * sizeof(T));
          store(to.at(i) + j, paired_rows(stored, depth, 2 * i, j, count));
        } else {
          store(to.at(i) + j, load_pairs(stored.at(i) + 2 * j, depth - 2 * j));
        }
      });
    }
    return is_turned ? to.transposed() : to;
  }
};
