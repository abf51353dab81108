// Depthwise convolution with many taps, or with channels that are not whole vectors.
//
// Each multiplication needs a load, so the source should stay in the L1 cache. A job therefore
// copies the patch that a box of the result reads, for one panel of channels at a time. The copy has
// room for zeros, so the segments of the last axis may reach beyond the source.
#pragma once

#include "convolution.h"

namespace convolving {

struct Depthwise : Geometry {
  const Int channels = source[4], strips = parts(channels, PANEL);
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
    const Int SMALL = (16 << 10) / PANEL;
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

  // Copies a patch of the source, for the channels from j on.
  void copy_patch(const Box& patch, Int j, float* to) const {
    const Int* const steps = source_layout.steps;
    const Int before = clamp(-patch.first[3], 0, patch.length(3));
    const Int inside = clamp(source[3] - patch.first[3], before, patch.length(3)) - before;
    const float *const data = source.data(), *const end = data + source[0] * steps[0];
    for (Int n = patch.first[0]; n < patch.end[0]; n++) {
      for (Int z = patch.first[1]; z < patch.end[1]; z++) {
        for (Int y = patch.first[2]; y < patch.end[2]; y++) {
          const Int row = n * steps[0] + z * steps[1] + y * steps[2] + j;
          for (Int x = 0; x < patch.length(3); x++, to += PANEL) {
            if (x < before || x >= before + inside) {
              memset(to, 0, 4 * PANEL);
            } else {
              const float* from = data + row + (patch.first[3] + x) * steps[3];
              prefetch(from, 4 * PANEL);  // The next strip will need it.
              copy_row(from, end, to);
            }
          }
        }
      }
    }
  }
};

}  // namespace convolving

// (source, three axes' segments, weights, bias) -> result
KERNEL(depthwise_convolve) {
  using namespace convolving;
  const Depthwise c{{call, call.result(0), call.operand(4)}};
  const float* const bias = call.operand(5).data();
  const Int blocks = c.blocks(c.boxes.count()), terms = c.regions * c.taps;
  const Int memory = Lists::size(c.cells, terms) + padded(c.regions * sizeof(Lists) / 4) +
                     (1 + c.taps + c.patch_cells) * PANEL;
  call.each(c.boxes.count() * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    Lists next = Lists::take(scratch, c.cells, terms);
    Lists *const first = reinterpret_cast<Lists*>(scratch.take(c.regions * sizeof(Lists) / 4)), *end = first;
    float *const start = scratch.take(PANEL), *const panel = scratch.take(c.taps * PANEL);
    const Box box = c.boxes[job / blocks], patch = c.patch_of(box);
    c.each_region(box, Layout(patch, PANEL), [&](const Region& region) INLINED {
      Lists& lists = *end++ = next;
      region.each_tap([&](Int offset, Int tap) { lists.terms[lists.length++] = {offset, tap * PANEL}; });
      region.each_cell(0, lists.height = region.cells(), [&](Int i, Int from, Int to) {
        lists.rows[i] = lists.length ? from : 0, lists.places[i] = to;
      });
      next.rows += lists.height, next.places += lists.height, next.terms += lists.length;
    });
    for (Int s = c.strips * (job % blocks) / blocks; s < c.strips * (job % blocks + 1) / blocks; s++) {
      const Int j = s * PANEL, columns = min(PANEL, c.channels - j);
      memset(start, 0, 4 * PANEL);
      if (bias) copy(bias + j, columns, start);
      pack({c.weights.data() + j, c.channels}, c.taps, columns, panel);
      c.copy_patch(patch, j, scratch.next);
      for (const Lists* lists = first; lists < end; lists++) {
        by_lanes(*lists, scratch.next, panel, c.result.data() + j, columns, start);
      }
    }
  });
}

// (source, three axes' segments, the result's gradient) -> the weights' gradient
//
// Here the taps are the product's rows, and the cells are its terms.
KERNEL(depthwise_convolve_backward) {
  using namespace convolving;
  const Depthwise c{{call, call.operand(4), call.result(0)}};
  const Int boxes = c.boxes.count(), size = c.taps * PANEL, rows = c.regions * c.taps;
  const Sums sums(call, c.weights.data(), c.taps * c.channels, clamp(boxes / 2, 1, 64));
  const Int blocks = c.blocks(sums.shares);
  const Int memory = Lists::size(rows, c.cells) + padded(c.regions * sizeof(Lists) / 4) +
                     padded(2 * c.cells) + (c.cells + c.patch_cells) * PANEL +
                     parts(c.strips, blocks) * size;
  call.each(sums.shares * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    const Lists room = Lists::take(scratch, rows, c.cells);
    Lists* const first = reinterpret_cast<Lists*>(scratch.take(c.regions * sizeof(Lists) / 4));
    Int* const cells = reinterpret_cast<Int*>(scratch.take(2 * c.cells));
    float *const panel = scratch.take(c.cells * PANEL), *const copied = scratch.take(c.patch_cells * PANEL);
    const Int share = job / blocks, strip = c.strips * (job % blocks) / blocks;
    const Int strips = c.strips * (job % blocks + 1) / blocks - strip;
    float* const totals = scratch.next;
    memset(totals, 0, 4 * strips * size);
    for (Int b = boxes * share / sums.shares; b < boxes * (share + 1) / sums.shares; b++) {
      const Box box = c.boxes[b], patch = c.patch_of(box);
      Lists next = room, *end = first;
      Int count = 0;
      c.each_region(box, Layout(patch, PANEL), [&](const Region& region) INLINED {
        Lists& lists = *end++ = next;
        region.each_tap([&](Int offset, Int tap) {
          lists.rows[lists.height] = offset, lists.places[lists.height++] = tap * PANEL;
        });
        region.each_cell(0, lists.length = region.cells(), [&](Int i, Int from, Int to) {
          lists.terms[i] = {from, count * PANEL}, cells[count++] = to;
        });
        next.rows += lists.height, next.places += lists.height, next.terms += lists.length;
      });
      for (Int s = 0; s < strips; s++) {
        const Int j = (strip + s) * PANEL, columns = min(PANEL, c.channels - j);
        c.copy_patch(patch, j, copied);
        gather(c.result, j, cells, count, panel);
        for (const Lists* lists = first; lists < end; lists++) {
          by_lanes(*lists, copied, panel, totals + s * size, padded(columns), nullptr);
        }
      }
    }
    for (Int s = 0; s < strips; s++) {
      const Int j = (strip + s) * PANEL;
      for (Int tap = 0; tap < c.taps; tap++) {
        copy(totals + s * size + tap * PANEL, min(PANEL, c.channels - j),
             sums.share(share) + tap * c.channels + j);
      }
    }
  });
  sums.finish(call);
}
