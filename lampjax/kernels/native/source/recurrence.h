// LSTM and GRU, by the formulas of reference/cells.py. A job takes some rows of the batch through
// all the steps, so threads never wait for each other. The exception is a small batch with a large
// weight, where the threads split each step's product.
//
// One buffer may hold the input's share of the gates, then the gates, and then their gradient. So
// each vector in that buffer must be read before it is written.
#pragma once

#include "call.h"
#include "tiles.h"

namespace recurring {

// A vector from each of the blocks of `hidden` that make up a row.
struct Blocks {
  float* row;
  Int hidden, j;

  INLINE Vec operator[](int block) const { return load(row + block * hidden + j, hidden - j); }
  INLINE void set(int block, Vec x) const { store(row + block * hidden + j, x, hidden - j); }
};

// One row of the batch at one step, as offsets into arrays (time, batch, hidden). Arrays of states
// have time + 1 slots: a step reads one slot and writes the next.
struct Place {
  Int row, now, before, after, hidden, j;
  bool is_active;

  INLINE Blocks of(float* array, Int offset = 0) const { return {array + offset, hidden, j}; }
};

struct Layer {
  const bool reverse, is_lstm;
  const uint8_t* const active;
  const Int time, batch, hidden, gates = is_lstm ? 4 : 3, width = gates * hidden;
  // `hs` has every h. `others` has an LSTM's every c, or the state's share of a GRU's candidate.
  float *const hs, *const others;

  Layer(const Call& call, Array mask, Array hs, Array others)
      : reverse(call.setting(0)),
        is_lstm(call.setting(1)),
        active(mask.data<uint8_t>()),
        time(hs[0] - 1),
        batch(hs[1]),
        hidden(hs[2]),
        hs(hs.data()),
        others(others.data()) {}

  Int step(Int number) const { return reverse ? time - 1 - number : number; }
  Int slot(Int t, Int row) const { return (t * batch + row) * hidden; }

  template <class Use>
  INLINE void by_vectors(Int t, Int top, Int rows, Use use) const {
    for (Int row = top; row < top + rows; row++) {
      const bool is_active = !active || active[t * batch + row];
      for (Int j = 0; j < hidden; j += LANES) {
        use(Place{row, slot(t, row), slot(t + reverse, row), slot(t + !reverse, row), hidden, j,
                  is_active});
      }
    }
  }

  // Packs `weight`, then calls body(first row, rows, product, scratch) for parts of the batch.
  // product(left, result, adds) multiplies those rows by the weight, or by its transpose if
  // `turns`. A bfloat16 weight needs HAS_PAIRS, and the rows are then rounded to bfloat16.
  template <class Body>
  void by_rows(Call& call, Array weight, bool turns, Body body) const {
    constexpr Int MOST_ROWS = 48;
    const bool in_pairs = weight.buffer.dtype == xla::BFLOAT16;
    const Int depth = weight[turns], columns = weight[!turns], words = parts(depth, 1 + in_pairs);
    const Int down = turns ? 1 : width, across = turns ? width : 1;
    const Memory packed(Panels::size(words, columns));
    if (!call.has(packed)) return;
    const Panels panels{packed.floats, words, columns};
    const Int threads = call.threads(1.0 * time * batch * hidden * width);
    const Int count = parts(columns, PANEL), sharers = call.threads(8.0 * depth * columns);
    // Calls use(first column, panels) for each of `ranges` ranges of the columns.
    const auto in_ranges = [&](Int ranges, auto use) {
      const auto run = [&](Int i, Scratch) {
        const Int first = count * i / ranges * PANEL, end = count * (i + 1) / ranges * PANEL;
        if (first < end) use(first, Panels{panels.at(0, first), words, min(end, columns) - first});
      };
      ranges > 1 ? call.each(ranges, ranges, 0, run) : run(0, {});
    };
    in_ranges(sharers, [&](Int j, Panels own) {
      if (!in_pairs) return own.fill(Matrix<>{weight.data(), down, across}.from(0, j), depth);
      const Matrix<const BFloat16> narrow{weight.data<BFloat16>(), down, across};
      pack_pairs(narrow.from(0, j), depth, own.columns, own.data, words * PANEL);
    });
    const Int room = padded(depth) / 2 + width;  // For each row.
    const auto run = [&](Int top, Int rows, Int ranges, float* scratch) {
      const Matrix<float> pairs{scratch + rows * width, padded(depth) / 2};
      const auto product = [&](Matrix<> left, Matrix<float> result, bool adds) {
        for (Int i = 0; i < rows && in_pairs; i++) {
          along(depth, [&](Int j, Int count) INLINED {
            store((BFloat16*)pairs.at(i) + j, load(left.at(i) + j, count));
          });
        }
        in_ranges(ranges, [&](Int j, Panels own) {
          in_pairs ? own.after<HAS_PAIRS>(pairs, result.from(0, j), rows, words, adds)
                   : own.after(left, result.from(0, j), rows, words, adds);
        });
      };
      body(top, rows, product, scratch);
    };
    if (hidden > 256 && sharers > 1 && batch < 2 * TILE_ROWS * threads) {
      const Memory scratch(batch * room);
      if (call.has(scratch)) run(0, batch, sharers, scratch.floats);
      return;
    }
    const Int height = parts(batch, threads * parts(batch, threads * MOST_ROWS));
    call.each(parts(batch, height), threads, height * room, [&](Int job, Scratch scratch) {
      run(job * height, min(height, batch - job * height), 1, scratch.next);
    });
  }
};

// `input` and `state` give the two shares of each gate.
template <class Input, class State>
INLINE void forward(const Layer& layer, Place at, Input input, State state, Blocks gates) {
  const Vec first = sigmoid(input(0) + state(0)), second = sigmoid(input(1) + state(1));
  const Vec h = at.of(layer.hs, at.before)[0];
  Vec candidate, next;
  if (layer.is_lstm) {
    candidate = tanh(input(2) + state(2));
    const Vec old = at.of(layer.others, at.before)[0], c = second * old + first * candidate;
    const Vec read = sigmoid(input(3) + state(3));
    at.of(layer.others, at.after).set(0, at.is_active ? c : old);
    gates.set(3, read);
    next = read * tanh(c);
  } else {
    candidate = tanh(input(2) + first * state(2));
    at.of(layer.others, at.after).set(0, state(2));
    next = candidate + second * (h - candidate);
  }
  at.of(layer.hs, at.after).set(0, at.is_active ? next : h);
  gates.set(0, first), gates.set(1, second), gates.set(2, candidate);
}

// Given the gradient of the next h, sets the gradients of the shares and of c. Returns the part of
// the previous h's gradient that does not pass through the weight.
INLINE Vec backward(const Layer& layer, Place at, Vec h, Blocks gates, Blocks of_c, Blocks of_input,
                    Blocks of_state) {
  const auto put = [&](Blocks share, int gate, Vec x)
                       INLINED { share.set(gate, at.is_active ? x : Vec{}); };
  const Vec first = gates[0], second = gates[1], candidate = gates[2];
  const Vec other = at.of(layer.others, at.after)[0];
  if (layer.is_lstm) {
    const Vec read = gates[3], shown = tanh(other), c = of_c[0] + h * read * (1 - shown * shown);
    put(of_input, 0, c * candidate * first * (1 - first));
    put(of_input, 1, c * at.of(layer.others, at.before)[0] * second * (1 - second));
    put(of_input, 2, c * first * (1 - candidate * candidate));
    put(of_input, 3, h * shown * read * (1 - read));
    if (at.is_active) of_c.set(0, c * second);
    return at.is_active ? Vec{} : h;
  }
  const Vec fresh = h * (1 - second) * (1 - candidate * candidate);
  const Vec reset = fresh * other * first * (1 - first);
  const Vec keep = h * (at.of(layer.hs, at.before)[0] - candidate) * second * (1 - second);
  put(of_input, 0, reset), put(of_input, 1, keep), put(of_input, 2, fresh);
  put(of_state, 0, reset), put(of_state, 1, keep), put(of_state, 2, fresh * first);
  return at.is_active ? h * second : h;
}

}  // namespace recurring

// (the input's share of the gates, weight, the two biases, active, h, c or nothing; reverse,
// whether it is an LSTM) -> (the gates, every h, the others)
KERNEL(unroll) {
  using namespace recurring;
  const Layer layer(call, call.operand(4), call.result(1), call.result(2));
  const Int hidden = layer.hidden, width = layer.width;
  float *inputs = call.operand(0).data(), *gates = call.result(0).data();
  float *input_bias = call.operand(2).data(), *state_bias = call.operand(3).data();
  const Int start = layer.slot(layer.reverse ? layer.time : 0, 0), bytes = 4 * layer.batch * hidden;
  memcpy(layer.hs + start, call.operand(5).data(), bytes);
  layer.is_lstm ? memcpy(layer.others + start, call.operand(6).data(), bytes)
                : memset(layer.others + start, 0, bytes);
  const auto run = [&](Int top, Int rows, auto product, float* states) {
    for (Int number = 0; number < layer.time; number++) {
      const Int t = layer.step(number);
      const Matrix<> before{layer.hs + layer.slot(t + layer.reverse, top), hidden};
      product(before, {states, width}, false);
      layer.by_vectors(t, top, rows, [&](Place at) INLINED {
        const Blocks input = at.of(inputs, at.now * layer.gates),
                     state = at.of(states, (at.row - top) * width);
        forward(
            layer, at, [&](int gate) INLINED { return input[gate] + at.of(input_bias)[gate]; },
            [&](int gate) INLINED { return state[gate] + at.of(state_bias)[gate]; },
            at.of(gates, at.now * layer.gates));
      });
    }
  };
  layer.by_rows(call, call.operand(1), false, run);
}

// (the results of `unroll`, weight, active, the gradients of the outputs and of the last h and c;
// the settings of `unroll`) -> the gradients of (the input's share, a GRU's state's share, the
// first h, an LSTM's first c)
KERNEL(unroll_backward) {
  using namespace recurring;
  const Layer layer(call, call.operand(4), call.operand(1), call.operand(2));
  const Int hidden = layer.hidden, width = layer.width;
  float *gates = call.operand(0).data(), *of_outputs = call.operand(5).data();
  float *of_input = call.result(0).data(), *of_state = call.result(!layer.is_lstm).data();
  float *of_h = call.result(2).data(), *of_c = call.result(2 + layer.is_lstm).data();
  for (int part = 0; part <= layer.is_lstm; part++) {
    memcpy(call.result(2 + part).data(), call.operand(6 + part).data(), 4 * layer.batch * hidden);
  }
  const auto run = [&](Int top, Int rows, auto product, float*) {
    for (Int number = layer.time - 1; number >= 0; number--) {
      const Int t = layer.step(number);
      layer.by_vectors(t, top, rows, [&](Place at) INLINED {
        const Blocks h = at.of(of_h, at.row * hidden), c = at.of(of_c, at.row * hidden);
        const Int now = at.now * layer.gates;
        h.set(0, backward(layer, at, h[0] + at.of(of_outputs, at.now)[0], at.of(gates, now), c,
                          at.of(of_input, now), at.of(of_state, now)));
      });
      const Matrix<> shares{of_state + layer.slot(t, top) * layer.gates, width};
      product(shares, {of_h + top * hidden, hidden}, true);
    }
  };
  layer.by_rows(call, call.operand(3), true, run);
}
