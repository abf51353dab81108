// The geometry of a convolution of volumes (N, D, H, W, C) with weights (KD, KH, KW, C / groups, O).
//
// Each axis of the result comes cut into segments, whose cells all use the same taps. Padding, and
// the phases of a transposed convolution, only decide those cuts. Within a region, which is one
// segment of each axis, an address is a cell's offset plus a tap's. So a convolution and its
// gradients are all one product, whose left factor is read in place through two lists of offsets.
#pragma once

#include "call.h"
#include "tiles.h"

namespace convolving {

// Cell i is at `cell + i * cell_step`. Its tap t is the kernel's `tap + t * tap_step`, and reads the
// source at `source + i * stride + t * dilation`.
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

// The cells of a box, in row-major order and `pitch` floats apart.
struct Layout {
  Int steps[4], origin = 0;

  Layout(const Box& box, Int pitch) {
    for (int axis = 3; axis >= 0; pitch *= box.length(axis--)) {
      steps[axis] = pitch, origin -= box.first[axis] * pitch;
    }
  }

  explicit Layout(Array x) : Layout({{}, {x[0], x[1], x[2], x[3]}}, x[4]) {}
};

// The result, cut into `cuts[axis]` nearly equal parts along each axis.
struct Boxes {
  Array result;
  Int cuts[4];

  // Cuts the outer axes first, into `wanted` boxes or up to twice as many.
  Boxes(Array result, Int wanted) : result(result) {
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
  Array weights;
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
      for (const Int end = min(count, i + wide.cells - at[2]); i < end; from += across, to += step) {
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
        const Int offset = a * deep.dilation * source.steps[1] + b * tall.dilation * source.steps[2];
        const Int row = (deep.tap + a * deep.tap_step) * weights[1] + tall.tap + b * tall.tap_step;
        for (Int c = 0; c < wide.taps; c++) {
          use(offset + c * wide.dilation * source.steps[3],
              row * weights[2] + wide.tap + c * wide.tap_step);
        }
      }
    }
  }
};

// A call's operands begin with the source, and the segments of the three axes.
struct Geometry {
  const Call& call;
  Array result, weights;  // Either may be a gradient.
  const Array source = call.operand(0);
  const Layout source_layout{source}, result_layout{result};
  const Int taps = weights[0] * weights[1] * weights[2];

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

// One term of a sum: the offsets of its two factors.
struct Term {
  Int left, right;
};

// Row i of a product goes to `places[i]`. Its column j is the sum over the terms of
// left[rows[i] + term.left] * right[term.right + j].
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

INLINE void copy(const float* from, Int count, float* to) {
  along(count, [&](Int j, Int lanes) INLINED { store(to + j, load(from + j, lanes), lanes); });
}

// Fills a row of a panel from an array that stops at `end`. Whole vectors are quicker to copy, so
// the lanes that will not be used get whatever follows in the array.
INLINE void copy_row(const float* from, const float* end, float* to) {
  UNROLLED for (Int j = 0; j < PANEL; j += LANES) {
    store(to + j, end - from > j ? load(from + j, end - from - j) : Vec{});
  }
}

// Fills a panel with the rows at the offsets `cells` of a volume, from its channel j on.
APART void gather(Array volume, Int j, const Int* cells, Int count, float* panel) {
  const float *const data = volume.data(), *const end = data + volume[0] * Layout(volume).steps[0];
  for (Int i = 0; i < count; i++) {
 prefetch(data + cells[i] + j, 4 * PANEL);  // The next strip will need it.
 copy_row(data + cells[i] + j, end, panel + i * PANEL);
}
}

// Calls add(tile, its rows of `left`, a term's offset in those, its row of `right`) for each term,
// and then write(tile, its rows of `target`). The sums begin at the values in `start`, or at 0.
template <class Add, class Write>
INLINE void by_terms(const Lists& lists, const float* left, const float* right, float* target,
                     Int columns, const float* start, Add add, Write write) {
  const Term *const terms = lists.terms, *const end = terms + lists.length;
  by_tiles(lists.height, columns, [&](auto tile, Int row) INLINED {
    constexpr int ROWS = decltype(tile)::ROWS, VECTORS = sizeof tile.sums[0] / sizeof(Vec);
    const float* rows[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) {
      rows[i] = left + lists.rows[row + i];
      asm("" : "+r"(rows[i]));  // Keeps that sum out of the loop.
      UNROLLED for (int j = 0; j < VECTORS; j++) {
        if (start) tile.sums[i][j] = load(start + j * LANES);
      }
    }
    for (const Term* term = terms; term < end; term++) {
      add(tile, rows, term, right + term->right);
    }
    float* to[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) to[i] = target + lists.places[row + i];
    write(tile, [&](int i) INLINED { return to[i]; });
  });
}

}  // namespace convolving
