// Matrix products. The right factor is read as it is stored: transposed or not, in either dtype.
#pragma once

#include "call.h"
#include "tiles.h"

namespace products {

constexpr Int DEPTH = 160, MOST_ROWS = 384, MOST_PANELS = 512 / PANEL, FEW_ROWS = 4;

// A job is a block of the result, so how it is cut changes no sum.
template <class T>
void in_blocks(Call& call, Matrix<> left, Matrix<const T> right, Matrix<float> result, Int rows,
               Int depth, Int columns) {
  const Int threads = call.threads(1.0 * rows * depth * columns), panels = parts(columns, PANEL);
  Int down = parts(rows, MOST_ROWS), across = parts(panels, MOST_PANELS);
  while (threads > 1 && down * across < 4 * threads) {
    // Each block of rows packs the right factor again, and each of columns reads the left again.
    const bool splits_columns = across < panels && (columns / across >= rows / down / 2);
    if (!splits_columns && rows / down < (down * across < threads ? 24 : 128)) break;
    splits_columns ? across = min(2 * across, panels) : down *= 2;
  }
  const Int height = parts(parts(rows, down), TILE_ROWS) * TILE_ROWS, step = padded(height) | LANES;
  const Int slab = parts(depth, parts(depth, DEPTH));
  const Int size = slab * PANEL + (left.across == 1 ? 0 : slab * step);
  call.each(parts(rows, height) * across, threads, size, [&](Int job, Scratch scratch) {
    const Int top = job / across * height, tall = min(height, rows - top), part = job % across;
    const Int first = panels * part / across * PANEL;
    const Int end = min(panels * (part + 1) / across * PANEL, columns);
    float *panel = scratch.take(slab * PANEL), *copy = scratch.next;
    for (Int k = 0; k < depth; k += slab) {
      const Int deep = min(slab, depth - k);
      Matrix<> block = left.from(top, k);
      if (left.across != 1) {  // Its columns lie far apart, and would fall in few sets of the cache.
        for (Int i = 0; i < deep; i++) memcpy(copy + i * step, block.at(0, i), 4 * tall);
        block = {copy, 1, step};
      }
      for (Int j = first; j < end; j += PANEL) {
        pack(right.from(k, j), deep, min(PANEL, end - j), panel);
        multiply(block, panel, result.from(top, j), tall, deep, min(PANEL, end - j), k > 0);
      }
    }
  });
}

// With few rows, the time goes to reading the right factor, so each job reads one stretch of it.
constexpr Int STRETCH = 1 << 16, AHEAD = 2048;

template <int R, class T>
void by_dots(Call& call, const float* left, const T* right, float* result, Int depth, Int columns) {
  const Int width = max(STRETCH / depth, 1);
  call.each(parts(columns, width), call.threads(8.0 * depth * columns), 0, [&](Int job, Scratch) {
    for (Int j = job * width; j < min((job + 1) * width, columns); j++) {
      Vec sums[R] = {};
      for (Int k = 0; k < depth; k += LANES) {
        __builtin_prefetch((const void*)((uintptr_t)(right + j * depth + k) + 2 * AHEAD));
        const Vec x = load(right + j * depth + k, depth - k);
        UNROLLED for (int i = 0; i < R; i++) sums[i] += load(left + i * depth + k, depth - k) * x;
      }
      UNROLLED for (int i = 0; i < R; i++) result[i * columns + j] = sum(sums[i]);
    }
  });
}

template <int R, class T>
void by_rows(Call& call, const float* left, const T* right, float* result, Int depth, Int columns) {
  constexpr Int AT_ONCE = 4;
  const Int height = parts(max(STRETCH / columns, parts(depth, 64)) + 1, AT_ONCE) * AT_ONCE;
  const Sums sums(call, result, R * columns, parts(depth, height));
  call.each(sums.shares, call.threads(8.0 * depth * columns), 0, [&](Int job, Scratch) {
    float* share = sums.share(job);
    memset(share, 0, 4 * R * columns);
    const auto add = [&]<int K>(Int k) {
      Vec x[R][K];
      UNROLLED for (int i = 0; i < R * K; i++) x[i / K][i % K] = splat(left[i / K * depth + k + i % K]);
      for (Int j = 0; j < columns; j += LANES) {
        Vec rows[K];
        UNROLLED for (int n = 0; n < K; n++) {
          __builtin_prefetch((const void*)((uintptr_t)(right + (k + n) * columns + j) + K * columns * sizeof(T)));
          rows[n] = load(right + (k + n) * columns + j, columns - j);
        }
        UNROLLED for (int i = 0; i < R; i++) {
          Vec total = load(share + i * columns + j, columns - j);
          UNROLLED for (int n = 0; n < K; n++) total += x[i][n] * rows[n];
          store(share + i * columns + j, total, columns - j);
        }
      }
    };
    Int k = job * height;
    const Int end = min(k + height, depth);
    for (; k + AT_ONCE <= end; k += AT_ONCE) add.template operator()<AT_ONCE>(k);
    for (; k < end; k++) add.template operator()<1>(k);
  });
  sums.finish(call);
}

template <class T, int R = FEW_ROWS>
void compute(Call& call) {
  const Array a = call.operand(0), b = call.operand(1), result = call.result(0);
  const bool turns_left = call.setting(0), turns_right = call.setting(1);
  const Int rows = result[0], depth = a[!turns_left], columns = result[1];
  if constexpr (R > 1) {
    if (rows < R) return compute<T, R - 1>(call);
  }
  if (rows == R && !turns_left) {
    const auto stream = turns_right ? by_dots<R, T> : by_rows<R, T>;
    return stream(call, a.data(), b.data<T>(), result.data(), depth, columns);
  }
  const Matrix<> left{a.data(), a[1]};
  const Matrix<const T> right{b.data<T>(), b[1]};
  in_blocks(call, turns_left ? left.transposed() : left, turns_right ? right.transposed() : right,
            {result.data(), columns}, rows, depth, columns);
}

}  // namespace products

// (left, right; whether each is transposed) -> their product
KERNEL(product) {
  const bool is_half = call.operand(1).buffer.dtype == xla::BFLOAT16;
  is_half ? products::compute<BFloat16>(call) : products::compute<float>(call);
}
