// Matrix products, whose factors are read as they are stored.
#pragma once

#include "blocks.h"
#include "call.h"

namespace products {

constexpr Int MOST_PANELS = 1024 / PANEL, FEW_ROWS = 4;

// A job is one block of a result, and one share of the depth. The blocks do not affect rounding,
// and the shares depend only on the shapes. A weight's gradient is small and deep, so it needs the
// shares to use several threads.
template <class T, class R>
void in_blocks(Call& call) {
  constexpr Int MOST_ROWS = Blocking<T>::MOST_ROWS;
  const Array a = call.operand(0), b = call.operand(1), result = call.result(0);
  const bool turns_left = call.setting(0), turns_right = call.setting(1);
  const Int count = call.setting(2), rows = result.rows() / count, columns = result.last();
  const Int size = rows * columns;
  const Int depth = turns_left ? a.rows() / count : a.last(), panels = parts(columns, PANEL);
  const Int shares = sizeof(R) == 4 ? clamp(min(depth / 768, (1 << 20) / size) / count, 1, 32) : 1;
  const Sums sums(call, result.data(), count * size, shares);
  const Int threads = call.threads(1.0 * count * size * depth);
  // One job for each thread, so that in a loop the calling thread finds its part of a weight still
  // in its own cache.
  const Int blocks = count * shares > 1 ? parts(2 * threads, count * shares) : threads;
  const bool splits_rows = rows >= MOST_ROWS * blocks || (panels % blocks && rows >= 32 * blocks);
  const Int across = max(splits_rows ? 1 : min(panels, blocks), parts(panels, MOST_PANELS));
  const Int even = min(parts(blocks, across), parts(rows, 24));
  const Int down = even * parts(rows, even * MOST_ROWS);
  const Int height = parts(parts(rows, down), TILE_ROWS) * TILE_ROWS;
  const Blocking<T> blocking(rows, parts(depth, shares), turns_left, turns_right);
  const Int jobs = parts(rows, height) * across * shares;
  const Int room = blocking.room(sizeof(R) == 4 ? 0 : parts(panels, across) * PANEL);
  const auto factor = [&](Array x, Int number, bool turns) {
    const Matrix<const T> stored{x.data<T>() + number * (x.rows() / count) * x.last(), x.last()};
    return turns ? stored.transposed() : stored;
  };
  call.each(count * jobs, threads, room, [&](Int job, Scratch scratch) {
    const Int number = job / jobs, share = job % shares, part = job / shares % across;
    const Int top = job % jobs / shares / across * height, first = panels * part / across * PANEL;
    const Int end = min(panels * (part + 1) / across * PANEL, columns);
    const Int start = (depth * share / shares) & ~1;  // Even, so that no pair is split.
    const Int stop = share + 1 < shares ? (depth * (share + 1) / shares) & ~1 : depth;
    const float* bias = share ? nullptr : call.operand(2).data();
    const Matrix<R> target{(R*)sums.share(share) + number * size, columns};
    blocking.multiply(factor(a, number, turns_left).from(top, start),
                      factor(b, number, turns_right).from(start, first), bias ? bias + first : bias,
                      target.from(top, first), min(height, rows - top), stop - start, end - first,
                      scratch.next);
  });
  if (shares > 1) sums.finish(call);
}

// With few rows, the time goes to reading the right factor. So a job reads one contiguous STRETCH
// of it, and prefetches AHEAD bytes ahead.
constexpr Int STRETCH = 1 << 16, AHEAD = 4096;

// The right factor is (columns, depth).
template <int R, class T>
void by_dots(Call& call, const float* left, const T* right, float* result, Int depth, Int columns) {
  const Int width = max(STRETCH / depth, 1);
  call.each(parts(columns, width), call.threads(8.0 * depth * columns), 0, [=](Int job, Scratch) {
    for (Int j = job * width; j < min((job + 1) * width, columns); j++) {
      Vec sums[R] = {};
      along(depth, [&](Int k, Int count) INLINED {
        prefetch(right + j * depth + k, AHEAD);
        const Vec x = load(right + j * depth + k, count);
        UNROLLED for (int i = 0; i < R; i++) sums[i] += load(left + i * depth + k, count) * x;
      });
      UNROLLED for (int i = 0; i < R; i++) result[i * columns + j] = sum(sums[i]);
    }
  });
}

// Adds the products with K rows of the right factor to `total`.
template <int R, int K, class T>
INLINE void add_rows(Matrix<> left, const T* right, float* total, Int columns) {
  Vec x[R][K];
  UNROLLED for (int i = 0; i < R * K; i++) x[i / K][i % K] = splat(*left.at(i / K, i % K));
  along(columns, [&](Int j, Int count) INLINED {
    Vec sums[R];
    UNROLLED for (int i = 0; i < R; i++) sums[i] = load(total + i * columns + j, count);
    UNROLLED for (int k = 0; k < K; k++) {
      prefetch(right + K * j + k * LANES, K * columns * sizeof(T) + AHEAD);
      const Vec row = load(right + k * columns + j, count);
      UNROLLED for (int i = 0; i < R; i++) sums[i] += x[i][k] * row;
    }
    UNROLLED for (int i = 0; i < R; i++) store(total + i * columns + j, sums[i], count);
  });
}

// The right factor is (depth, columns).
template <int R, class T>
void by_rows(Call& call, const float* left, const T* right, float* result, Int depth, Int columns) {
  const Int height = 4 * max(parts(STRETCH, 4 * columns), parts(depth, 4 * 64));
  const Sums sums(call, result, R * columns, parts(depth, height));
  call.each(sums.shares, call.threads(8.0 * depth * columns), 0, [&](Int job, Scratch) {
    float* total = sums.share(job);
    memset(total, 0, 4 * R * columns);
    Int k = job * height;
    const Int end = min(k + height, depth);
    for (; k + 4 <= end; k += 4)
      add_rows<R, 4>({left + k, depth}, right + k * columns, total, columns);
    for (; k < end; k++) add_rows<R, 1>({left + k, depth}, right + k * columns, total, columns);
  });
  sums.finish(call);
}

template <class T, int R = FEW_ROWS>
void with_few_rows(Call& call) {
  const Array left = call.operand(0), result = call.result(0);
  if constexpr (R > 1) {
    if (left[0] < R) return with_few_rows<T, R - 1>(call);
  }
  const auto read = call.setting(0) ? by_dots<R, T> : by_rows<R, T>;
  read(call, left.data(), call.operand(1).data<T>(), result.data(), left[1], result[1]);
}

}  // namespace products

// (left, right, a bias or nothing; whether each is transposed, count) -> left * right + bias
//
// Each array is a stack of `count` matrices. The factors are in float32 or bfloat16, and the result
// is in their dtype or in float32.
KERNEL(product) {
  with_type_of(call.operand(0), [&]<class T>(T) {
    const bool is_narrow = call.result(0).buffer.dtype == xla::BFLOAT16;
    is_narrow ? products::in_blocks<T, T>(call) : products::in_blocks<T, float>(call);
  });
}

// (left of up to FEW_ROWS, right in float32 or bfloat16; whether that is transposed) -> the product
KERNEL(short_product) {
  with_type_of(call.operand(1), [&]<class T>(T) { products::with_few_rows<T>(call); });
}
