// Depthwise convolution with many taps.
//
// Each multiplication needs a load, so the source should stay in the L1 cache. A job therefore
// copies the patch that a box of the result reads, for one strip of channels at a time. The copy
// has room for zeros, so the segments of the last axis may reach beyond the source.
#pragma once

#include "regions.h"
#include "terms.h"

namespace convolving {

struct Depthwise : Geometry {
  using Geometry::Geometry;

  // The channels of a strip.
  static constexpr Int WIDTH = 2 * LANES;
  const Int channels = source[4], strips = parts(channels, WIDTH);
  const Boxes boxes = cut();
  const Int threads = call.threads(2.0 * uses() * channels * (taps + 16));
  // The most that a box has of each.
  const Int patch_cells = largest_patch(boxes);
  const Int regions = segments(0) * segments(1) * segments(2);
  const Int cells = longest(0) * longest(1) * longest(2) * longest(3);

  Int longest(int axis) const { return parts(result[axis], boxes.cuts[axis]); }

  // So many blocks of the strips, for each of so many shares, keep the threads busy.
  Int blocks(Int shares) const { return min(parts(threads > 1 ? 4 * threads : 1, shares), strips); }

  // What a box of the result reads.
  Box patch_of(const Box& box) const {
    Box patch = box;
    for (int axis = 1; axis < 4; axis++) {
      Int first = INT32_MAX, end = INT32_MIN;
      for (Int i = 0; i < segments(axis - 1); i++) {
        const Segment s = segment(axis - 1, i).within(box.first[axis], box.end[axis]);
        if (!s.cells || !s.taps) continue;
        first = min(first, s.source);
        end = max(end, s.source + (s.cells - 1) * s.stride + (s.taps - 1) * s.dilation + 1);
      }
      patch.first[axis] = first < end ? first : 0, patch.end[axis] = first < end ? end : 0;
    }
    return patch;
  }

  Int largest_patch(const Boxes& some) const {
    Int total = 1;
    for (Int axis = 3, step = 1; axis >= 0; step *= some.cuts[axis--]) {
      Int most = 0;
      for (Int i = 0; i < some.cuts[axis]; i++) {
        most = max(most, patch_of(some[i * step]).length(axis));
      }
      total *= most;
    }
    return total;
  }

  // Cuts until a patch is small, or mostly the overlap with its neighbours.
  Boxes cut() const {
    constexpr Int SMALL = (8 << 10) / WIDTH;
    Boxes some(result, 1);
    Int size = largest_patch(some);
    some.cuts[0] = parts(result[0], max(SMALL * result[0] / max(size, 1), 1));
    for (size = largest_patch(some); size > SMALL; size = largest_patch(some)) {
      Int best = 0, least = size * 4 / 5;
      for (int axis = 1; axis < 4; axis++) {
        Boxes finer = some;
        finer.cuts[axis] = min(2 * some.cuts[axis], result[axis]);
        // Long rows are cheaper to copy.
        const Int found = largest_patch(finer) * (axis == 3 ? 9 : 8) / 8;
        if (found < least) best = axis, least = found;
      }
      if (!best) break;
      some.cuts[best] = min(2 * some.cuts[best], result[best]);
    }
    return some;
  }

  // Copies a patch of the source, for the strip of channels from j on.
  void copy_patch(const Box& patch, Int j, float* to) const {
    const Int* const steps = source_layout.steps;
    const Int width = patch.length(3), before = clamp(-patch.first[3], 0, width);
    const Int end = clamp(source[3] - patch.first[3], before, width);
    const Int left = channels - j, step = channels;
    with_type_of(source.array, [&]<class T>(T) {
      for (Int n = patch.first[0]; n < patch.end[0]; n++) {
        for (Int z = patch.first[1]; z < patch.end[1]; z++) {
          for (Int y = patch.first[2]; y < patch.end[2]; y++) {
            const T* row = reinterpret_cast<const T*>(source.bytes() + n * steps[0] + z * steps[1] +
                                                      y * steps[2]);
            for (Int x = 0, at = patch.first[3] * step + j; x < width;
                 x++, at += step, to += WIDTH) {
              const bool is_inside = before <= x && x < end;
              UNROLLED for (Int i = 0; i < WIDTH; i += LANES) {
                prefetch(row, (at + i + WIDTH) * sizeof(T));  // The next strip will need it.
                store(to + i, is_inside && i < left ? load(row + at + i, left - i) : Vec{});
              }
            }
          }
        }
      }
    });
  }
};

}  // namespace convolving

// (source, three axes' segments, weights, bias; the geometry) -> result
KERNEL(depthwise_convolve) {
  using namespace convolving;
  const Depthwise c(call, call.result(0), call.operand(4));
  const float* const bias = call.operand(5).data();
  const Int blocks = c.blocks(c.boxes.count()), terms = c.regions * c.taps;
  const Int memory = Lists::size(c.cells, terms) + padded(c.regions * sizeof(Lists) / 4) +
                     (1 + c.taps + c.patch_cells) * c.WIDTH;
  call.each(c.boxes.count() * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    Lists next = Lists::take(scratch, c.cells, terms);
    Lists *const first = reinterpret_cast<Lists*>(scratch.take(c.regions * sizeof(Lists) / 4)),
                 *end = first;
    float *const start = scratch.take(c.WIDTH), *const panel = scratch.take(c.taps * c.WIDTH);
    const Box box = c.boxes[job / blocks], patch = c.patch_of(box);
    c.each_region(box, Layout(patch, 4 * c.WIDTH), [&](const Region& region) INLINED {
      Lists& lists = *end++ = next;
      region.each_tap(
          [&](Int offset, Int tap) { lists.terms[lists.length++] = Term::of(offset, tap); });
      region.each_cell(0, lists.height = region.cells(), [&](Int i, Int from, Int to) {
        lists.rows[i] = lists.length ? from : 0, lists.places[i] = to;
      });
      next.rows += lists.height, next.places += lists.height, next.terms += lists.length;
    });
    for (Int s = c.strips * (job % blocks) / blocks; s < c.strips * (job % blocks + 1) / blocks;
         s++) {
      const Int j = s * c.WIDTH, columns = min(c.WIDTH, c.channels - j);
      memset(start, 0, 4 * c.WIDTH);
      if (bias) copy(bias + j, columns, start);
      with_type_of(c.weights.array, [&]<class T>(T) {
        for (Int tap = 0; tap < c.taps; tap++) {
          copy_padded(c.weights.array.data<T>() + tap * c.channels + j, columns,
                      panel + tap * padded(columns));
        }
      });
      const Target target =
          c.result.is_half() ? Target{start, nullptr, c.result.array.data<BFloat16>() + j, columns}
                             : Target{start, c.result.array.data() + j, nullptr, columns};
      c.copy_patch(patch, j, scratch.next);
      for (const Lists* lists = first; lists < end; lists++) {
        by_lanes<float, true>(*lists, reinterpret_cast<char*>(scratch.next), panel, target);
      }
    }
  });
}

// (source, three axes' segments, the result's gradient; the geometry) -> the weights' gradient
//
// Here the taps are the product's rows, and the cells are its terms.
KERNEL(depthwise_convolve_backward) {
  using namespace convolving;
  const Depthwise c(call, call.operand(4), call.result(0));
  const Int boxes = c.boxes.count(), size = c.taps * c.WIDTH, rows = c.regions * c.taps;
  const Sums sums(call, c.weights.array.data(), c.taps * c.channels, clamp(boxes / 2, 1, 64));
  const Int blocks = c.blocks(sums.shares);
  const Int memory = Lists::size(rows, c.cells) + padded(c.regions * sizeof(Lists) / 4) +
                     padded(2 * c.cells) + (c.cells + c.patch_cells) * c.WIDTH +
                     parts(c.strips, blocks) * size;
  call.each(sums.shares * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    const Lists room = Lists::take(scratch, rows, c.cells);
    Lists* const first = reinterpret_cast<Lists*>(scratch.take(c.regions * sizeof(Lists) / 4));
    Int* const cells = reinterpret_cast<Int*>(scratch.take(2 * c.cells));
    float *const panel = scratch.take(c.cells * c.WIDTH), *const copied =
                                                              scratch.take(c.patch_cells * c.WIDTH);
    const Int share = job / blocks, strip = c.strips * (job % blocks) / blocks;
    const Int strips = c.strips * (job % blocks + 1) / blocks - strip;
    float* const totals = scratch.next;
    memset(totals, 0, 4 * strips * size);
    for (Int b = boxes * share / sums.shares; b < boxes * (share + 1) / sums.shares; b++) {
      const Box box = c.boxes[b], patch = c.patch_of(box);
      Lists next = room, *end = first;
      Int count = 0;
      c.each_region(box, Layout(patch, 4 * c.WIDTH), [&](const Region& region) INLINED {
        Lists& lists = *end++ = next;
        region.each_tap([&](Int offset, Int tap) {
          lists.rows[lists.height] = offset, lists.places[lists.height++] = tap * c.WIDTH;
        });
        region.each_cell(0, lists.length = region.cells(), [&](Int i, Int from, Int to) {
          lists.terms[i] = Term::of(from, count), cells[count++] = to;
        });
        next.rows += lists.height, next.places += lists.height, next.terms += lists.length;
      });
      for (Int s = 0; s < strips; s++) {
        const Int j = (strip + s) * c.WIDTH, columns = min(c.WIDTH, c.channels - j);
        c.copy_patch(patch, j, copied);
        with_type_of(c.result.array, [&]<class T>(T) {
          gather(c.result.array.data<T>() + j, cells, count, columns, false, 1, panel);
        });
        for (const Lists* lists = first; lists < end; lists++) {
          by_lanes<float, true>(*lists, reinterpret_cast<char*>(copied), panel,
                                {nullptr, totals + s * size, nullptr, padded(columns)});
        }
      }
    }
    for (Int s = 0; s < strips; s++) {
      const Int j = (strip + s) * c.WIDTH;
      for (Int tap = 0; tap < c.taps; tap++) {
        copy(totals + s * size + tap * c.WIDTH, min(c.WIDTH, c.channels - j),
             sums.share(share) + tap * c.channels + j);
      }
    }
  });
  sums.finish(call);
}
