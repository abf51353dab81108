// Depthwise convolution, with the vectors along the channels.
//
// A plain product would need a load for each multiplication. Here a window of the source slides
// along a row in registers, so that one load serves all the taps of that row. The segments of the
// last axis may reach beyond the source, which then reads as zeros.
#pragma once

#include "regions.h"

static const int PF = getenv("PF") ? atoi(getenv("PF")) : 7;
namespace convolving {

// The most sums that a window has. Each takes a register, and so does each value of the window.
constexpr int WINDOW = REGISTERS == 32 ? 14 : 7;

// A row of the source, and the factors that go with it, as offsets in bytes.
struct Row {
  Int source, factors;
};

// Sum i is that over the rows, and over t up to `length`, of the row's value i + t times factor t.
struct Sliding {
  const char *source, *factors;
  const Row *rows, *end;
  // In bytes: the place of a row's value 0, the distance to the next, the length of a row, and the
  // distance between factors.
  Int first, step, limit, factor_step;
  Int length, lanes;

  // With few sums, each would wait for its last addition. So they may come as SETS, used in turn.
  template <class T, int SETS, int R>
  INLINE void add_to(Vec (&sums)[SETS][R]) const {
    const Sliding s = *this;
    for (const Row* row = s.rows; row < s.end; row++) {
      const char* const values = s.source + row->source;
      Int at = s.first, factor_at = row->factors, left = s.length;
      const auto next = [&]() INLINED {
        Vec x = {};
        if (__builtin_expect(uint64_t(at) < uint64_t(s.limit), 1)) {
          x = load(reinterpret_cast<const T*>(values + at), s.lanes);
        }
        at += s.step;
        asm("" : "+r"(at));  // Otherwise the compiler keeps each multiple of the step in memory.
        return x;
      };
      Vec window[R];
      UNROLLED for (int i = 0; i < R - 1; i++) window[i] = next();
      while (left) {
        UNROLLED for (int t = 0; t < max(R, SETS); t++) {
          const Vec factor = load(reinterpret_cast<const T*>(s.factors + factor_at), s.lanes);
          window[(t + R - 1) % R] = next();
          UNROLLED for (int i = 0; i < R; i++) sums[t % SETS][i] += window[(t + i) % R] * factor;
          factor_at += s.factor_step;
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

// Asks for a stretch of an array in the order of memory, an equal share at a time.
struct Stream {
  const char* array;
  Int at, share;

  INLINE void fetch() {
    for (Int i = 0; i < share; i += 64) prefetch(array, at + i);
    at += share;
  }
};

template <class T>
struct Depthwise : Geometry {
  using Geometry::Geometry;

  static constexpr Int ITEM = sizeof(T);
  const Int channels = source[4], vectors = parts(channels, LANES);
  const Int threads = call.threads(2.0 * uses() * padded(channels) * (taps + 16));
  // The regions of a box go over the same memory, so it should stay in the cache.
  const Int boxes = parts(max(source.size(), result.size()), 1 << 16);

  // Taps that lie a whole stride apart can share a window, and there are so many sets of those.
  static Int phases(const Segment& wide) {
    return wide.taps > 1 && wide.stride % wide.dilation == 0
               ? min(wide.stride / wide.dilation, wide.taps)
               : wide.taps;
  }

  // A region's first cell and first tap in each row, and the start of the source's rows.
  static Region rows_of(Region region) {
    region.along[2].cells = region.along[2].taps = 1, region.along[2].source = 0;
    return region;
  }

  Sliding sliding(const Segment& wide, const Row* rows, Int count, Int factor_step) const {
    const Int cell = source_layout.steps[3];
    return {nullptr,
            nullptr,
            rows,
            rows + count,
            0,
            wide.stride * cell,
            source[3] * cell,
            factor_step * cell,
            0,
            0};
  }

  // Sets R cells of a row of the result, from `cell` on. The source's rows are counted from `from`.
  template <int R>
  APART void set_cells(Sliding s, const Segment& wide, Int cell, Int from, T* to,
                       const float* bias) const {
    const Int count = phases(wide), unit = channels * ITEM, width = channels;
    const Int first = (wide.source + cell * wide.stride) * unit, step = wide.cell_step * width;
    const Int shorter = count ? wide.taps / count : 0, longer = wide.taps - shorter * count;
    const Int to_phase = wide.dilation * unit, to_tap = wide.tap_step * unit;
    const char *const values = source.bytes() + from, *const factors = weights.bytes();
    Stream reads{values, s.rows < s.end ? s.end[-1].source + first + 2 * R * s.step : 0,
                 R * wide.stride * LANES * ITEM};
    Stream writes{reinterpret_cast<char*>(to), R * step * ITEM, R * LANES * ITEM};
    for (Int j = 0; j < width; j += LANES) {
      if (PF & 1) reads.fetch();
      if (PF & 2) writes.fetch();
      s.lanes = width - j, s.source = values + j * ITEM;
      Vec sums[1][R];
      const Vec start = bias ? load(bias + j, s.lanes) : Vec{};
      UNROLLED for (int i = 0; i < R; i++) sums[0][i] = start;
      for (Int phase = 0; phase < count; phase++) {
        s.first = first + phase * to_phase, s.factors = factors + phase * to_tap + j * ITEM;
        s.length = shorter + (phase < longer);
        s.add_to<T>(sums);
      }
      Int at = j;
      UNROLLED for (int i = 0; i < R; i++) {
        store(to + at, sums[0][i], s.lanes), at += step;
        asm("" : "+r"(at));
      }
    }
  }

  void forward(const Box& box, const float* bias, Row* rows) const {
    each_region(box, source_layout, [&](const Region& region) INLINED {
      const Segment& wide = region.along[2];
      const Region starts = rows_of(region);
      Int count = 0;
      starts.each_tap(
          [&](Int offset, Int tap) { rows[count++] = {offset, tap * channels * ITEM}; });
      const Sliding s = sliding(wide, rows, count, phases(wide) * wide.tap_step);
      const Int windows = parts(wide.cells, WINDOW), least = wide.cells / windows;
      starts.each_cell(0, starts.cells(), [&](Int, Int from, Int to) INLINED {
        for (Int i = 0, cell = 0; i < windows; i++) {
          with_window(least + (i < wide.cells - least * windows), [&]<int R>() INLINED {
            set_cells<R>(s, wide, cell, from,
                         result.array.data<T>() + to + cell * wide.cell_step * channels, bias);
            cell += R;
          });
        }
      });
    });
  }

  // Adds to the totals of R taps, which are `step` apart, for the channels from j to before `end`.
  template <int R>
  APART void add_to_taps(Sliding s, Int j, Int end, float* totals, Int step,
                         Stream (&streams)[2]) const {
    constexpr int SETS = R > 3 ? 1 : R == 1 ? 6 : 6 - R;
    const char *const values = s.source, *const factors = s.factors;
    for (; j < end; j += LANES) {
      if (PF & 4) streams[0].fetch(), streams[1].fetch();
      s.lanes = end - j, s.source = values + j * ITEM, s.factors = factors + j * ITEM;
      Vec sums[SETS][R] = {};
      s.add_to<T>(sums);
      UNROLLED for (int i = 0; i < R; i++) {
        Vec total = load(totals + i * step + j, s.lanes);
        UNROLLED for (int set = 0; set < SETS; set++) total += sums[set][i];
        store(totals + i * step + j, total, s.lanes);
      }
    }
  }

  // Here the taps are the sums, and the result's gradient gives the factors.
  void backward(const Box& box, Int j, Int end, float* totals) const {
    constexpr Int CELLS = 64;
    each_region(box, source_layout, [&](const Region& region) INLINED {
      const Segment& wide = region.along[2];
      const Region starts = rows_of(region);
      const Int count = phases(wide), height = parts(CELLS, wide.cells);
      const Int calls = max(region.along[0].taps * region.along[1].taps * count * vectors, 1);
      Row rows[CELLS];
      for (Int top = 0; top < starts.cells(); top += height) {
        Sliding s = sliding(wide, rows, min(height, starts.cells() - top), wide.cell_step);
        starts.each_cell(top, s.end - rows,
                         [&](Int i, Int from, Int to) { rows[i] = {from, to * ITEM}; });
        s.factors = result.bytes(), s.length = wide.cells;
        const Int written = (s.end - rows) * wide.cells * channels * ITEM;
        const Segment& tall = region.along[1];
        Stream streams[2] = {
            {source.bytes(),
             s.end[-1].source +
                 (region.along[0].taps - 1) * region.along[0].dilation * source_layout.steps[1] +
                 ((tall.taps - 1) * tall.dilation + 1) * source_layout.steps[2],
             parts(written * wide.stride * tall.stride, calls)},
            {result.bytes(), rows[0].factors + written, parts(written, calls)}};
        starts.each_tap([&](Int offset, Int tap) INLINED {
          s.source = source.bytes() + offset;
          for (Int phase = 0; phase < count; phase++) {
            for (Int t = phase; t < wide.taps; t += WINDOW * count) {
              s.first = (wide.source + t * wide.dilation) * channels * ITEM;
              with_window(parts(wide.taps - t, count), [&]<int R>() INLINED {
                add_to_taps<R>(s, j, end, totals + (tap + t) * channels, count * channels, streams);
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
