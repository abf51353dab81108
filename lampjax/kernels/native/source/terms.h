// The inner loop of convolutions: a product whose left factor is read through lists of offsets.
//
// A word is 32 bits: one float32, or a pair of bfloat16. A panel's rows are whole vectors of words,
// with no gaps between them.
//
// Few columns would leave lanes idle, or need a load for each multiplication. So each column may be
// spread over 2 or 4 lanes, which multiply as many neighbouring words of the left factor at once.
#pragma once

#include "regions.h"
#include "tiles.h"

namespace convolving {

// One term of a sum: an offset in the left factor, in bytes, and a row of the panel.
struct Term {
  Int left, right;

  // `right` is stored multiplied by LANES, so that the processor's addressing can do the rest.
  static Term of(Int left, Int row) { return {left, row * LANES}; }
};

// Row i of a product goes to `places[i]`. It is the sum over the terms of the word at
// left + rows[i] + term.left, times the term's row of the panel.
struct Lists {
  Int *rows, *places;
  Term* terms;
  Int height = 0, length = 0;
  // The prefetcher, which advances by `pace` for each row.
  Lookahead* lookahead = nullptr;
  Int pace = Lookahead::VISIT;

  // The scratch floats needed for `height` rows and `length` terms.
  static Int size(Int height, Int length) { return 2 * padded(2 * height) + padded(4 * length); }

  static Lists take(Scratch& scratch, Int height, Int length) {
    return {reinterpret_cast<Int*>(scratch.take(2 * height)),
            reinterpret_cast<Int*>(scratch.take(2 * height)),
            reinterpret_cast<Term*>(scratch.take(4 * length))};
  }
};

// Where a product goes. Each row is added to `start` or, if that is null, to its row of `sums`. It
// is then stored in `rounded` or, if that is null, in `sums`.
struct Target {
  const float* start;
  float* sums;
  BFloat16* rounded;
  Int columns;
  // Whether each lane is a column of its own. Otherwise a spread column's lanes are added up.
  bool keeps_lanes = false;

  template <int R, int V>
  INLINE void write(Tile<R, V>& tile, const Int* places) const {
    const Int last = columns - (V - 1) * LANES;
    if (start) {
      UNROLLED for (int i = 0; i < R; i++) {
        UNROLLED for (int j = 0; j < V; j++) tile.sums[i][j] += load(start + j * LANES);
      }
    } else {
      UNROLLED for (int i = 0; i < R; i++) {
        UNROLLED for (int j = 0; j < V; j++) {
          tile.sums[i][j] += load(sums + places[i] + j * LANES, j < V - 1 ? LANES : last);
        }
      }
    }
    rounded ? store_rows(tile, rounded, places, last) : store_rows(tile, sums, places, last);
  }

  template <int R, int V, class T>
  static INLINE void store_rows(const Tile<R, V>& tile, T* to, const Int* places, Int last) {
    UNROLLED for (int i = 0; i < R; i++) {
      T* const row = to + places[i];
      UNROLLED for (int j = 0; j < V; j++)
          store(row + j * LANES, tile.sums[i][j], j < V - 1 ? LANES : last);
    }
  }
};

// A vector that is N words over and over.
template <int N>
INLINE Words repeated(const char* words) {
  uint32_t x __attribute__((vector_size(4 * N)));
  memcpy(&x, words, sizeof x);
  Words all;
  UNROLLED for (int i = 0; i < LANES; i++) all[i] = x[i % N];
  return all;
}

// The sum of each two neighbouring lanes of a, and then of b.
INLINE Vec neighbour_sums(Vec a, Vec b) {
  Vec even, odd;
  UNROLLED for (int i = 0; i < LANES; i += 2) {
    even[i / 2] = a[i], even[(LANES + i) / 2] = b[i];
    odd[i / 2] = a[i + 1], odd[(LANES + i) / 2] = b[i + 1];
  }
  return even + odd;
}

// The tile with each SPREAD neighbouring lanes added up.
template <int SPREAD, int R, int V>
INLINE auto gathered(const Tile<R, V>& tile) {
  if constexpr (SPREAD == 1) {
    return tile;
  } else {
    Tile<R, parts(V, 2)> half;
    UNROLLED for (int i = 0; i < R; i++) {
      UNROLLED for (int j = 0; j < V; j += 2) {
        half.sums[i][j / 2] = neighbour_sums(tile.sums[i][j], tile.sums[i][min(j + 1, V - 1)]);
      }
    }
    return gathered<SPREAD / 2>(half);
  }
}

// The most vectors across a tile, when each column is spread over `spread` lanes.
constexpr int most_vectors(Int spread) { return spread == 4 ? 2 : TILE_VECTORS; }

// Each term stands for RUN steps, each of SPREAD neighbouring words and one row of the panel. The
// left factor is prefetched for the term that is AHEAD further on.
template <bool PAIRS, int SPREAD, int RUN = 1, int AHEAD = 0>
struct Form {
  template <int R, int V>
  static INLINE void add(Tile<R, V>& tile, const char* const* rows, const Term* term,
                         const float* panel) {
    if constexpr (AHEAD) prefetch(rows[R - 1], term[AHEAD].left);
    UNROLLED for (int step = 0; step < RUN; step++) {
      Vec right[V];
      UNROLLED for (int j = 0; j < V; j++) right[j] =
          load(panel + (term->right + step * LANES) * V + j * LANES);
      UNROLLED for (int i = 0; i < R; i++) {
        const Words x = repeated<SPREAD>(rows[i] + term->left + 4 * SPREAD * step);
        UNROLLED for (int j = 0; j < V; j++) {
          Vec& sums = tile.sums[i][j];
          sums = PAIRS ? add_pairs(sums, x, (Words)right[j]) : sums + (Vec)x * right[j];
        }
      }
    }
  }

  // Computes `tiles` tiles, from row `top` on.
  template <int R, int V>
  static APART void multiply_tiles(const Lists& lists, const char* left, const float* panel,
                                   const Target& target, Int top, Int tiles) {
    const Term *const terms = lists.terms, *const end = terms + lists.length;
    for (; tiles; tiles--, top += R) {
      lists.lookahead->advance(R * lists.pace);
      const char* rows[R];
      UNROLLED for (int i = 0; i < R; i++) {
        rows[i] = left + lists.rows[top + i];
        asm("" : "+r"(rows[i]));  // Keeps that sum out of the loop.
      }
      Tile<R, V> tile;
      const Term* term = terms;
      if constexpr (V == 1) {
        // With few sums, each addition would wait for the one before. So two sets take turns.
        Tile<R, V> other;
        for (; end - term >= 2; term += 2)
          add(tile, rows, term, panel), add(other, rows, term + 1, panel);
        UNROLLED for (int i = 0; i < R; i++) tile.sums[i][0] += other.sums[i][0];
      }
      for (; term < end; term++) add(tile, rows, term, panel);
      if (SPREAD == 1 || target.keeps_lanes) {
        target.write(tile, lists.places + top);
      } else {
        auto columns = gathered<SPREAD>(tile);
        target.write(columns, lists.places + top);
      }
    }
  }

  // The whole product, in tiles of nearly equal height.
  static void multiply(const Lists& lists, const char* left, const float* panel,
                       const Target& target) {
    const uint32_t tiles = parts(lists.height, TILE_ROWS), least = uint32_t(lists.height) / tiles;
    const Int taller = lists.height - least * tiles,
              lanes = target.columns * (target.keeps_lanes ? 1 : SPREAD);
    const auto add_tiles = [&](Int height, Int top, Int count) {
      with_tile<TILE_ROWS, most_vectors(SPREAD)>(height, lanes, [&]<int R, int V>(Tile<R, V>) {
        multiply_tiles<R, V>(lists, left, panel, target, top, count);
      });
    };
    if (taller) add_tiles(least + 1, 0, taller);
    add_tiles(least, taller * (least + 1), tiles - taller);
  }
};

using Product = void(const Lists&, const char* left, const float* panel, const Target&);

template <bool PAIRS>
Product* product_for(Int spread, Int run) {
  if (spread > 1) return spread == 2 ? Form<PAIRS, 2>::multiply : Form<PAIRS, 4>::multiply;
  return run == 4 ? Form<PAIRS, 1, 4>::multiply : Form<PAIRS, 1>::multiply;
}

// The fastest spread for this many columns. steps(spread) is the length of a sum, or 0 if that
// spread is impossible. Adding up the lanes has a fixed cost, which a shorter sum must repay.
template <class Steps>
inline Int spread_for(Int columns, Steps steps) {
  const auto cost = [=](Int spread) {
    // A narrow tile loses a share of its time to the loads.
    const double vectors = parts(columns * spread, LANES), step = vectors + 0.4 / vectors;
    return step * steps(spread) + (spread > 1 ? 2 * vectors : 0);
  };
  Int best = 1;
  for (Int spread = 2; spread <= 4; spread *= 2) {
    const bool fits = steps(spread) && columns * spread <= most_vectors(spread) * LANES;
    if (fits && cost(spread) < cost(best)) best = spread;
  }
  return best;
}

// Stores `columns` columns of a panel's row, at most LANES of them. Each column takes `spread`
// lanes, which come from get(0), get(1) and so on.
template <class Get>
INLINE void store_spread(float* to, Int spread, Int columns, Get get) {
  if (spread == 1) return store(to, get(0));
  const Vec a = spread == 2 ? get(0) : low_halves(get(0), get(2));
  const Vec b = spread == 2 ? get(1) : low_halves(get(1), get(3));
  store(to, low_halves(a, b));
  if (columns * spread > LANES) store(to + LANES, high_halves(a, b));
}

// A vector of `first` from j on, as words. Pairs take their other halves from `second`, or zeros.
template <class T>
INLINE Vec words_of(bool in_pairs, const T* first, const T* second, Int j, Int count) {
  const Vec x = load(first + j, count);
  return in_pairs ? paired(x, second ? load(second + j, count) : Vec{}) : x;
}

// Fills a panel with some columns of `values` at the offsets `cells`: a row for each cell, or for
// each pair of cells.
template <class T>
APART void gather(const T* values, const Int* cells, Int count, Int columns, bool in_pairs,
                  Int spread, float* panel) {
  for (Int i = 0; i < count; i += 1 + in_pairs, panel += padded(columns * spread)) {
    const T *const first = values + cells[i], *const second =
                                                  i + 1 < count ? values + cells[i + 1] : nullptr;
    along(columns, [=](Int j, Int lanes) INLINED {
      const Vec x = words_of(in_pairs, first, second, j, lanes);
      store_spread(panel + j * spread, spread, lanes, [=](int) { return x; });
    });
  }
}

}  // namespace convolving
