// Convolution in any groups, with the vectors along a group's output channels.
#pragma once

#include "regions.h"

namespace convolving {

// Each term stands for so many neighbours in the left factor, and as many rows of a panel. Without
// `start`, the product is added to the target.
template <int TOGETHER, int AHEAD = 0>
APART void by_panel(const Lists& lists, const float* left, const float* panel, float* target,
                    Int columns, const float* start) {
  const auto add = [](auto& tile, auto& rows, const Term* term, const float* right) INLINED {
    const Int k = term->left;
    if constexpr (AHEAD) prefetch(rows[tile.ROWS - 1], 4 * term[AHEAD].left);
    UNROLLED for (int u = 0; u < TOGETHER; u++) {
      tile.add([&](int i) { return rows[i][k + u]; }, right + u * PANEL);
    }
  };
  by_terms(lists, left, panel, target, columns, start, add,
           [=](auto& tile, auto to) INLINED { tile.write(to, columns, !start); });
}

// For a depthwise convolution: each column reads its own channel of the left factor.
APART void by_lanes(const Lists& lists, const float* left, const float* panel, float* target,
                    Int columns, const float* start) {
  const auto add = [](auto& tile, auto& rows, const Term* term, const float* right) INLINED {
    UNROLLED for (Int j = 0; j < Int(sizeof tile.sums[0] / sizeof(Vec)); j++) {
      const Vec factor = load(right + j * LANES);
      UNROLLED for (int i = 0; i < tile.ROWS; i++) {
        tile.sums[i][j] += load(rows[i] + term->left + j * LANES) * factor;
      }
    }
  };
  by_terms(lists, left, panel, target, columns, start, add,
           [=](auto& tile, auto to) INLINED { tile.write(to, columns, !start); });
}

typedef float Four __attribute__((vector_size(16)));

INLINE Four pair_sums(Four a, Four b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

INLINE Vec repeated(const float* four) {
  Four x;
  memcpy(&x, four, sizeof x);
  Vec all;
  UNROLLED for (int i = 0; i < LANES; i++) all[i] = x[i % 4];
  return all;
}

// Up to four columns would leave most lanes idle. So each column gets four lanes, one for each of a
// term's four neighbours, and those are added up at the end.
APART void by_fours(const Lists& lists, const float* left, const float* panel, float* target,
                    Int columns, const float* start) {
  const auto add = [](auto& tile, auto& rows, const Term* term, const float* right) INLINED {
    const Int k = term->left;
    UNROLLED for (int i = 0; i < tile.ROWS; i++) {
      const Vec x = repeated(rows[i] + k);
      UNROLLED for (Int j = 0; j < Int(sizeof tile.sums[0] / sizeof(Vec)); j++) {
        tile.sums[i][j] += x * load(right + j * LANES);
      }
    }
  };
  const auto write = [=](auto& tile, auto to) INLINED {
    UNROLLED for (int i = 0; i < tile.ROWS; i++) {
      Four lanes[4] = {}, before = {};
      memcpy(lanes, tile.sums[i], min(sizeof lanes, sizeof tile.sums[i]));
      Four sums = pair_sums(pair_sums(lanes[0], lanes[1]), pair_sums(lanes[2], lanes[3]));
      if (columns == 4) {
        if (!start) memcpy(&before, to(i), sizeof before), sums += before;
        memcpy(to(i), &sums, sizeof sums);
        continue;
      }
      UNROLLED for (int j = 0; j < 3; j++) {
        if (j < columns) to(i)[j] = start ? sums[j] : to(i)[j] + sums[j];
      }
    }
  };
  by_terms(lists, left, panel, target, 4 * min(columns, 4), start, add, write);
}

// Up to a panel of the result's channels, from channel j of a group on.
struct Strip {
  Int group, j, columns;
};

struct Grouped : Geometry {
  // That counts as one group, whose columns read one channel each.
  const bool is_depthwise =
      source[4] == call.setting(0) && result[4] == source[4] && source[4] % LANES == 0;
  const Int groups = is_depthwise ? 1 : call.setting(0);
  // The channels that a group reads, and those that it writes.
  const Int depth = source[4] / call.setting(0), width = result[4] / groups;
  const Int strips = groups * parts(width, PANEL);
  // To read and write a cell costs as much as some multiplications.
  const Int threads = call.threads(1.0 * uses() * groups * padded(width) * (taps * depth + 16));
  const bool looks_ahead = call.setting(0) > 1 && taps * depth <= 40;
  const Int jobs = threads > 1 ? 4 * threads : 1;

  Int first_read(Strip strip) const { return is_depthwise ? strip.j : strip.group * depth; }
  Int first_written(Strip strip) const { return strip.group * width + strip.j; }

  // Calls use(i, strip) for one of so many blocks of the strips.
  struct Block {
    Int group, j, count, width;

    template <class Use>
    INLINE void each(Use use) const {
      Strip strip{group, j, 0};
      for (Int i = 0; i < count; i++) {
        strip.columns = min(PANEL, width - strip.j);
        use(i, strip);
        if ((strip.j += PANEL) >= width) strip.group++, strip.j = 0;
      }
    }
  };

  Block block(Int i, Int blocks) const {
    const Int first = strips * i / blocks, panels = parts(width, PANEL);
    return {first / panels, first % panels * PANEL, strips * (i + 1) / blocks - first, width};
  }
};

// Groups go through the source in steps that the processor does not foresee, and with so little
// arithmetic that is their main cost. So each strip prefetches a share of the next run of cells.
struct Lookahead {
  static constexpr Int CELLS = 24;
  const float* const source;
  // What a cell reads that the cells before it did not: some stretches, which end at `furthest`.
  Int furthest, stretches, length, step;
  Int cells[CELLS], count = 0, done = 0;

  Lookahead(const Grouped& c, const Region& region, Int blocks) : source(c.source.data()) {
    const auto& [deep, tall, wide] = region.along;
    const Int* const steps = c.source_layout.steps;
    furthest = (deep.taps - 1) * deep.dilation * steps[1] +
               (tall.taps - 1) * tall.dilation * steps[2] +
               ((wide.taps - 1) * wide.dilation + 1) * steps[3];
    stretches = c.looks_ahead && blocks == 1 ? min(tall.stride, tall.taps) : 0;
    length = min(wide.stride, wide.taps) * steps[3], step = steps[2];
  }

  INLINE void move_to(const Region& region, Int first) {
    count = stretches ? min(CELLS, region.cells() - first) : 0, done = 0;
    if (count) region.each_cell(first, count, [&](Int i, Int from, Int) { cells[i] = from; });
  }

  INLINE void fetch(Int strip, Int strips) {
    for (; done * strips < count * (strip + 1); done++) {
      for (Int i = 0, end = cells[done] + furthest; i < stretches; i++, end -= step) {
        for (Int at = end - length; at < end; at += 16) prefetch(source, 4 * at);
      }
    }
  }
};

}  // namespace convolving

// (source, three axes' segments, weights, bias; groups, whether each group's weights are
// transposed) -> result
KERNEL(convolve) {
  using namespace convolving;
  constexpr Int PACKED = 48 << 10;
  const Grouped c{{call, call.result(0), call.operand(4)}};
  const bool turns = call.setting(1) && !c.is_depthwise, is_narrow = c.width <= 4 && c.depth % 4 == 0;
  const float *const source = c.source.data(), *const bias = call.operand(5).data();
  float* const result = c.result.data();
  // A job packs the weights of a block of strips, a slab of channels at a time, after a row for the
  // bias. So it gets many cells, unless threads would then be idle.
  const Int pitch = is_narrow ? 4 : PANEL, uses = c.uses();
  // With few uses the time goes to reading the weights, which is fastest along their rows.
  const Int rows = uses >= 256 ? 768 : turns ? 2304 : 192;
  const Int slab = min(c.depth, padded(parts(c.depth, parts(c.taps * c.depth * pitch, rows * PANEL))));
  const Int CELLS = c.looks_ahead ? Lookahead::CELLS : c.taps * slab > 64 ? 48 : 96;
  const Int size = PANEL + c.taps * slab * pitch, least = parts(c.strips, max(PACKED / size, 1));
  const Boxes boxes(c.result,
                    max(clamp(parts(c.jobs, least), parts(uses, 2048), parts(uses, 256)),
                        min(parts(c.threads, c.strips), parts(uses, 24))));
  const Int blocks = clamp(parts(c.jobs, boxes.count()), least, c.strips);
  const Int memory = Lists::size(CELLS + TILE_ROWS, c.taps * slab) + parts(c.strips, blocks) * size;
  call.each(boxes.count() * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    Lists lists = Lists::take(scratch, CELLS + TILE_ROWS, c.taps * slab);
    float* const packed = scratch.next;
    const auto block = c.block(job % blocks, blocks);
    block.each([&](Int s, Strip strip) {
      memset(packed + s * size, 0, 4 * PANEL);
      for (Int j = 0; bias && j < strip.columns; j++) {
        packed[s * size + (is_narrow ? 4 * j : j)] = bias[c.first_written(strip) + j];
      }
    });
    for (Int k = 0; k < c.depth; k += slab) {
      const Int deep = min(slab, c.depth - k), together = deep % 4 ? 1 : 4;
      for (Int tap = 0; tap < c.taps; tap++) {
        const Matrix<> all{c.weights.data() + tap * c.weights[3] * c.weights[4], c.weights[4]};
        if (!turns && !is_narrow) {
          const float* const end = c.weights.data() + c.taps * c.depth * all.down;
          for (Int i = 0; i < deep; i++) {
            block.each([&](Int s, Strip strip) INLINED {
              const float* from = all.at(k + i, c.first_written(strip));
              prefetch(from, 16 * all.down);
              copy_row(from, end, packed + s * size + (1 + tap * deep + i) * PANEL);
            });
          }
          continue;
        }
        block.each([&](Int s, Strip strip) {
          const Matrix<> own = all.from(0, strip.group * (turns ? c.depth : c.width));
          const Matrix<> from = (turns ? own.transposed() : own).from(k, strip.j);
          float* panel = packed + s * size + PANEL + tap * deep * pitch;
          if (!is_narrow) return pack(from, deep, strip.columns, panel);
          for (Int i = 0; i < deep; i += 4) {
            UNROLLED for (int at = 0; at < 16; at++) {
              panel[4 * i + at] = at / 4 < strip.columns ? *from.at(i + at % 4, at / 4) : 0;
            }
          }
        });
      }
      const auto run = c.is_depthwise ? by_lanes : is_narrow ? by_fours : together == 4 ? by_panel<4> : by_panel<1>;
      c.each_region(boxes[job / blocks], c.source_layout, [&](const Region& region) INLINED {
        Lookahead lookahead(c, region, blocks);
        lists.length = 0;
        region.each_tap([&](Int offset, Int tap) INLINED {
          for (Int i = 0; i < deep; i += together) {
            lists.terms[lists.length++] = {offset + k + i, PANEL + (tap * deep + i) * pitch};
          }
        });
        for (Int first = 0, end = region.cells(); first < end; first += lists.height) {
          lists.height = end - first < CELLS + TILE_ROWS ? end - first : CELLS;
          region.each_cell(first, lists.height, [&](Int i, Int from, Int to) INLINED {
            lists.rows[i] = from, lists.places[i] = to;
          });
          lookahead.move_to(region, first + lists.height);
          block.each([&](Int s, Strip strip) INLINED {
            lookahead.fetch(s, block.count);
            run(lists, source + c.first_read(strip), packed + s * size,
                result + c.first_written(strip), strip.columns,
                k ? nullptr : packed + s * size);
          });
        }
      });
    }
  });
}

// (source, three axes' segments, the result's gradient; groups) -> the weights' gradient
//
// Here the taps and channels are the product's rows, and the cells are its terms.
KERNEL(convolve_backward) {
  using namespace convolving;
  constexpr int AHEAD = 6;
  constexpr Int TOTALS = 32 << 10, ROWS = 288;
  const Grouped c{{call, call.operand(4), call.result(0)}};
  const float* const source = c.source.data();
  const Int CELLS = c.is_depthwise ? Lookahead::CELLS : 128;
  const Int outputs = c.result[4], weights = c.taps * c.depth * outputs;
  // Small weights have too few blocks to go round, so the cells are shared out too.
  const Boxes boxes(c.result, clamp(min((1 << 19) / weights, c.uses() / 1024), 1, 64));
  const Sums sums(call, c.weights.data(), weights, boxes.count());
  const Int slab = min(c.depth, 16 * parts(c.depth, 16 * parts(c.taps * c.depth, ROWS)));
  const Int slabs = parts(c.depth, slab), size = c.taps * slab * PANEL;
  const Int blocks =
      clamp(parts(c.jobs, sums.shares * slabs), parts(c.strips, max(TOTALS / size, 1)), c.strips);
  // Cells that are a power of 2 apart share few sets of the cache. Many strips make a copy worth its cost.
  const bool copies = c.groups == 1 && c.depth % 128 == 0 && c.strips >= 4 * blocks;
  const Int pitch = copies ? 16 * (parts(c.taps * slab, 16) | 1) : 0;
  const Int memory = CELLS * pitch + Lists::size(c.taps * slab, CELLS + AHEAD) + CELLS * (PANEL + 2) +
                     parts(c.strips, blocks) * size;
  call.each(sums.shares * slabs * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    Lists lists = Lists::take(scratch, c.taps * slab, CELLS + AHEAD);
    memset(lists.terms, 0, (CELLS + AHEAD) * sizeof(Term));
    Int* const cells = reinterpret_cast<Int*>(scratch.take(2 * CELLS));
    float *const copied = scratch.take(CELLS * pitch), *const panel = scratch.take(CELLS * PANEL), *const totals = scratch.next;
    const auto block = c.block(job % blocks, blocks);
    const Int share = job / blocks / slabs, k = job / blocks % slabs * slab;
    const Int deep = min(slab, c.depth - k);
    memset(totals, 0, 4 * block.count * size);
    c.each_region(boxes[share], c.source_layout, [&](const Region& region) INLINED {
      Lookahead lookahead(c, region, blocks);
      lists.height = 0;
      region.each_tap([&](Int offset, Int tap) INLINED {
        for (Int i = 0; i < deep; i++, lists.height++) {
          lists.rows[lists.height] = copies ? lists.height : offset + k + i;
          lists.places[lists.height] = (tap * deep + i) * PANEL;
        }
      });
      for (Int first = 0, end = region.cells(); first < end && lists.height; first += lists.length) {
        lists.length = parts(end - first, parts(end - first, CELLS));
        region.each_cell(first, lists.length, [&](Int i, Int from, Int to) INLINED {
          lists.terms[i] = {copies ? i * pitch : from, i * PANEL}, cells[i] = to;
          if (!copies) return;
          float* row = copied + i * pitch;
          region.each_tap([&](Int offset, Int) INLINED { copy(source + from + offset + k, deep, row), row += deep; });
        });
        lookahead.move_to(region, first + lists.length);
        block.each([&](Int s, Strip strip) INLINED {
          lookahead.fetch(s, block.count);
          gather(c.result, c.first_written(strip), cells, lists.length, panel);
          (c.is_depthwise ? by_lanes : copies ? by_panel<1> : by_panel<1, AHEAD>)(lists, copies ? copied : source + c.first_read(strip), panel, totals + s * size,
                      padded(strip.columns), nullptr);
        });
      }
    });
    for (Int tap = 0; tap < c.taps; tap++) {
      for (Int i = 0; i < deep; i++) {
        float* row = sums.share(share) + (tap * c.depth + k + i) * outputs;
        block.each([&](Int s, Strip strip) INLINED {
          copy(totals + s * size + (tap * deep + i) * PANEL, strip.columns,
               row + c.first_written(strip));
        });
      }
    }
  });
  sums.finish(call);
}
