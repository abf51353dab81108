// The inner loops of convolutions: products whose left factor is read through lists of offsets.
//
// A word is 32 bits: one float32, or a pair of bfloat16. A panel's rows are whole vectors of words,
// with no gaps between them.
#pragma once

#include "call.h"
#include "tiles.h"

namespace convolving {

// One term of a sum: an offset in the left factor, in bytes, and a row of the panel.
struct Term {
  Int left, right;

  // `right` is held times LANES, so that an address needs only a scale that the processor has.
  static Term of(Int left, Int row) { return {left, row * LANES}; }
};

// Row i of a product goes to `places[i]`. It is the sum over the terms of the word at
// left + rows[i] + term.left, times the term's row of the panel.
struct Lists {
  Int *rows, *places;
  Term* terms;
  Int height = 0, length = 0;

  // The scratch that so many rows and terms take.
  static Int size(Int height, Int length) { return 2 * padded(2 * height) + padded(4 * length); }

  static Lists take(Scratch& scratch, Int height, Int length) {
    return {reinterpret_cast<Int*>(scratch.take(2 * height)),
            reinterpret_cast<Int*>(scratch.take(2 * height)),
            reinterpret_cast<Term*>(scratch.take(4 * length))};
  }
};

// Where a product goes. Each row is added to `start`, or without that to its place in `sums`. It is
// stored at its place in `rounded`, or without that in `sums`.
struct Target {
  const float* start;
  float* sums;
  BFloat16* rounded;
  Int columns;

  template <int R, int V>
  INLINE void write(Tile<R, V>& tile, const Int* places) const {
    const Target own = *this;
    Int at[R];
    UNROLLED for (int i = 0; i < R; i++) at[i] = places[i];
    const auto each = [&](auto use) INLINED {
      UNROLLED for (int i = 0; i < R; i++) {
        UNROLLED for (int j = 0; j < V; j++) {
          use(tile.sums[i][j], at[i], j * LANES, j < V - 1 ? LANES : own.columns - j * LANES);
        }
      }
    };
    if (own.start) {
      each([&](Vec& x, Int, Int j, Int) INLINED { x += load(own.start + j); });
    } else {
      each([&](Vec& x, Int i, Int j, Int count) INLINED { x += load(own.sums + i + j, count); });
    }
    if (own.rounded) {
      each([&](Vec x, Int i, Int j, Int count) INLINED { store(own.rounded + i + j, x, count); });
    } else {
      each([&](Vec x, Int i, Int j, Int count) INLINED { store(own.sums + i + j, x, count); });
    }
  }
};

// Calls add(tile, its rows of `left`, a term, that term's row of the panel) for each term, and then
// finish(tile) before it is written.
template <class Add, class Finish>
INLINE void by_terms(const Lists& lists, const char* left, const float* panel, Int lanes,
                     const Target& target, Add add, Finish finish) {
  const Term *const terms = lists.terms, *const end = terms + lists.length;
  by_tiles(lists.height, lanes, [&]<int R, int V>(Tile<R, V> tile, Int row) INLINED {
    const char* rows[R];
    UNROLLED for (int i = 0; i < R; i++) {
      rows[i] = left + lists.rows[row + i];
      asm("" : "+r"(rows[i]));  // Keeps that sum out of the loop.
    }
    const Term* term = terms;
    if constexpr (V == 1) {
      // So few sums would each wait for its last addition. Every other term gets a second set.
      Tile<R, V> other;
      for (; end - term >= 2; term += 2) {
        add(tile, rows, term, panel + term[0].right);
        add(other, rows, term + 1, panel + term[1].right);
      }
      UNROLLED for (int i = 0; i < R; i++) tile.sums[i][0] += other.sums[i][0];
    }
    for (; term < end; term++) add(tile, rows, term, panel + term->right * V);
    finish(tile);
    target.write(tile, lists.places + row);
  });
}

using Product = void(const Lists&, const char* left, const float* panel, const Target&);

// Each term stands for RUN neighbouring words of the left factor, and as many rows of the panel.
// The left factor is prefetched for the term that is AHEAD further on.
template <bool PAIRS, int RUN, int AHEAD = 0>
APART void by_panel(const Lists& lists, const char* left, const float* panel,
                    const Target& target) {
  const auto add = []<int R, int V>(Tile<R, V>& tile, auto& rows, const Term* term,
                                    const float* right) INLINED {
    const Int k = term->left;
    if constexpr (AHEAD) prefetch(rows[R - 1], term[AHEAD].left);
    UNROLLED for (int u = 0; u < RUN; u++) {
      const auto word = [&](int i) INLINED {
        float x;
        memcpy(&x, rows[i] + k + 4 * u, 4);
        return x;
      };
      tile.template add<PAIRS>(word, right + u * V * LANES);
    }
  };
  by_terms(lists, left, panel, target.columns, target, add, [](auto&) {});
}

// A vector that is N words over and over.
template <int N>
INLINE Words repeated(const char* words) {
  uint32_t x __attribute__((vector_size(4 * N)));
  memcpy(&x, words, sizeof x);
  Words all;
  UNROLLED for (int i = 0; i < LANES; i++) all[i] = x[i % N];
  return all;
}

// The sum of each two neighbouring lanes, in the first half of a vector.
INLINE Vec neighbour_sums(Vec x) {
  Vec even, odd;
  UNROLLED for (int i = 0; i < LANES; i++) even[i] = x[2 * i % LANES],
                                           odd[i] = x[(2 * i + 1) % LANES];
  return even + odd;
}

// A few columns would leave most lanes idle. So each column gets SPREAD lanes, one for each of a
// term's neighbouring words. If it GATHERS them, those lanes are added up at the end.
template <bool PAIRS, int SPREAD, bool GATHERS>
APART void by_spread(const Lists& lists, const char* left, const float* panel,
                     const Target& target) {
  const auto add = []<int R, int V>(Tile<R, V>& tile, auto& rows, const Term* term,
                                    const float* right) INLINED {
    const Vec factor = load(right);
    UNROLLED for (int i = 0; i < R; i++) {
      const Words x = repeated<SPREAD>(rows[i] + term->left);
      Vec& sums = tile.sums[i][0];
      sums = PAIRS ? add_pairs(sums, x, (Words)factor) : sums + (Vec)x * factor;
    }
  };
  by_terms(lists, left, panel, LANES, target, add, [](auto& tile) INLINED {
    UNROLLED for (int lanes = SPREAD; GATHERS && lanes > 1; lanes /= 2) {
      UNROLLED for (int i = 0; i < tile.ROWS; i++) tile.sums[i][0] =
          neighbour_sums(tile.sums[i][0]);
    }
  });
}

// How many lanes each of so many columns gets, where the left factor has runs of `words`.
inline Int spread_for(Int columns, Int words) {
  return 4 * columns <= LANES && words % 4 == 0   ? 4
         : 2 * columns <= LANES && words % 2 == 0 ? 2
                                                  : 1;
}

// A panel's row for by_spread, whose columns have the lanes of get(0), get(1) and so on in turn.
template <class Get>
INLINE Vec interleaved(Int spread, Get get) {
  if (spread == 1) return get(0);
  if (spread == 2) return low_halves(get(0), get(1));
  return low_halves(low_halves(get(0), get(2)), low_halves(get(1), get(3)));
}

// Each lane's two values, which are widened bfloat16, as a pair.
INLINE Vec paired(Vec first, Vec second) { return (Vec)((Words)first >> 16 | (Words)second); }

// Copies values, and fills the rest of the last vector with zeros.
template <class T>
INLINE void copy_padded(const T* from, Int count, float* to) {
  along(count, [&](Int j, Int lanes) INLINED { store(to + j, load(from + j, lanes)); });
}

// The same for pairs of the values of two rows. Without a second row, it counts as zeros.
template <class T>
INLINE void copy_paired(const T* first, const T* second, Int count, float* to) {
  along(count, [&](Int j, Int lanes) INLINED {
    store(to + j, paired(load(first + j, lanes), second ? load(second + j, lanes) : Vec{}));
  });
}

INLINE void copy(const float* from, Int count, float* to) {
  along(count, [&](Int j, Int lanes) INLINED { store(to + j, load(from + j, lanes), lanes); });
}

// Fills a panel with some columns of `values` at the offsets `cells`: a row for each cell, or for
// each pair of cells. Each value gets `spread` lanes.
template <class T>
APART void gather(const T* values, const Int* cells, Int count, Int columns, bool in_pairs,
                  Int spread, float* panel) {
  for (Int i = 0; i < count; i += 1 + in_pairs, panel += padded(columns)) {
    const T* row = values + cells[i];
    if (in_pairs) {
      copy_paired(row, i + 1 < count ? values + cells[i + 1] : nullptr, columns, panel);
    } else {
      prefetch(row, PANEL * sizeof(T));  // The next strip will need it.
      copy_padded(row, columns, panel);
    }
    if (spread > 1) store(panel, interleaved(spread, [=](int) { return load(panel); }));
  }
}

}  // namespace convolving
