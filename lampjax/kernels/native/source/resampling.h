// Resizing images (N, H, W, C), and its transpose: each new row is a weighted sum of some old rows,
// and each new column of some old columns. A volume comes as one tall image.
#pragma once

#include "call.h"

namespace resampling {

// Output i is the sum over t, from starts[i] to starts[i + 1], of weights[t] * old[places[t]].
struct Taps {
  const int32_t *starts, *places;
  const float* weights;
  Int count;

  Taps(const Call& call, int operand)
      : starts(call.operand(operand).data<int32_t>()),
        places(call.operand(operand + 1).data<int32_t>()),
        weights(call.operand(operand + 2).data()),
        count(call.operand(operand)[0] - 1) {}

  // Computes output i, where each input and output has `width` values. It may load whole vectors up
  // to `readable` values, and store whole vectors up to `writable` values.
  template <class T, class U>
  INLINE void blend(Int i, const T* old, Int width, Int readable, U* to, Int writable) const {
    const Int first = starts[i], taps = starts[i + 1] - first;
    const auto each_vector = [&](auto sum) INLINED {
      along(width, [&](Int j, Int lanes) INLINED {
        const bool is_whole = lanes == LANES;
        store(to + j, sum(j, is_whole ? LANES : readable - j), is_whole ? LANES : writable - j);
      });
    };
    // The usual numbers of taps stay in registers.
    const auto with = [&]<int N>() INLINED {
      const T* from[N];
      Vec shares[N];
      UNROLLED for (int t = 0; t < N; t++) {
        from[t] = old + places[first + t] * width, shares[t] = splat(weights[first + t]);
      }
      each_vector([&](Int j, Int lanes) INLINED {
        Vec total = shares[0] * load(from[0] + j, lanes);
        UNROLLED for (int t = 1; t < N; t++) total += shares[t] * load(from[t] + j, lanes);
        return total;
      });
    };
    if (taps == 1) return with.template operator()<1>();
    if (taps == 2) return with.template operator()<2>();
    if (taps == 4) return with.template operator()<4>();
    each_vector([&](Int j, Int lanes) INLINED {
      Vec total = {};
      for (Int t = first; t < first + taps; t++) {
        total += weights[t] * load(old + places[t] * width + j, lanes);
      }
      return total;
    });
  }
};

}  // namespace resampling

// (source, the rows' taps, the columns' taps; the source's height and width, whether each
// new cell is a copy of one old cell) -> result
KERNEL(resample) {
  using namespace resampling;
  const Array source = call.operand(0), result = call.result(0);
  const Taps rows(call, 1), columns(call, 4);
  const Int channels = source.last(), height = call.setting(0);
  const Int old_row = call.setting(1) * channels, new_row = columns.count * channels;
  const Int count = result.rows() / columns.count, length = parts(1 << 15, old_row + new_row);
  const Int threads = call.threads(8.0 * count * (old_row + columns.count * padded(channels)));
  const bool copies = call.setting(2);
  with_type_of(source, [&]<class T>(T) {
    const T* const from = source.data<T>();
    T* const to = result.data<T>();
    call.each(parts(count, length), threads, old_row + 2 * LANES, [=](Int job, Scratch scratch) {
      float* const row = scratch.next;
      store(row + old_row, Vec{});
      for (Int i = job * length; i < min((job + 1) * length, count); i++) {
        const T* image = from + i / rows.count * height * old_row;
        if (copies) {
          const T* cells = image + rows.places[i % rows.count] * old_row;
          for (Int x = 0; x < columns.count; x++) {
            memcpy(to + i * new_row + x * channels, cells + columns.places[x] * channels,
                   channels * sizeof(T));
          }
          continue;
        }
        if (rows.starts[i % rows.count] == rows.starts[i % rows.count + 1]) {
          memset(to + i * new_row, 0, new_row * sizeof(T));  // The gradient of a skipped row.
          continue;
        }
        rows.blend(i % rows.count, image, old_row, old_row, row, INT64_MAX);
        // A cell's last vector runs on into the next cell, which then overwrites it.
        for (Int x = 0; x < columns.count; x++) {
          columns.blend(x, row, channels, INT64_MAX, to + i * new_row + x * channels,
                        new_row - x * channels);
        }
      }
    });
  });
}
