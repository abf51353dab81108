// The geometry of a 3D convolution of (N, D, H, W, C) with weights (KD, KH, KW, C / groups, O). The
// source is the image that is read: the input or, for the input's gradient, the output's gradient.
//
// The Python cuts each axis of the result into segments, in which all cells use the same taps.
// Padding, and the phases of a transposed convolution, only affect those cuts. A region is one
// segment of each axis. Within a region, an address is a cell's offset plus a tap's offset. So a
// convolution and both its gradients are the same matrix product, whose left factor is read in
// place through two lists of offsets.
#pragma once

#include "call.h"

namespace convolving {

// An array of float32 or bfloat16, viewed with five axes, whose lengths are the settings from
// `setting` on. XLA would copy an array of bfloat16 to reshape it.
struct Volume {
  Array array;
  Int shape[5];

  Volume(const Call& call, Array array, int setting) : array(array) {
    for (int axis = 0; axis < 5; axis++) shape[axis] = call.setting(setting + axis);
  }

  Int operator[](int axis) const { return shape[axis]; }
  Int size() const { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }
  bool is_half() const { return array.buffer.dtype == xla::BFLOAT16; }
  Int item_size() const { return is_half() ? 2 : 4; }
  const char* bytes() const { return static_cast<const char*>(array.buffer.data); }
};

// Cell i is at `cell + i * cell_step`. Its tap t is the kernel's `tap + t * tap_step`, and reads
// the source at `source + i * stride + t * dilation`.
struct Segment {
  int32_t cells, cell, cell_step, taps, tap, tap_step, source, stride, dilation;

  // The part that lies from `first` to before `end` in the result.
  Segment within(Int first, Int end) const {
    const Int skipped = parts(max(first - cell, 0), cell_step);
    Segment part = *this;
    part.cells = max(min(cells, parts(max(end - cell, 0), cell_step)) - skipped, 0);
    part.cell += skipped * cell_step, part.source += skipped * stride;
    return part;
  }
};

// A range of the batch, and of each spatial axis.
struct Box {
  Int first[4], end[4];

  Int length(int axis) const { return end[axis] - first[axis]; }
};

// The cells of a box, in row-major order and `pitch` apart.
struct Layout {
  Int steps[4], origin = 0;

  Layout(const Box& box, Int pitch) {
    for (int axis = 3; axis >= 0; pitch *= box.length(axis--)) {
      steps[axis] = pitch, origin -= box.first[axis] * pitch;
    }
  }

  Layout(const Volume& x, Int unit) : Layout({{}, {x[0], x[1], x[2], x[3]}}, x[4] * unit) {}
};

// The result, cut into `cuts[axis]` nearly equal parts along each axis.
struct Boxes {
  Volume result;
  Int cuts[4];

  // Cuts the outer axes first, into `wanted` boxes or up to twice as many.
  Boxes(const Volume& result, Int wanted) : result(result) {
    for (int axis = 0; axis < 4; wanted = parts(wanted, cuts[axis++])) {
      cuts[axis] = min(wanted, result[axis]);
    }
  }

  Int count() const { return cuts[0] * cuts[1] * cuts[2] * cuts[3]; }

  Box operator[](Int i) const {
    Box box;
    for (int axis = 3; axis >= 0; i /= cuts[axis--]) {
      box.first[axis] = result[axis] * (i % cuts[axis]) / cuts[axis];
      box.end[axis] = result[axis] * (i % cuts[axis] + 1) / cuts[axis];
    }
    return box;
  }
};

struct Region {
  const Layout &source, &result;
  const Volume& weights;
  Int example, examples;
  Segment along[3];

  Int cells() const { return examples * along[0].cells * along[1].cells * along[2].cells; }

  // Calls use(i, its offset in the source, its offset in the result) for cells from `first` on.
  template <class Use>
  INLINE void each_cell(Int first, Int count, Use use) const {
    const auto& [deep, tall, wide] = along;
    const Int across = wide.stride * source.steps[3], step = wide.cell_step * result.steps[3];
    const Int line = first / wide.cells, plane = line / tall.cells;
    Int n = example + plane / deep.cells;
    Int at[] = {plane % deep.cells, line % tall.cells, first % wide.cells};
    for (Int i = 0; i < count;) {
      Int from = source.origin + n * source.steps[0], to = result.origin + n * result.steps[0];
      UNROLLED for (int axis = 0; axis < 3; axis++) {
        from += (along[axis].source + at[axis] * along[axis].stride) * source.steps[1 + axis];
        to += (along[axis].cell + at[axis] * along[axis].cell_step) * result.steps[1 + axis];
      }
      for (const Int end = min(count, i + wide.cells - at[2]); i < end;
           from += across, to += step) {
        use(i++, from, to);
      }
      at[2] = 0;
      if (++at[1] == tall.cells && (at[1] = 0, ++at[0] == deep.cells)) at[0] = 0, n++;
    }
  }

  // Calls use(its offset in the source, its number in the kernel) for each tap.
  template <class Use>
  INLINE void each_tap(Use use) const {
    const auto& [deep, tall, wide] = along;
    for (Int a = 0; a < deep.taps; a++) {
      for (Int b = 0; b < tall.taps; b++) {
        const Int offset =
            a * deep.dilation * source.steps[1] + b * tall.dilation * source.steps[2];
        const Int row = (deep.tap + a * deep.tap_step) * weights[1] + tall.tap + b * tall.tap_step;
        for (Int c = 0; c < wide.taps; c++) {
          use(offset + c * wide.dilation * source.steps[3],
              row * weights[2] + wide.tap + c * wide.tap_step);
        }
      }
    }
  }
};

// A call's operands begin with the source, and the segments of the three axes. Its settings are the
// shapes of the source, the result and the weights, the groups, and whether each group's weights
// are transposed. Offsets in the source count bytes, and those in the result count values.
struct Geometry {
  const Call& call;
  const Volume source, result, weights;  // The last two may be gradients.
  const Layout source_layout{source, source.item_size()}, result_layout{result, 1};
  const Int taps = weights[0] * weights[1] * weights[2], groups = call.setting(15);
  const bool is_turned = call.setting(16);

  Geometry(const Call& call, Array result, Array weights)
      : call(call),
        source(call, call.operand(0), 0),
        result(call, result, 5),
        weights(call, weights, 10) {}

  Int segments(int axis) const { return call.operand(1 + axis)[0]; }

  Segment segment(int axis, Int i) const {
    return static_cast<const Segment*>(call.operand(1 + axis).buffer.data)[i];
  }

  // How many cells use a weight, on average.
  Int uses() const {
    double total = result[0];
    for (int axis = 0; axis < 3; axis++) {
      Int pairs = 0;
      for (Int i = 0; i < segments(axis); i++) {
        pairs += Int(segment(axis, i).cells) * segment(axis, i).taps;
      }
      total *= pairs;
    }
    return max(total / taps, 1);
  }

  // Calls use(region) for the part of each region that is in the box, unless that is empty.
  template <class Use>
  INLINE void each_region(const Box& box, const Layout& from, Use use) const {
    Region region{from, result_layout, weights, box.first[0], box.length(0), {}};
    const auto enter = [&](int axis, Int i) {
      region.along[axis] = segment(axis, i).within(box.first[1 + axis], box.end[1 + axis]);
      return region.along[axis].cells > 0;
    };
    for (Int a = 0; a < segments(0); a++) {
      if (!enter(0, a)) continue;
      for (Int b = 0; b < segments(1); b++) {
        if (!enter(1, b)) continue;
        for (Int c = 0; c < segments(2); c++) {
          if (enter(2, c)) use(region);
        }
      }
    }
  }
};

// Prefetches a job's box of the result, and the source, in memory order and ahead of the job. The
// job's own pattern of access is too irregular for the hardware prefetcher.
class Lookahead {
 public:
  // Progress and bytes are fixed-point numbers, in which VISIT is one visit to a cell, or one byte.
  static constexpr Int VISIT = 256;

  // For a job that visits each cell of the box `visits` times. With 0, nothing is prefetched.
  Lookahead(const Geometry& c, const Box& box, Int visits) {
    const double cells = c.result.size() / c.result[4];
    Int before = 0, reach = 0;
    for (int axis = 0; axis < 4; axis++) {
      before = before * c.result[axis] + box.first[axis];
      if (axis) reach += c.weights[axis - 1] / 2 * c.source_layout.steps[axis];
    }
    const auto stream = [&](const Volume& x, Int lead, bool is_wanted) {
      const double cell = x.size() * x.item_size() / cells;
      const Int start = before * cell + lead;
      return Stream{x.bytes(), start, start * VISIT * VISIT,
                    is_wanted ? Int(cell * VISIT / visits) : 0};
    };
    // A stride may skip most of the source.
    const bool reads_all = c.source.size() / c.source[4] <= c.taps * cells;
    source = stream(c.source, LEAD + reach, visits && reads_all);
    result = stream(c.result, LEAD, visits);
  }

  INLINE void advance(Int progress) { source.advance(progress), result.advance(progress); }

 private:
  static constexpr Int LEAD = 16 << 10;

  struct Stream {
    const char* array;
    Int at, goal, rate;

    INLINE void advance(Int progress) {
      const Int end = uint64_t(goal += progress * rate) / (VISIT * VISIT);
      for (; at < end; at += 64) prefetch(array, at);
    }
  } source, result;
};

}  // namespace convolving
