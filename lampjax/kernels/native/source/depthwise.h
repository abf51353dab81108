// Depthwise convolution, with the vectors along the channels.
//
// A plain product would need a load for each multiplication. Here a window of the source slides
// along a row in registers, so that one load serves all the taps of that row. The segments of the
// last axis may reach beyond the source, which then reads as zeros.
#pragma once

#include "regions.h"

namespace convolving {

// The most sums that a window has. Each takes a register, and so does each value of the window.
constexpr int WINDOW = REGISTERS == 32 ? 14 : 7;

// A row of the source, and the factors that go with it, as offsets in bytes.
struct Row {
  Int source, factors;
};

// One vector of the channels of some cells, from channel j on.
template <class T>
struct Reader {
  const char* data;
  // A cell's offset is below `limit`, or it reads as zeros. Below `whole`, a whole vector is
  // quicker to load and safe, though its last lanes may hold the next cell's channels.
  uint64_t limit, whole;
  Int lanes;

  Reader(const char* cells, Int limit, Int j, Int lanes)
      : data(cells + j * sizeof(T)),
        limit(limit),
        whole(max(limit + 1 - (j + LANES) * Int(sizeof(T)), 0)),
        lanes(lanes) {}

  // Advances to the next vector of channels.
  INLINE void move_on() {
    data += LANES * sizeof(T), whole = max(whole - LANES * sizeof(T), 0), lanes -= LANES;
  }

  INLINE Vec operator()(const char* start, Int at) const {
    if (__builtin_expect(uint64_t(at) < whole, 1))
      return load(reinterpret_cast<const T*>(start + at));
    return uint64_t(at) < limit ? load_some(reinterpret_cast<const T*>(start + at), lanes) : Vec{};
  }
};

// Computes sum i as the total of value[i + t] * factor[t], over the rows and all t below `length`.
struct Sliding {
  const Row *rows, *end;
  // In bytes: the offsets of a row's value 0 and factor 0, and the distances to the next ones.
  Int first_value, first_factor, value_step, factor_step;
  Int length;

  // With few sums, each addition would wait for the one before. So SETS sets of sums take turns.
  template <class T, int SETS, int R>
  INLINE void add_to(Vec (&sums)[SETS][R], const Reader<T> values, const Reader<T> factors) const {
    for (const Row* row = rows; row < end; row++) {
      const char* const start = values.data + row->source;
      Int at = first_value, factor_at = first_factor + row->factors, left = length;
      const auto next = [&]() INLINED {
        const Vec x = values(start, at);
        at += value_step;
        asm("" : "+r"(at));  // Otherwise the compiler keeps each multiple of the step in memory.
        return x;
      };
      Vec window[R];
      UNROLLED for (int i = 0; i < R - 1; i++) window[i] = next();
      while (left) {
        UNROLLED for (int t = 0; t < max(R, SETS); t++) {
          const Vec factor = factors(factors.data, factor_at);
          window[(t + R - 1) % R] = next();
          UNROLLED for (int i = 0; i < R; i++) sums[t % SETS][i] += window[(t + i) % R] * factor;
          factor_at += factor_step;
          if (!--left) break;
        }
      }
    }
  }
};

// Calls use.operator()<count>().
template <int R = WINDOW, class Use>
INLINE void with_window(Int count, Use use) {
  if constexpr (R > 1) {
    if (count < R) return with_window<R - 1>(count, use);
  }
  use.template operator()<R>();
}

// A region, row by row.
struct Rows {
  const Segment wide;
  // The region's first cell and first tap in each row. They read the start of the source's rows.
  Region starts;
  // How many windows cover a row of the kernel. Taps that lie a whole stride apart share a window.
  const Int phases = wide.taps > 1 && wide.stride % wide.dilation == 0
                         ? min(wide.stride / wide.dilation, wide.taps)
                         : wide.taps;
  // The taps of each phase. The first few phases have one more.
  const Int least = phases ? wide.taps / phases : 0, longer = wide.taps - least * phases;

  explicit Rows(const Region& region) : wide(region.along[2]), starts(region) {
    starts.along[2].cells = starts.along[2].taps = 1, starts.along[2].source = 0;
  }

  Int taps(Int phase) const { return least + (phase < longer); }
};

template <class T>
struct Depthwise : Geometry {
  using Geometry::Geometry;

  const Int channels = source[4], vectors = parts(channels, LANES),
            cell_bytes = channels * sizeof(T);
  const Int threads = call.threads(2.0 * uses() * padded(channels) * (taps + 16));
  // The regions of a box go over the same memory, so it should stay in the cache.
  const Int boxes = parts(max(source.size(), result.size()), 1 << 16);

  // For rows of the source, whose offsets are counted from `from`.
  Reader<T> values(Int from, Int j) const {
    return {source.bytes() + from, source[3] * cell_bytes, j, channels - j};
  }

  Reader<T> factors(const Volume& x, Int j) const {
    return {x.bytes(), x.size() * Int(sizeof(T)), j, channels - j};
  }

  // Sets R cells of a row of the result, from `cell` on, which is at `to`.
  template <int R>
  APART void set_cells(const Rows& region, const Row* rows, const Row* end, Int cell, Int from,
                       T* to, const float* bias, Lookahead& lookahead) const {
    // Copies, which the compiler need not read again after each store.
    const Segment wide = region.wide;
    const Int width = channels, step = wide.cell_step * width, phases = region.phases;
    const Sliding first{.rows = rows,
                        .end = end,
                        .first_value = (wide.source + cell * wide.stride) * cell_bytes,
                        .first_factor = 0,
                        .value_step = wide.stride * cell_bytes,
                        .factor_step = phases * wide.tap_step * cell_bytes,
                        .length = region.taps(0)};
    Reader<T> cells = values(from, 0), taps = factors(weights, 0);
    for (Int j = 0; j < width; j += LANES, cells.move_on(), taps.move_on()) {
      lookahead.advance(R * Lookahead::VISIT);
      const Int lanes = width - j;
      const Vec start = bias ? load(bias + j, lanes) : Vec{};
      Vec sums[1][R];
      UNROLLED for (int i = 0; i < R; i++) sums[0][i] = start;
      Sliding sliding = first;
      for (Int phase = 0; phase < phases;) {
        sliding.add_to(sums, cells, taps);
        if (++phase == phases) break;
        sliding.first_value += wide.dilation * cell_bytes,
            sliding.first_factor += wide.tap_step * cell_bytes;
        sliding.length = region.taps(phase);
      }
      Int at = j;
      UNROLLED for (int i = 0; i < R; i++) {
        store(to + at, sums[0][i], lanes), at += step;
        asm("" : "+r"(at));
      }
    }
  }

  // The cells are the sums, and the weights are the factors. `rows` has room for the taps.
  void forward(const Box& box, const float* bias, Row* rows) const {
    Lookahead lookahead(*this, box, vectors);
    each_region(box, source_layout, [&](const Region& whole) INLINED {
      const Rows region(whole);
      Row* end = rows;
      region.starts.each_tap([&](Int offset, Int tap) { *end++ = {offset, tap * cell_bytes}; });
      const Int cells = region.wide.cells, windows = parts(cells, WINDOW), least = cells / windows;
      region.starts.each_cell(0, region.starts.cells(), [&](Int, Int from, Int to) INLINED {
        for (Int i = 0, cell = 0; i < windows; i++) {
          with_window(least + (i < cells - least * windows), [&]<int R>() INLINED {
            T* const first = result.array.data<T>() + to + cell * region.wide.cell_step * channels;
            set_cells<R>(region, rows, end, cell, from, first, bias, lookahead);
            cell += R;
          });
        }
      });
    });
  }

  // Adds to the totals of R taps, which are `step` apart, for the channels from j to before `end`.
  template <int R>
  APART void add_to_taps(const Sliding& sliding, Int from, Int j, Int end, float* totals, Int step,
                         Lookahead& lookahead, Int pace) const {
    constexpr int SETS = R > 3 ? 1 : R == 1 ? 6 : 6 - R;
    for (; j < end; j += LANES) {
      lookahead.advance(R * pace);
      Vec sums[SETS][R] = {};
      sliding.add_to(sums, values(from, j), factors(result, j));
      UNROLLED for (int i = 0; i < R; i++) {
        Vec total = load(totals + i * step + j, end - j);
        UNROLLED for (int set = 0; set < SETS; set++) total += sums[set][i];
        store(totals + i * step + j, total, end - j);
      }
    }
  }

  // Here the taps are the sums, and the result's gradient gives the factors.
  void backward(const Box& box, Int j, Int end, float* totals) const {
    constexpr Int CELLS = 64;
    Lookahead lookahead(*this, box, end - j == channels ? vectors : 0);
    each_region(box, source_layout, [&](const Region& whole) INLINED {
      const Rows region(whole);
      const Segment wide = region.wide;
      const Int height = parts(CELLS, wide.cells),
                used = whole.along[0].taps * whole.along[1].taps * wide.taps;
      Row rows[CELLS];
      for (Int top = 0, bottom = region.starts.cells(); top < bottom; top += height) {
        const Int count = min(height, bottom - top);
        region.starts.each_cell(
            top, count, [&](Int i, Int from, Int to) { rows[i] = {from, to * Int(sizeof(T))}; });
        region.starts.each_tap([&](Int from, Int tap) INLINED {
          for (Int phase = 0; phase < region.phases; phase++) {
            for (Int done = 0; done < region.taps(phase); done += WINDOW) {
              const Int t = phase + done * region.phases;
              const Sliding sliding{.rows = rows,
                                    .end = rows + count,
                                    .first_value = (wide.source + t * wide.dilation) * cell_bytes,
                                    .first_factor = 0,
                                    .value_step = wide.stride * cell_bytes,
                                    .factor_step = wide.cell_step * cell_bytes,
                                    .length = wide.cells};
              with_window(region.taps(phase) - done, [&]<int R>() INLINED {
                add_to_taps<R>(sliding, from, j, end, totals + (tap + t) * channels,
                               region.phases * channels, lookahead,
                               Lookahead::VISIT * count * wide.cells / used);
              });
            }
          }
        });
      }
    });
  }
};

}  // namespace convolving

// (source, three axes' segments, weights of the source's type, bias; the geometry) -> result
KERNEL(depthwise_convolve) {
  using namespace convolving;
  with_type_of(call.operand(0), [&]<class T>(T) {
    const Depthwise<T> c(call, call.result(0), call.operand(4));
    const Boxes boxes(c.result, max(c.boxes, c.threads));
    call.each(boxes.count(), c.threads, c.taps * sizeof(Row) / 4, [&](Int job, Scratch scratch) {
      c.forward(boxes[job], call.operand(5).data(), reinterpret_cast<Row*>(scratch.next));
    });
  });
}

// (source, three axes' segments, the result's gradient; the geometry) -> the weights' gradient
KERNEL(depthwise_convolve_backward) {
  using namespace convolving;
  with_type_of(call.operand(0), [&]<class T>(T) {
    const Depthwise<T> c(call, call.operand(4), call.result(0));
    const Boxes boxes(c.result, c.boxes);
    const Int count = boxes.count(), shares = clamp(min(count, c.uses() / 512), 1, 64);
    const Int blocks = min(parts(c.threads, shares), c.vectors);
    const Sums sums(call, c.weights.array.data(), c.weights.size(), shares);
    call.each(shares * blocks, c.threads, 0, [&](Int job, Scratch) {
      const Int share = job / blocks, j = c.vectors * (job % blocks) / blocks * LANES;
      const Int end = min(c.vectors * (job % blocks + 1) / blocks * LANES, c.channels);
      for (Int tap = 0; tap < c.taps; tap++)
        memset(sums.share(share) + tap * c.channels + j, 0, 4 * (end - j));
      for (Int i = count * share / shares; i < count * (share + 1) / shares; i++) {
        c.backward(boxes[i], j, end, sums.share(share));
      }
    });
    sums.finish(call);
  });
}
