// Convolution with any number of groups, vectorised along a group's output channels. A source in
// bfloat16 is multiplied as pairs. Sums are in float32. regions.h explains the geometry.
#pragma once

#include "regions.h"
#include "terms.h"

namespace convolving {

// Up to a panel of the result's channels, from channel j of a group on.
struct Strip {
  Int group, j, columns;
};

// Consecutive strips, which one job computes.
struct Block {
  Int group, j, count, width;

  // Calls use(i, strip) for each.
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

struct Grouped : Geometry {
  using Geometry::Geometry;

  const bool in_pairs = source.is_half();
  // The values that a tap of a group reads, and the channels that it writes. The values are a
  // cell's channels, or run on into the next cells if the Python has joined a row of taps into one.
  const Int depth = is_turned ? weights[4] / groups : weights[3], width = result[4] / groups;
  const Int strips = groups * parts(width, PANEL);
  // To read and write a cell costs as much as some multiplications.
  const Int threads = call.threads(1.0 * uses() * groups * padded(width) * (taps * depth + 16));
  const Int jobs = threads > 1 ? 4 * threads : 1;

  const char* first_read(Strip strip) const {
    return source.bytes() + strip.group * depth * source.item_size();
  }

  Int first_written(Strip strip) const { return strip.group * width + strip.j; }

  Block block(Int i, Int blocks) const {
    const Int first = strips * i / blocks, panels = parts(width, PANEL);
    return {first / panels, first % panels * PANEL, strips * (i + 1) / blocks - first, width};
  }
};

// The result, or the source's gradient. The cells are the product's rows, and the taps and channels
// are its terms. A job packs the weights of a block of strips, a slab of channels at a time.
struct Forward : Grouped {
  using Grouped::Grouped;

  static constexpr Int PACKED = 48 << 10;
  const Int spread = spread_for(width, [&](Int spread) {
    return depth < spread << in_pairs ? 0 : taps * parts(depth, spread << in_pairs);
  });
  // The channels that one row of a panel stands for.
  const Int stride = spread << in_pairs;
  const Int pitch = padded(min(width, PANEL) * spread);
  // If each weight is used by few cells, the time goes to reading the weights, which is fastest
  // along their rows.
  const Int most = PANEL * (uses() >= 256 ? 768 : is_turned ? 2304 : 192);
  const Int slabs = parts(taps * parts(depth, stride) * pitch, most);
  const Int slab = min(depth, 16 * parts(depth, 16 * slabs));
  // A strip's panel comes after a row for its bias.
  const Int rows = taps * parts(slab, stride), size = PANEL + rows * pitch;

  // One lane's word in a row of a panel, from get(channel of a slab). A partial last row is moved
  // back, so that nothing beyond the channels is read, and has zeros for those that it repeats.
  template <class Get>
  INLINE Vec word(Int row, Int lane, Int deep, Get get) const {
    const auto value = [&](Int i) INLINED {
      const Int channel = min(row * stride, deep - stride) + i;
      return channel < row * stride ? Vec{} : get(channel);
    };
    return in_pairs ? paired(value(2 * lane), value(2 * lane + 1)) : value(lane);
  }

  // Packs the weights of the channels from k on. `room` is scratch for a panel of `deep` rows.
  template <class T>
  APART void pack_slab(const Block& block, Int k, Int deep, float* packed, float* room) const {
    const Int height = parts(deep, stride);
    for (Int tap = 0; tap < taps; tap++) {
      const Matrix<const T> all{weights.array.data<T>() + tap * weights[3] * weights[4],
                                weights[4]};
      const auto fill = [&](Int s, Strip strip, Int row, auto from) INLINED {
        float* to =
            packed + s * size + PANEL + (tap * height + row) * padded(strip.columns * spread);
        along(strip.columns, [&](Int j, Int count) INLINED {
          const auto get = [&](Int i) INLINED {
            if (!is_turned) prefetch(from.at(i) + j, 4 * from.down * sizeof(T));
            return load(from.at(i) + j, count);
          };
          store_spread(to + j * spread, spread, count,
                       [&](Int lane) INLINED { return word(row, lane, deep, get); });
        });
      };
      if (is_turned) {
        block.each([&](Int s, Strip strip) INLINED {
          pack(all.from(strip.j, strip.group * depth + k).transposed(), deep, strip.columns, room);
          for (Int row = 0; row < height; row++) fill(s, strip, row, Matrix<>{room, PANEL});
        });
        continue;
      }
      for (Int row = 0; row < height; row++) {
        block.each([&](Int s, Strip strip)
                       INLINED { fill(s, strip, row, all.from(k, first_written(strip))); });
      }
    }
  }

  // Adds a slab's contribution to a box of the result. `target` points at the result's channel 0.
  void add_slab(const Box& box, const Block& block, Int k, Int deep, Int cells, const float* packed,
                Lists lists, Target target) const {
    const Int height = parts(deep, stride), run = spread == 1 && deep % (4 * stride) == 0 ? 4 : 1;
    Product* const multiply =
        in_pairs ? product_for<true>(spread, run) : product_for<false>(spread, run);
    Lookahead lookahead(*this, box, block.count == strips && deep == depth ? strips : 0);
    lists.lookahead = &lookahead;
    each_region(box, source_layout, [&](const Region& region) INLINED {
      lists.length = 0;
      region.each_tap([&](Int offset, Int tap) INLINED {
        for (Int i = 0; i < height; i += run) {
          const Int channel = min(k + i * stride, depth - stride);
          lists.terms[lists.length++] =
              Term::of(offset + channel * source.item_size(), tap * height + i);
        }
      });
      for (Int first = 0, end = region.cells(); first < end; first += lists.height) {
        lists.height = end - first < cells + TILE_ROWS ? end - first : cells;
        region.each_cell(first, lists.height, [&](Int i, Int from, Int to) INLINED {
          lists.rows[i] = from, lists.places[i] = to;
        });

        block.each([&](Int s, Strip strip) INLINED {
          const Int j = first_written(strip);
          multiply(lists, first_read(strip), packed + s * size + PANEL,
                   {k ? nullptr : packed + s * size, target.sums ? target.sums + j : nullptr,
                    target.rounded ? target.rounded + j : nullptr, strip.columns});
        });
      }
    });
  }
};

// The weights' gradient. The taps and channels are the product's rows, and the cells are its terms.
// A job keeps the totals of a block of strips, for one slab of channels.
struct Backward : Grouped {
  using Grouped::Grouped;

  static constexpr Int AHEAD = 6, TOTALS = 32 << 10, ROWS = 288;
  const Int spread =
      spread_for(width, [&](Int spread) { return depth % spread ? 0 : 128 / spread; });
  const Int slab = min(depth, 16 * parts(depth, 16 * parts(taps * depth, ROWS)));
  const Int pitch = padded(min(width, PANEL) * spread), size = taps * slab / spread * pitch;
  // How many terms are taken at a time.
  const Int length = 128;
  // The distance between the rows of a copy of the source.
  const Int copy_pitch = 16 * (parts(taps * slab + LANES, 16) | 1);

  // Copies what each cell reads into a row, or each pair of cells into a row of pairs. The taps
  // come as `runs` of neighbouring values: an offset in bytes, and a length.
  template <class T>
  APART void copy_source(const char* from, const Int* cells, Int count, const Term* runs,
                         const Term* end, float* copied) const {
    for (Int i = 0; i < count; i += 4 / sizeof(T), copied += copy_pitch) {
      const char *const first = from + cells[i], *const second =
                                                     i + 1 < count ? from + cells[i + 1] : nullptr;
      float* to = copied;
      for (const Term* run = runs; run < end; run++) {
        const auto [offset, values] = *run;
        const auto at = [=](const char* cell) { return reinterpret_cast<const T*>(cell + offset); };
        along(values, [&](Int j, Int lanes) INLINED {
          store(to + j,
                words_of(sizeof(T) == 2, at(first), second ? at(second) : nullptr, j, lanes));
        });
        to += values;
      }
    }
  }

  Product* product(bool copies) const {
    if (!copies && spread < 4)
      return spread == 1 ? Form<false, 1, 1, AHEAD>::multiply : Form<false, 2, 1, AHEAD>::multiply;
    return in_pairs ? product_for<true>(spread, 1) : product_for<false>(spread, 1);
  }

  // Moves the totals of the channels from k on to their places among the weights.
  void unpack(const Block& block, Int k, Int deep, const float* totals, float* gradient) const {
    for (Int tap = 0; tap < taps; tap++) {
      for (Int i = 0; i < deep; i++) {
        const float* row = totals + (tap * deep + i) / spread * pitch + i % spread;
        block.each([&](Int s, Strip strip) INLINED {
          float* to = gradient + (tap * depth + k + i) * result[4] + first_written(strip);
          if (spread == 1) return void(memcpy(to, row + s * size, 4 * strip.columns));
          for (Int j = 0; j < strip.columns; j++) to[j] = row[s * size + j * spread];
        });
      }
    }
  }
};

}  // namespace convolving

// (source, three axes' segments, weights, bias; the geometry) -> result
KERNEL(convolve) {
  using namespace convolving;
  const Forward c(call, call.result(0), call.operand(4));
  const float* const bias = call.operand(5).data();
  // A result in bfloat16 is rounded once, after the last slab.
  const Memory unrounded(c.result.is_half() && c.slab < c.depth ? c.result.size() : 0);
  if (!call.has(unrounded)) return;
  float* const sums = !c.result.is_half() ? c.result.array.data()
                      : c.slab < c.depth  ? unrounded.floats
                                          : nullptr;
  BFloat16* const rounded = c.result.is_half() ? c.result.array.data<BFloat16>() : nullptr;
  // Each job packs its weights, so it gets many cells, unless threads would then be idle.
  const Int uses = c.uses(), least = parts(c.strips, max(c.PACKED / c.size, 1));
  const Boxes boxes(c.result, max(clamp(parts(c.jobs, least), parts(uses, 2048), parts(uses, 256)),
                                  min(parts(c.threads, c.strips), parts(uses, 24))));
  const Int blocks = clamp(parts(c.jobs, boxes.count()), least, c.strips);
  const Int cells = c.groups > 1 ? 24 : c.rows > 64 ? 48 : 96;
  const Int memory =
      Lists::size(cells + TILE_ROWS, c.rows) + c.slab * PANEL + parts(c.strips, blocks) * c.size;
  call.each(boxes.count() * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    const Lists lists = Lists::take(scratch, cells + TILE_ROWS, c.rows);
    float *const room = scratch.take(c.slab * PANEL), *const packed = scratch.next;
    const Block block = c.block(job % blocks, blocks);
    block.each([&](Int s, Strip strip) {
      memset(packed + s * c.size, 0, 4 * PANEL);
      if (bias) memcpy(packed + s * c.size, bias + c.first_written(strip), 4 * strip.columns);
    });
    for (Int k = 0; k < c.depth; k += c.slab) {
      const Int deep = min(c.slab, c.depth - k);
      with_type_of(c.weights.array,
                   [&]<class T>(T) { c.pack_slab<T>(block, k, deep, packed, room); });
      c.add_slab(boxes[job / blocks], block, k, deep, cells, packed, lists,
                 {nullptr, sums, k + deep == c.depth ? rounded : nullptr, 0});
    }
  });
}

// (source, three axes' segments, the result's gradient; the geometry) -> the weights' gradient
KERNEL(convolve_backward) {
  using namespace convolving;
  const Backward c(call, call.operand(4), call.result(0));
  // Small weights have too few blocks for all the threads, so the cells are split among jobs too.
  const Boxes boxes(c.result, clamp(min((1 << 19) / c.weights.size(), c.uses() / 1024), 1, 64));
  const Sums sums(call, c.weights.array.data(), c.weights.size(), boxes.count());
  const Int slabs = parts(c.depth, c.slab), most = c.length << c.in_pairs;
  const Int blocks = clamp(parts(c.jobs, sums.shares * slabs),
                           parts(c.strips, max(c.TOTALS / c.size, 1)), c.strips);
  // Cells that are a power of 2 apart collide in the cache. With many strips, a copy pays off.
  const bool copies = c.in_pairs || (c.groups == 1 && c.depth % 128 == 0 && c.width >= 256);
  const Int memory = Lists::size(c.taps * c.slab, c.length + c.AHEAD) + Lists::size(most, c.taps) +
                     c.length * (c.pitch + copies * c.copy_pitch) +
                     parts(c.strips, blocks) * c.size;
  Product* const multiply = c.product(copies);
  call.each(sums.shares * slabs * blocks, c.threads, memory, [&](Int job, Scratch scratch) {
    Lists lists = Lists::take(scratch, c.taps * c.slab, c.length + c.AHEAD);
    // The cells' offsets in the source and in the result, and the runs of the source.
    Lists cells = Lists::take(scratch, most, c.taps);
    float* const copied = scratch.take(c.length * copies * c.copy_pitch);
    float *const panel = scratch.take(c.length * c.pitch), *const totals = scratch.next;
    const Block block = c.block(job % blocks, blocks);
    const Int share = job / blocks / slabs, k = job / blocks % slabs * c.slab;
    const Int deep = min(c.slab, c.depth - k), item = c.source.item_size();
    memset(totals, 0, 4 * block.count * c.size);
    for (Int i = 0; i < c.length + c.AHEAD; i++) lists.terms[i] = Term::of(4 * i * c.copy_pitch, i);
    Lookahead lookahead(c, boxes[share], blocks == 1 && slabs == 1 ? c.strips : 0);
    lists.lookahead = &lookahead;
    c.each_region(boxes[share], c.source_layout, [&](const Region& region) INLINED {
      Term* runs = cells.terms;
      lists.height = 0;
      region.each_tap([&](Int offset, Int tap) INLINED {
        offset += k * item;
        if (runs > cells.terms && runs[-1].left + runs[-1].right * item == offset) {
          runs[-1].right += deep;
        } else {
          *runs++ = {offset, deep};
        }
        for (Int i = 0; i < deep; i += c.spread, lists.height++) {
          lists.rows[lists.height] = copies ? 4 * c.spread * lists.height : offset + i * item;
          lists.places[lists.height] = (tap * deep + i) / c.spread * c.pitch;
        }
      });
      for (Int first = 0, end = region.cells(), count; first < end && lists.height;
           first += count) {
        count = parts(end - first, parts(end - first, most));
        lists.length = parts(count, 1 + c.in_pairs);
        region.each_cell(first, count, [&](Int i, Int from, Int to) INLINED {
          (copies ? cells.rows[i] : lists.terms[i].left) = from, cells.places[i] = to;
        });
        lists.pace = Lookahead::VISIT * count / lists.height;
        block.each([&](Int s, Strip strip) INLINED {
          if (copies && (s == 0 || strip.j == 0)) {
            with_type_of(c.source.array, [&]<class T>(T) {
              c.copy_source<T>(c.first_read(strip), cells.rows, count, cells.terms, runs, copied);
            });
          }
          with_type_of(c.result.array, [&]<class T>(T) {
            gather(c.result.array.data<T>() + c.first_written(strip), cells.places, count,
                   strip.columns, c.in_pairs, c.spread, panel);
          });
          multiply(lists, copies ? reinterpret_cast<char*>(copied) : c.first_read(strip), panel,
                   {nullptr, totals + s * c.size, nullptr, padded(strip.columns * c.spread), true});
        });
      }
    });
    c.unpack(block, k, deep, totals, sums.share(share));
  });
  sums.finish(call);
}
