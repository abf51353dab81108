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

  void run(float scale, float cap) const {
    constexpr int V = R == 4 ? 2 : 4;
    float shares[R];
    multiply();
    for (int i = 0; i < R; i++) shares[i] = weigh(queries[i], scores + i * step, scale, cap);
    Int column = 0;
    for (; column + V * LANES <= value_width; column += V * LANES) gather<V>(column, shares);
    for (; column < value_width; column += LANES) gather<1>(column, shares);
    // As in the reference, a non-finite value makes the query's whole output NaN.
    for (int i = 0; i < R; i++) {
      Vec nans = {};
      along(value_width, [&](Int j, Int n) { nans += load(queries[i].output + j, n) * 0; });
      for (Int j = 0; j < value_width && sum(nans) != 0; j++) queries[i].output[j] = sum(nans);
    }
  }
};

template <int R, class T>
void attend(Call& call) {
  const Array q = call.operand(0), k = call.operand(1), v = call.operand(2);
  const Array places = call.operand(5);
  const float scale = call.operand(6).data()[0], cap = call.operand(6).data()[1];
  const bool is_by_time = call.setting(1);
  const Int batch = q[0], count = q[1], heads = q[2];
  const Int groups = k[1 + is_by_time], length = k[2 - is_by_time];
  const Int shared = heads / groups, blocks = parts(count * shared, R), window = call.setting(0);
  const Int step = padded(length) + LANES;
  const auto place_of = [&](Int example) {
    return Int(places.data<int32_t>()[example % places[0]]);
  };
  double keys = 0;
  for (Int i = 0; i < batch; i++) keys += clamp(place_of(i) + count, 0, length);
  // Reading a number from memory takes as long as several multiplications.
  const Int threads = call.threads(keys * groups * (count * shared + 8) * (k[3] + v[3]));
  call.each(batch * groups * blocks, threads, R * step, [&](Int number, Scratch scratch) {
    const Int cache = number / blocks, example = cache / groups;
    Query queries[R];
    const Int start = is_by_time ? example * length * groups + cache % groups : cache * length;
    Job<R, T> job = {queries,
                     k.data<T>() + start * k[3],
                     v.data<T>() + start * v[3],
                     k[3],
                     v[3],
                     is_by_time ? groups : 1,
                     length,
                     0,
                     scratch.next,
                     step};
    for (int i = 0; i < R; i++) {  // The last block may have the last query more than once.
      const Int row = min(number % blocks * R + i, count * shared - 1), query = row / shared;
      const Int head = cache % groups * shared + row % shared, end = place_of(example) + query + 1;
      const Int index = (example * count + query) * heads + head;
      queries[i] = {q.data() + index * q[3],
                    row_of<float>(call.operand(3), example, head, query),
                    row_of<uint8_t>(call.operand(4), example, head, query),
                    call.result(0).data() + index * v[3],
                    window ? clamp(end - window, 0, length) : 0,
                    clamp(end, 0, length)};
      job.first = min(job.first, queries[i].first);
      job.end = max(job.end, queries[i].end);
    }
    job.run(scale, cap);
  });
}

template <class T>
void attend(Call& call) {
  const Int rows = call.operand(0)[1] * call.operand(0)[2] / call.operand(1)[1 + call.setting(1)];
  rows == 1 ? attend<1, T>(call) : rows == 2 ? attend<2, T>(call) : attend<4, T>(call);
}

}  // namespace caching

// (q, k, v, bias, mask, each example's position or one for all, (scale, cap or 0); window or 0,
// whether k and v are by time) -> the output
//
// q and the output are (batch, queries, heads, width). k and v are (batch, groups, length, width),
// or by time (batch, length, groups, width), in float32 or bfloat16.
KERNEL(attend_to_cache) {
  const bool is_half = call.operand(1).buffer.dtype == xla::BFLOAT16;
  is_half ? caching::attend<BFloat16>(call) : caching::attend<float>(call);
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
