// Products in which each group of consecutive rows has a matrix of its own.
#pragma once

#include "blocks.h"
#include "call.h"

namespace groups {

// A product with up to FEW_ROWS rows reads the matrix in place, without packing it.
constexpr Int MOST_ROWS = Blocking<float>::MOST_ROWS, FEW_ROWS = 4;

struct Span {
  Int group, first, rows;
};

// The rows of each group. Sizes that do not fit into the rows are cut short.
struct Groups {
  const int32_t* sizes;
  Int count, rows;

  // Calls use(span) for each group, until that returns true.
  template <class Use>
  void until(Use use) const {
    for (Int group = 0, first = 0; group < count; group++) {
      const Span span{group, first, clamp(sizes[group], 0, rows - first)};
      if (use(span)) return;
      first += span.rows;
    }
  }

  Span whole(Int group) const {
    Span found{};
    until([&](Span span) { return (found = span).group == group; });
    return found;
  }

  // Each group is cut into pieces of nearly equal height, and an empty one has none.
  Int pieces() const {
    Int total = 0;
    until([&](Span span) { return total += parts(span.rows, MOST_ROWS), false; });
    return total;
  }

  Span piece(Int i) const {
    Span found{};
    until([&](Span span) {
      const Int own = parts(span.rows, MOST_ROWS);
      if (i >= own) return i -= own, false;
      const Int top = span.rows * i / own;
      found = {span.group, span.first + top, span.rows * (i + 1) / own - top};
      return true;
    });
    return found;
  }
};

// result (R, columns) = left (R, depth) * right (depth, columns), whose rows are `step` apart.
template <int R, class T>
void with_few_rows(Matrix<const T> left, const T* right, Int step, Matrix<float> result, Int depth,
                   Int columns) {
  const auto add = [&]<int K>(Int k) INLINED {
    Vec x[R][K];
    UNROLLED for (int i = 0; i < R * K; i++) x[i / K][i % K] =
        splat(widened(*left.at(i / K, k + i % K)));
    along(columns, [&](Int j, Int count) INLINED {
      Vec sums[R];
      UNROLLED for (int i = 0; i < R; i++) sums[i] = k ? load(result.at(i, j), count) : Vec{};
      UNROLLED for (int n = 0; n < K; n++) {
        const T* at = right + (k + n) * step + j;
        prefetch(at, 2 * K * step * sizeof(T));
        const Vec row = load(at, count);
        UNROLLED for (int i = 0; i < R; i++) sums[i] += x[i][n] * row;
      }
      UNROLLED for (int i = 0; i < R; i++) store(result.at(i, j), sums[i], count);
    });
  };
  Int k = 0;
  for (; k + 4 <= depth; k += 4) add.template operator()<4>(k);
  for (; k < depth; k++) add.template operator()<1>(k);
}

// The same for any number of rows, and for a right factor that may be transposed.
template <class T, int R = FEW_ROWS>
void times_matrix(Blocking<T> blocking, Matrix<const T> left, Matrix<const T> right,
                  Matrix<float> result, Int rows, Int depth, Int columns, float* room) {
  if constexpr (R > 0) {
    if (rows == R && right.across == 1) {
      return with_few_rows<R>(left, right.data, right.down, result, depth, columns);
    }
    times_matrix<T, R - 1>(blocking, left, right, result, rows, depth, columns, room);
  } else {
    blocking.multiply(left, right, nullptr, result, rows, depth, columns, room);
  }
}

template <class T>
void products(Call& call) {
  const Array left = call.operand(0), weights = call.operand(1), result = call.result(0);
  const Int depth = left[1], columns = result[1], panels = parts(columns, PANEL);
  const Groups groups{call.operand(2).data<int32_t>(), weights[0], left[0]};
  const Span last = groups.whole(groups.count - 1);
  const Int used = last.first + last.rows, pieces = groups.pieces();
  memset(result.data() + used * columns, 0, 4 * (left[0] - used) * columns);
  if (!pieces) return;
  // Splitting the columns among threads does not affect rounding.
  const Int threads = call.threads((used + 8.0 * pieces) * depth * columns);
  const Int across = threads == 1 ? 1 : min(parts(2 * threads, pieces), panels);
  const Blocking<T> blocking(left[0], depth, false, call.setting(0));
  call.each(pieces * across, threads, blocking.room(), [&](Int job, Scratch scratch) {
    const Span span = groups.piece(job / across);
    const Int first = panels * (job % across) / across * PANEL;
    const Int wide = min(panels * (job % across + 1) / across * PANEL, columns) - first;
    const Matrix<const T> rows{left.data<T>() + span.first * depth, depth};
    const Matrix<float> target{result.data() + span.first * columns + first, columns};
    const Matrix<const T> stored{weights.data<T>() + span.group * depth * columns, weights[2]};
    const Matrix<const T> matrix = call.setting(0) ? stored.transposed() : stored;
    times_matrix(blocking, rows, matrix.from(0, first), target, span.rows, depth, wide,
                 scratch.next);
  });
}

template <class T>
void gradient(Call& call) {
  const Array left = call.operand(0), right = call.operand(1), result = call.result(0);
  const Int inputs = left[1], outputs = right[1], down = parts(inputs, MOST_ROWS);
  const Groups all{call.operand(2).data<int32_t>(), result[0], left[0]};
  const Int threads = call.threads((left[0] + 8.0 * all.count) * inputs * outputs);
  const Blocking<T> blocking(inputs, left[0], true, false);
  call.each(all.count * down, threads, blocking.room(), [&](Int job, Scratch scratch) {
    const Span span = all.whole(job / down);
    const Int top = inputs * (job % down) / down, tall = inputs * (job % down + 1) / down - top;
    const Matrix<float> target{result.data() + (span.group * inputs + top) * outputs, outputs};
    if (!span.rows) return void(memset(target.data, 0, 4 * tall * outputs));
    const Matrix<const T> x{left.data<T>() + span.first * inputs + top, 1, inputs};
    const Matrix<const T> g{right.data<T>() + span.first * outputs, outputs};
    blocking.multiply(x, g, nullptr, target, tall, span.rows, outputs, scratch.next);
  });
}

}  // namespace groups

// (rows, matrices, both in float32 or bfloat16, sizes; whether the matrices are transposed)
// -> products
KERNEL(grouped_product) {
  with_type_of(call.operand(0), [&]<class T>(T) { groups::products<T>(call); });
}

// (rows, the gradient of their products, sizes) -> the gradient of the matrices
KERNEL(grouped_gradient) {
  with_type_of(call.operand(0), [&]<class T>(T) { groups::gradient<T>(call); });
}
