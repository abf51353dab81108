// Attention for one panel of queries and one block of keys at a time, with an online softmax. It
// masks as reference/attention.py does.
//
// Scores are held as (keys, queries). So the softmax needs no sums across lanes, and the keys and
// values are left factors, which need no packing. Scores are scaled by log2(e), to use powers of 2.
#pragma once

#include "call.h"
#include "tiles.h"

namespace attending {

constexpr Int KEYS = 64;

// The keys from `first` up to `end`.
struct Range {
  Int first, end;
};

// Up to PANEL queries of one head.
struct Queries {
  Int example, head, first, count;
  // Given the segments and the mask, no query here sees a key outside `any`, and every query sees
  // the keys inside `all`.
  Range any, all;
};

struct Attention {
  Array q, k, v, mask, bias;
  const uint32_t *seeds, *salts, *threshold;
  // For a packed row, the Range of each query's text, as (2, batch, queries). Padding has none.
  const int32_t* texts;
  float scale;
  // `place` is the position of the first query among the keys. A window of 0 means no window.
  Int place, causal, window, hides_nans;
  Int batch = q[0], queries = q[1], heads = q[2], width = q[3];
  Int keys = k[1], groups = k[2], value_width = v[3], blocks = parts(queries, PANEL);

  explicit Attention(const Call& call)
      : q(call.operand(0)),
        k(call.operand(1)),
        v(call.operand(2)),
        mask(call.operand(3)),
        bias(call.operand(10)),
        seeds(call.operand(4).data<uint32_t>()),
        salts(call.operand(5).data<uint32_t>()),
        threshold(call.operand(6).data<uint32_t>()),
        texts(call.operand(9).data<int32_t>()),
        scale(*call.operand(7).data()),
        place(*call.operand(8).data<int32_t>()),
        causal(call.setting(0)),
        window(call.setting(1)),
        hides_nans(call.setting(2)) {}

  double work() const { return 1.0 * batch * heads * queries * keys * (width + value_width); }

  Queries block(Int example, Int head, Int number) const {
    const Int first = number * PANEL;
    Queries of = {example, head, first, min(PANEL, queries - first), {0, keys}, {0, keys}};
    if (texts) narrow_by_texts(of);
    if (mask.data()) narrow_by_mask(of);
    return of;
  }

  void narrow_by_mask(Queries& of) const {
    if (mask[2] > 1) return void(of.all = {});
    const uint8_t* seen = part<uint8_t>(mask, of).data;
    while (of.any.first < of.any.end && !seen[of.any.first]) of.any.first++;
    while (of.any.first < of.any.end && !seen[of.any.end - 1]) of.any.end--;
    Int gap = of.all.first = max(of.all.first, of.any.first);
    while (gap < of.all.end && seen[gap]) gap++;
    of.all.end = min(of.all.end, gap);
  }

  void narrow_by_texts(Queries& of) const {
    of.any = {keys, 0};
    for (Int i = 0; i < of.count; i++) {
      const Range own = {text_firsts(of)[i], text_ends(of)[i]};
      if (own.first < own.end) of.any = {min(of.any.first, own.first), max(of.any.end, own.end)};
      of.all = {max(of.all.first, own.first), min(of.all.end, own.end)};
    }
  }

  const int32_t* text_firsts(Queries of) const { return texts + of.example * queries + of.first; }
  const int32_t* text_ends(Queries of) const { return text_firsts(of) + batch * queries; }

  // One head's matrix (time, width) within x (batch, time, heads, width).
  static Matrix<float> head_of(Array x, Int example, Int head) {
    return {x.data() + (example * x[1] * x[2] + head) * x[3], x[2] * x[3]};
  }
  Matrix<float> rows(Array x, Queries of) const {
    return head_of(x, of.example, of.head).from(of.first);
  }
  Matrix<float> group(Array x, Queries of) const {
    return head_of(x, of.example, of.head / (heads / groups));
  }

  // These queries' rows of x (batch, heads, queries, keys), whose first three axes may be
  // broadcast.
  template <class T = float>
  Matrix<T> part(Array x, Queries of) const {
    const Int head = of.example % x[0] * x[1] + of.head % x[1];
    return {x.data<T>() + (head * x[2] + of.first % x[2]) * keys, x[2] > 1 ? keys : 0};
  }

  // The offset of these queries in an array (batch, heads, queries).
  Int index(Queries of) const { return (of.example * heads + of.head) * queries + of.first; }

  Int first_key(Queries of) const {
    return window ? clamp(place + of.first - window + 1, of.any.first, keys) : of.any.first;
  }
  Int end_key(Queries of) const {
    return causal ? clamp(place + of.first + of.count, 0, of.any.end) : of.any.end;
  }

  bool hides_some(Queries of, Int key, Int count) const {
    return key < of.all.first || key + count > of.all.end ||
           (causal && key + count - 1 > place + of.first) ||
           (window && key <= place + of.first + of.count - 1 - window);
  }

  // Packs the queries as (width, queries), multiplied by the scale and by log2(e).
  void pack_queries(Queries of, float* panel) const {
    const Matrix<> x = rows(q, of);
    by_columns(x.data, x.down, of.count, width,
               [&](Int i, Int j, Vec y) { store(panel + i * PANEL + j, y * (scale * LOG2_E)); });
  }

  // Computes the scores (count, queries) of `count` keys, from `key` on.
  void score(Queries of, Int key, Int count, const float* queries, float* scores) const {
    multiply(group(k, of).from(key), queries, {scores, PANEL}, count, width, padded(of.count),
             false);
    if (!bias.data()) return;
    const Matrix<> own = part(bias, of);
    by_columns(own.at(0, key), own.down, of.count, count, [&](Int i, Int j, Vec x) {
      // The lowest float, which often stands for a mask, must not overflow.
      const Vec term = x == -INFINITE ? x : at_least(x * LOG2_E, splat(LOWEST));
      store(scores + i * PANEL + j, load(scores + i * PANEL + j) + term);
    });
  }

  // Sets the hidden scores of `count` keys to -infinity.
  void hide(Queries of, Int key, Int count, float* scores) const {
    const auto keep = [&](Int i, Int j, Ints seen) {
      store(scores + i * PANEL + j, seen ? load(scores + i * PANEL + j) : splat(-INFINITE));
    };
    if (mask.data()) {
      const Matrix<uint8_t> seen = part<uint8_t>(mask, of);
      by_columns(seen.at(0, key), seen.down, of.count, count,
                 [&](Int i, Int j, Vec x) { keep(i, j, x != 0); });
    }
    for (Int j = 0; j < of.count && texts; j += LANES) {
      Ints first = {}, end = {};
      memcpy(&first, text_firsts(of) + j, 4 * min(LANES, of.count - j));
      memcpy(&end, text_ends(of) + j, 4 * min(LANES, of.count - j));
      for (Int i = 0; i < count; i++) keep(i, j, (first <= int(key + i)) & (end > int(key + i)));
    }
    for (Int i = 0; i < count && (causal || window); i++) {
      const Int own = key + i - place - of.first;  // The query at this key's position.
      const int first = causal ? clamp(own, 0, PANEL) : 0;
      const int end = window ? clamp(own + window, 0, PANEL) : PANEL;
      for (int j = 0; j < of.count; j += LANES) {
        keep(i, j, (lane_numbers() + j >= first) & (lane_numbers() + j < end));
      }
    }
  }
};

// Dropout for a vector of queries, by the hash of reference/dropout.py.
struct Draws {
  Words seed = {}, salt = {};
  const uint32_t* threshold;

  Draws(const Attention& a, Queries of, Int j) : threshold(a.threshold) {
    if (!threshold) return;
    memcpy(&seed, a.seeds + a.index(of) + j, 4 * min(LANES, of.count - j));
    memcpy(&salt, a.salts + a.index(of) + j, 4 * min(LANES, of.count - j));
  }

  template <class T>
  static INLINE T mixed(T x, T salt) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    return ((x ^ x >> 13) + salt) * 0xC2B2AE35u;
  }

  INLINE Vec dropped(Vec x, Int key) const {
    if (!threshold) return x;
    return mixed(mixed<uint32_t>(key, 0) ^ seed, salt) >> 8 >= *threshold ? x : Vec{};
  }
};

// Copies x (count, width) with zeros for non-finite numbers. Calls spoil(row) for rows with any.
template <class Spoil>
Matrix<> finite_copy(Matrix<> x, Int count, Int width, float* copy, Spoil spoil) {
  for (Int i = 0; i < count; i++) {
    Vec nans = {};
    for (Int j = 0; j < width; j += LANES) {
      const Vec y = load(x.at(i) + j, width - j);
      store(copy + i * padded(width) + j, finite(y));
      nans += y * 0;
    }
    if (sum(nans) != 0) spoil(i);
  }
  return {copy, padded(width)};
}

inline void forward(const Attention& a, Queries of, Scratch scratch, const Call& call) {
  const Int lanes = padded(of.count), values = a.value_width;
  float *queries = scratch.take(a.width * PANEL), *sums = scratch.take(values * PANEL);
  float *scores = scratch.take(KEYS * PANEL), *copy = scratch.next;
  Vec tops[TILE_VECTORS], totals[TILE_VECTORS] = {};
  for (Vec& top : tops) top = splat(LOWEST);
  a.pack_queries(of, queries);
  memset(sums, 0, 4 * values * PANEL);
  for (Int key = a.first_key(of), end = a.end_key(of); key < end; key += KEYS) {
    const Int count = min(KEYS, end - key);
    Matrix<> v = a.group(a.v, of).from(key);
    a.score(of, key, count, queries, scores);
    if (a.hides_some(of, key, count)) {
      // Zero times NaN is NaN. So a value's NaN is moved to its score, which can be masked.
      v = finite_copy(v, count, values, copy, [&](Int i) {
        for (Int j = 0; j < lanes; j++) scores[i * PANEL + j] = __builtin_nanf("");
      });
      a.hide(of, key, count, scores);
    }
    for (Int j = 0; j < lanes; j += LANES) {
      const Draws draws(a, of, j);
      Vec top = tops[j / LANES], total = {};
      for (Int i = 0; i < count; i++) top = at_least(top, load(scores + i * PANEL + j));
      for (Int i = 0; i < count; i++) {
        const Vec term = power_of_2(load(scores + i * PANEL + j) - top);
        store(scores + i * PANEL + j, draws.dropped(term, key + i));
        total += term;
      }
      const Vec fade = power_of_2(tops[j / LANES] - top);
      for (float* x = sums + j; x < sums + values * PANEL; x += PANEL) store(x, load(x) * fade);
      tops[j / LANES] = top;
      totals[j / LANES] = totals[j / LANES] * fade + total;
    }
    multiply(v.transposed(), scores, {sums, PANEL}, values, count, lanes, true);
  }
  for (Int j = 0; j < lanes; j += LANES) {
    Vec total = totals[j / LANES];
    for (Int i = 0; i < values && a.hides_nans; i++) total += load(sums + i * PANEL + j) * 0;
    const Vec share = total == 0 ? splat(1) : 1 / total;
    for (float* x = sums + j; x < sums + values * PANEL; x += PANEL) store(x, load(x) * share);
    store(call.result(1).data() + a.index(of) + j, tops[j / LANES], of.count - j);
    store(call.result(2).data() + a.index(of) + j, share, of.count - j);
  }
  const Matrix<float> output = a.rows(call.result(0), of);
  by_columns(sums, PANEL, values, of.count,
             [&](Int i, Int j, Vec x) { store(output.at(i, j), x, values - j); });
}

// Adds the contributions of these queries and of the keys from `first` to `end` to the gradients.
// `keys` is a finite copy of those keys.
inline void backward(const Attention& a, Queries of, Int first, Int end, Matrix<> keys,
                     Scratch scratch, const Call& call) {
  const Int start = max(first, a.first_key(of)), lanes = padded(of.count);
  if (start >= (end = min(end, a.end_key(of)))) return;
  const Int width = a.width, values = a.value_width;
  const Matrix<> output = a.rows(call.operand(11), of), given = a.rows(call.operand(14), of);
  const float *tops = call.operand(12).data() + a.index(of),
              *shares = call.operand(13).data() + a.index(of);
  float *queries = scratch.take(width * PANEL), *cotangents = scratch.take(values * PANEL);
  float *weights = scratch.take(KEYS * PANEL), *slopes = scratch.take(KEYS * PANEL);
  float *of_queries = scratch.take(width * PANEL), *expected = scratch.take(PANEL);
  const Panels query_rows{scratch.take(Panels::size(PANEL, width)), PANEL, width};
  const Panels cotangent_rows{scratch.next, PANEL, values};

  a.pack_queries(of, queries);
  pack(given.transposed(), values, of.count, cotangents);
  cotangent_rows.fill(given, of.count);
  memset(expected, 0, 4 * PANEL);
  for (Int i = 0; i < of.count; i++) {
    Vec dots = {};
    for (Int j = 0; j < values; j += LANES) {
      dots += load(output.at(i, j), values - j) * load(given.at(i, j), values - j);
    }
    expected[i] = sum(dots);
    for (Int j = 0; j < width; j += LANES) {
      store(query_rows.at(i, j), finite(load(a.rows(a.q, of).at(i, j), width - j)));
    }
  }
  for (Int key = start; key < end; key += KEYS) {
    const Int count = min(KEYS, end - key);
    a.score(of, key, count, queries, weights);
    multiply(a.group(a.v, of).from(key), cotangents, {slopes, PANEL}, count, values, lanes, false);
    if (a.hides_some(of, key, count)) a.hide(of, key, count, weights);
    for (Int j = 0; j < lanes; j += LANES) {
      const Draws draws(a, of, j);
      const Vec top = load(tops + j, of.count - j), share = load(shares + j, of.count - j);
      const Vec mean = load(expected + j);
      for (Int i = 0, at = j; i < count; i++, at += PANEL) {
        const Vec score = load(weights + at), weight = power_of_2(score - top) * share;
        const Vec slope = weight * (draws.dropped(load(slopes + at), key + i) - mean) * a.scale;
        store(weights + at, score == -INFINITE ? Vec{} : draws.dropped(weight, key + i));
        store(slopes + at, score == -INFINITE ? Vec{} : slope);
      }
    }
    if (a.bias.data()) {
      const Matrix<float> of_bias = a.part(call.result(3), of);
      by_columns(slopes, PANEL, count, of.count, [&](Int i, Int j, Vec x) {
        float* total = of_bias.at(i, key + j);
        store(total, load(total, count - j) + x / a.scale, count - j);
      });
    }
    query_rows.after({slopes, PANEL}, a.group(call.result(1), of).from(key), count, of.count, true);
    cotangent_rows.after({weights, PANEL}, a.group(call.result(2), of).from(key), count, of.count,
                         true);
    multiply(keys.from(key - first).transposed(), slopes, {of_queries, PANEL}, width, count, lanes,
             key > start);
  }
  const Matrix<float> total = a.rows(call.result(0), of);
  by_columns(of_queries, PANEL, width, of.count, [&](Int i, Int j, Vec x) {
    store(total.at(i, j), load(total.at(i, j), width - j) + x, width - j);
  });
}

}  // namespace attending

// (q, k, v, mask, seeds, salts, threshold, scale, place, texts, bias; causal, window, whether NaNs
// may be hidden)
// -> (output, each query's top score, 1 / its total). q, k and v are (batch, time, heads, width).
KERNEL(attend) {
  using namespace attending;
  const Attention a(call);
  const Int size = (a.width + a.value_width + KEYS) * PANEL + KEYS * padded(a.value_width);
  const Int jobs = a.batch * a.heads * a.blocks;
  call.each(jobs, call.threads(a.work()), size, [&](Int job, Scratch scratch) {
    // The longest job first.
    const Int head = job / a.blocks, block = a.blocks - 1 - job % a.blocks;
    forward(a, a.block(head / a.heads, head % a.heads, block), scratch, call);
  });
}

// (the operands and the results of `attend`, the output's gradient) -> the gradients of q, k and v
// and, with a bias, of the scores
//
// The scores' gradient is (shares, heads, queries or 1, keys). One job adds up the examples of a
// share, which are those whose numbers are equal modulo `shares`.
//
// The keys are cut into spans, and the queries into the same number of sets. In each round, every
// span is paired with a different set. So no two jobs add to one row, and the sums have a fixed
// order.
KERNEL(attend_backward) {
  using namespace attending;
  const Attention a(call);
  const Int shares = a.bias.data() ? call.result(3)[0] : a.batch;
  const Int wanted = clamp(parts(128, shares * a.groups), 1, parts(a.keys, 1024));
  const Int span = parts(parts(a.keys, wanted), KEYS) * KEYS, spans = parts(a.keys, span);
  const Int shared = a.heads / a.groups, copy = span * padded(a.width);
  const Int size = copy + (2 * a.width + a.value_width + 2 * KEYS + 1) * PANEL +
                   Panels::size(PANEL, a.width) + Panels::size(PANEL, a.value_width);
  const auto clear = [](Matrix<float> x, Int rows, Int width) {
    for (Int i = 0; i < rows; i++) {
      for (Int j = 0; j < width; j += LANES) store(x.at(i, j), Vec{}, width - j);
    }
  };
  for (Int round = 0; round < spans; round++) {
    const Int jobs = shares * a.groups * spans;
    call.each(jobs, call.threads(a.work() / spans), size, [&](Int job, Scratch scratch) {
      const Int share = job / spans / a.groups, head = job / spans % a.groups * shared;
      const Int first = job % spans * span, count = min(span, a.keys - first);
      float* room = scratch.take(copy);
      if (!round && a.bias.data()) {
        const Array of_scores = call.result(3);
        float* own = a.part(of_scores, a.block(share, head, 0)).at(0, first);
        clear({own, a.keys}, shared * of_scores[2], count);
      }
      for (Int example = share; example < a.batch; example += shares) {
        const Queries any = a.block(example, head, 0);
        if (!round) {
          clear(a.group(call.result(1), any).from(first), count, a.width);
          clear(a.group(call.result(2), any).from(first), count, a.value_width);
        }
        const Matrix<> keys =
            finite_copy(a.group(a.k, any).from(first), count, a.width, room, [](Int) {});
        for (Int i = (job + round) % spans; i < shared * a.blocks; i += spans) {
          const Queries of = a.block(example, head + i / a.blocks, i % a.blocks);
          if (!round) clear(a.rows(call.result(0), of), of.count, a.width);
          backward(a, of, first, first + count, keys, scratch, call);
        }
      }
    });
  }
}
