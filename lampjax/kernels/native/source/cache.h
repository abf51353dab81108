// Causal attention to a cache. It reads the keys and values where they are stored, and only those
// up to the last query, so its time does not depend on the length of the cache. It also serves a
// few queries without a cache.
//
// A job is up to four queries that share their keys.
#pragma once

#include "call.h"

namespace caching {

// A row of an array (batch, heads, queries, keys), whose first three axes may be broadcast.
template <class T>
const T* row_of(Array x, Int example, Int head, Int query) {
  if (!x.data()) return nullptr;
  return x.data<T>() + ((example % x[0] * x[1] + head % x[1]) * x[2] + query % x[2]) * x[3];
}

struct Query {
  const float *vector, *bias;
  const uint8_t* mask;
  float* output;
  // The query may see the keys from `first` up to `end`.
  Int first, end;

  bool sees(Int key) const { return key >= first && key < end && (!mask || mask[key]); }
};

// Lane i of the result is the sum of x[i].
INLINE Vec sums_of(Vec (&x)[LANES]) {
  UNROLLED for (int left = LANES / 2; left; left /= 2) {
    UNROLLED for (int i = 0; i < left; i++) {
      x[i] = low_halves(x[i], x[i + left]) + high_halves(x[i], x[i + left]);
    }
  }
  return x[0];
}

// R queries, and the keys from `first` up to `end` that any of them may see.
template <int R, class T>
struct Job {
  const Query* queries;
  const T *keys, *values;
  Int width, value_width;
  // The distance from one key or value to the next, in rows.
  Int pitch;
  Int first, end;
  // (R, step). Column 0 is the key `first`.
  float* scores;
  Int step;

  void multiply() const {
    constexpr int K = LANES / R;
    for (Int key = first; key < end; key += K) {
      Vec dots[LANES] = {};
      const T* rows[K];
      UNROLLED for (int k = 0; k < K; k++) rows[k] = keys + min(key + k, end - 1) * pitch * width;
      along(width, [&](Int j, Int count) INLINED {
        UNROLLED for (int k = 0; k < K; k++) {
          __builtin_prefetch((const void*)(uintptr_t(rows[k] + j) + 2048));
          const Vec x = load(rows[k] + j, count);
          UNROLLED for (int i = 0; i < R; i++) {
            dots[i * K + k] += load(queries[i].vector + j, count) * x;
          }
        }
      });
      float sums[LANES];
      store(sums, sums_of(dots));
      UNROLLED for (int i = 0; i < R; i++) {
        memcpy(scores + i * step + key - first, sums + i * K, 4 * K);
      }
    }
  }

  // Turns a query's products into its weights, and returns 1 / their sum.
  float weigh(const Query& query, float* x, float scale, float cap) const {
    const Int count = end - first;
    Vec tops = splat(LOWEST), total = {};
    for (Int j = 0; j < count; j += LANES) {
      Vec score = load(x + j, count - j) * scale;
      if (cap) score = cap * tanh(score / cap);
      if (query.bias) score += load(query.bias + first + j, count - j);
      const Ints key = lane_numbers() + int(first + j);
      Ints seen = (key >= int(query.first)) & (key < int(query.end));
      if (query.mask) seen &= load(query.mask + first + j, count - j) != 0;
      store(x + j, score = seen ? score : splat(-INFINITE));
      tops = at_least(tops, score);
    }
    float top = LOWEST;
    for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    for (Int j = 0; j < count; j += LANES) {
      const Vec term = power_of_2((load(x + j) - top) * LOG2_E);
      store(x + j, term);
      total += term;
    }
    const float whole = sum(total);
    return whole == 0 ? 1 : 1 / whole;
  }

  // The weighted sums of V vectors of the values, from `column` on.
  template <int V>
  INLINE void gather(Int column, const float* shares) const {
    const Int count = V > 1 ? LANES : value_width - column;
    Vec sums[R][V] = {};
    // Zero times NaN is NaN, so a masked key must be skipped, and not just given no weight.
    const auto add = [&](Int from, Int to, bool may_hide) INLINED {
      for (Int key = from; key < to; key++) {
        const T* row = values + key * pitch * value_width + column;
        __builtin_prefetch((const void*)(uintptr_t(row) + 2048));
        UNROLLED for (int i = 0; i < R; i++) {
          if (may_hide && !queries[i].sees(key)) continue;
          const float weight = scores[i * step + key - first];
          UNROLLED for (int v = 0; v < V; v++) sums[i][v] += weight * load(row + v * LANES, count);
        }
      }
    };
    Int shared_first = first, shared_end = end;
    for (int i = 0; i < R; i++) {
      shared_first = max(shared_first, queries[i].mask ? end : queries[i].first);
      shared_end = min(shared_end, queries[i].end);
    }
    shared_end = max(shared_first, shared_end);
    add(first, shared_first, true);
    add(shared_first, shared_end, false);
    add(shared_end, end, true);
    UNROLLED for (int i = 0; i < R; i++) {
      UNROLLED for (int v = 0; v < V; v++) {
        store(queries[i].output + column + v * LANES, sums[i][v] * shares[i], count);
      }
    }
  }

  // Writes each query's sum of the values, weighted by its scores, times its share.
  void gather(const float* shares) const {
    constexpr int V = R == 4 ? 2 : 4;
    Int column = 0;
    for (; column + V * LANES <= value_width; column += V * LANES) gather<V>(column, shares);
    for (; column < value_width; column += LANES) gather<1>(column, shares);
  }

  void run(float scale, float cap, bool hides_nans) const {
    float shares[R];
    multiply();
    for (int i = 0; i < R; i++) shares[i] = weigh(queries[i], scores + i * step, scale, cap);
    gather(shares);
    // As in the reference, where keys may be hidden a non-finite value spoils the whole output.
    for (int i = 0; i < R && hides_nans; i++) {
      Vec nans = {};
      along(value_width, [&](Int j, Int n) { nans += load(queries[i].output + j, n) * 0; });
      for (Int j = 0; j < value_width && sum(nans) != 0; j++) queries[i].output[j] = sum(nans);
    }
  }
};

// The operands of a call. A *cache* is the keys and values of one group of one example, and its
// *rows* are the queries that read it.
template <class T>
struct Caches {
  const Call& call;
  const Array q = call.operand(0), k = call.operand(1), v = call.operand(2);
  const float scale = call.operand(6).data()[0], cap = call.operand(6).data()[1];
  const Int window = call.setting(0), is_by_time = call.setting(1);
  const Int batch = q[0], count = q[1], heads = q[2];
  const Int groups = k[1 + is_by_time], length = k[2 - is_by_time];
  const Int shared = heads / groups, rows = count * shared, pitch = is_by_time ? groups : 1;
  const Int step = padded(length) + LANES;

  Int place_of(Int example) const {
    return call.operand(5).template data<int32_t>()[example % call.operand(5)[0]];
  }

  Int threads() const {
    double keys = 0;
    for (Int i = 0; i < batch; i++) keys += clamp(place_of(i) + count, 0, length);
    // Reading a number from memory takes as long as several multiplications.
    return call.threads(keys * groups * (rows + 8) * (k[3] + v[3]));
  }

  // The index of a cache's first key among all the keys.
  Int start(Int cache) const {
    return is_by_time ? cache / groups * length * groups + cache % groups : cache * length;
  }

  // The index of a cache's row among all the queries.
  Int index(Int cache, Int row) const {
    return (cache / groups * count + row / shared) * heads + cache % groups * shared + row % shared;
  }

  Query query(Int cache, Int row, float* output) const {
    const Int example = cache / groups, time = row / shared, head = index(cache, row) % heads;
    const Int end = place_of(example) + time + 1;
    return {q.data() + index(cache, row) * q[3],
            row_of<float>(call.operand(3), example, head, time),
            row_of<uint8_t>(call.operand(4), example, head, time),
            output,
            window ? clamp(end - window, 0, length) : 0,
            clamp(end, 0, length)};
  }

  // A job that multiplies its queries with the rows of `keys`, and adds up the rows of `values`.
  template <int R>
  Job<R, T> job(Int cache, const Query* queries, Array keys, Array values, float* scores) const {
    Int first = length, end = 0;
    for (int i = 0; i < R; i++)
      first = min(first, queries[i].first), end = max(end, queries[i].end);
    const T *of_keys = keys.data<T>() + start(cache) * keys[3],
            *of_values = values.data<T>() + start(cache) * values[3];
    return {queries, of_keys, of_values, keys[3], values[3], pitch, first, end, scores, step};
  }
};

template <int R, class T>
void attend(Call& call, const Caches<T>& c) {
  const Int blocks = parts(c.rows, R);
  call.each(c.batch * c.groups * blocks, c.threads(), R * c.step, [&](Int number, Scratch scratch) {
    const Int cache = number / blocks;
    Query queries[R];
    for (int i = 0; i < R; i++) {  // The last block may have the last query more than once.
      const Int row = min(number % blocks * R + i, c.rows - 1);
      queries[i] = c.query(cache, row, call.result(0).data() + c.index(cache, row) * c.v[3]);
    }
    c.template job<R>(cache, queries, c.k, c.v, scratch.next).run(c.scale, c.cap, call.setting(2));
  });
}

// Writes the gradient of one query. For each key, it also writes the query's weight, and the
// gradient of their product (its slope).
template <class T>
void backward_of_query(const Caches<T>& c, Int cache, Int row, float* weights, float* slopes) {
  Query query = c.query(cache, row, c.call.result(0).data() + c.index(cache, row) * c.q[3]);
  const Job<1, T> forward = c.template job<1>(cache, &query, c.k, c.v, weights + query.first);
  forward.multiply();
  const float share = forward.weigh(query, forward.scores, c.scale, 0);
  // The way back has the same two products, with the roles of the keys and values swapped.
  query.vector = c.call.operand(7).data() + c.index(cache, row) * c.v[3];
  const Job<1, T> back = c.template job<1>(cache, &query, c.v, c.k, slopes + query.first);
  back.multiply();
  float mean = 0;
  for (Int key = 0; key < c.length; key++) {
    const bool is_seen = query.sees(key);
    weights[key] = is_seen ? weights[key] * share : 0;
    mean += is_seen ? weights[key] * slopes[key] : 0;
  }
  for (Int key = 0; key < c.length; key++) {
    slopes[key] = query.sees(key) ? weights[key] * (slopes[key] - mean) * c.scale : 0;
  }
  const float whole = 1;
  back.gather(&whole);
}

// Writes the gradient of a cache's keys or values. That of each is the sum, over the cache's rows,
// of the row's factor times its vector. A factor of 0 adds nothing, even if the vector has a NaN.
template <class T>
void spread(const Caches<T>& c, Int cache, const float* factors, Array vectors, Array to,
            float* room) {
  const Int width = to[3];
  for (Int i = 0; i < c.rows; i++) {
    memcpy(room + i * width, vectors.data() + c.index(cache, i) * width, 4 * width);
  }
  for (Int key = 0; key < c.length; key++) {
    T* row = to.data<T>() + (c.start(cache) + key * c.pitch) * width;
    along(width, [&](Int j, Int count) INLINED {
      Vec total = {};
      for (Int i = 0; i < c.rows; i++) {
        if (const float x = factors[i * c.step + key])
          total += x * load(room + i * width + j, count);
      }
      store(row + j, total, count);
    });
  }
}

template <class T>
void backward(Call& call) {
  const Caches<T> c{call};
  const Int size = c.rows * (2 * c.step + max(c.k[3], c.v[3]));
  call.each(c.batch * c.groups, c.threads(), size, [&](Int cache, Scratch scratch) {
    float *weights = scratch.take(c.rows * c.step), *slopes = scratch.take(c.rows * c.step);
    for (Int i = 0; i < c.rows; i++) {
      backward_of_query(c, cache, i, weights + i * c.step, slopes + i * c.step);
    }
    spread(c, cache, slopes, c.q, call.result(1), scratch.next);
    spread(c, cache, weights, call.operand(7), call.result(2), scratch.next);
  });
}

}  // namespace caching

// (q, k, v, bias, mask, each example's position or one for all, (scale, cap or 0); window or 0,
// whether k and v are by time, whether NaNs may be hidden) -> the output
//
// q and the output are (batch, queries, heads, width). k and v are (batch, groups, length, width),
// or by time (batch, length, groups, width), in float32 or bfloat16.
KERNEL(attend_to_cache) {
  with_type_of(call.operand(1), [&]<class T>(T) {
    using namespace caching;
    const Caches<T> c{call};
    c.rows == 1 ? attend<1>(call, c) : c.rows == 2 ? attend<2>(call, c) : attend<4>(call, c);
  });
}

// (the operands of `attend_to_cache`, the output's gradient; its settings) -> the gradients of q, k
// and v, where there is no cap
KERNEL(attend_to_cache_backward) {
  with_type_of(call.operand(1), [&]<class T>(T) { caching::backward<T>(call); });
}

// (cache, new rows, each example's position or one for all; the sizes below) -> the updated cache
//
// It writes in place if XLA allows. The cache and the rows are (examples, heads, rows, bytes).
KERNEL(write_to_cache) {
  const Array places = call.operand(2);
  const char *cache = call.operand(0).data<char>(), *rows = call.operand(1).data<char>();
  const Int heads = call.setting(1), caches = call.setting(0) * heads;
  const Int length = call.setting(2), count = call.setting(3), bytes = call.setting(4);
  char* result = call.result(0).data<char>();
  if (result != cache) memcpy(result, cache, caches * length * bytes);
  for (Int i = 0; i < caches; i++) {
    const Int place = clamp(places.data<int32_t>()[i / heads % places[0]], 0, length - count);
    memcpy(result + (i * length + place) * bytes, rows + i * count * bytes, count * bytes);
  }
}
