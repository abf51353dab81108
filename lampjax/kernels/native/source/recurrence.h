// LSTM and GRU, by the formulas of reference/cells.py. A job takes some rows of the batch through
// all the steps, so threads never wait for each other.
//
// States are (time + 1, batch, hidden): a step reads one slot and writes its neighbour. It saves
// four vectors: an LSTM's gates, or a GRU's reset, keep, candidate and recalled.
#pragma once

#include "call.h"
#include "tiles.h"

namespace recurring {

struct Layer {
  bool reverse, is_lstm;
  const uint8_t* active;
  Int time, batch, hidden, gates = (is_lstm ? 4 : 3) * hidden;

  Int step(Int number) const { return reverse ? time - 1 - number : number; }
  Int before(Int t, Int row) const { return ((t + reverse) * batch + row) * hidden; }
  Int after(Int t, Int row) const { return ((t + !reverse) * batch + row) * hidden; }
  bool is_active(Int t, Int row) const { return !active || active[t * batch + row]; }

  // Packs `weight`, then calls body(first row, rows, the panels, scratch) for parts of the batch.
  template <class Body>
  void by_rows(Call& call, Matrix<> weight, Int depth, Int columns, Body body) const {
    const Memory packed(Panels::size(depth, columns));
    if (!call.has(packed)) return;
    const Panels panels{packed.floats, depth, columns};
    panels.fill(weight, depth);
    const Int threads = call.threads(1.0 * time * batch * hidden * gates);
    const Int height = parts(batch, threads * parts(batch, threads * 48));
    call.each(parts(batch, height), threads, height * gates, [&](Int job, Scratch scratch) {
      body(job * height, min(height, batch - job * height), panels, scratch.next);
    });
  }
};

// A vector from each of the blocks of `hidden` that make up a row.
struct Blocks {
  float* row;
  Int hidden, j;

  INLINE Vec operator[](int block) const { return load(row + block * hidden + j, hidden - j); }
  INLINE void set(int block, Vec x) const { store(row + block * hidden + j, x, hidden - j); }
};

}  // namespace recurring

// (the input's share of the gates, weight, the two biases, active, h, c or nothing; reverse)
// -> (every h, every c, saved)
KERNEL(unroll) {
  using namespace recurring;
  const Array projected = call.operand(0), weight = call.operand(1);
  float *const inputs = projected.data(), *const biases[] = {call.operand(2).data(),
                                                             call.operand(3).data()};
  float *const hs = call.result(0).data(), *const cs = call.result(1).data(),
               *const saved = call.result(2).data();
  const Layer layer{call.setting(0) != 0, cs != nullptr, call.operand(4).data<uint8_t>(),
                    projected[0],         projected[1],  weight[0]};
  const Int hidden = layer.hidden, gates = layer.gates;
  for (int part = 0; part <= layer.is_lstm; part++) {
    float* start = call.result(part).data() + layer.before(layer.step(0), 0);
    memcpy(start, call.operand(5 + part).data(), 4 * layer.batch * hidden);
  }
  layer.by_rows(
      call, {weight.data(), gates}, hidden, gates,
      [&](Int top, Int rows, Panels panels, float* recalled) {
        for (Int number = 0; number < layer.time; number++) {
          const Int t = layer.step(number);
          panels.after({hs + layer.before(t, top), hidden}, {recalled, gates}, rows, hidden, false);
          for (Int row = top; row < top + rows; row++) {
            const Int before = layer.before(t, row), after = layer.after(t, row),
                      at = t * layer.batch + row;
            const bool moves = layer.is_active(t, row);
            for (Int j = 0; j < hidden; j += LANES) {
              const auto of = [&](float* row) INLINED { return Blocks{row, hidden, j}; };
              const auto input = [&](int gate) INLINED {
                return of(inputs + at * gates)[gate] + of(biases[0])[gate];
              };
              const auto state = [&](int gate) INLINED {
                return of(recalled + (row - top) * gates)[gate] + of(biases[1])[gate];
              };
              const Vec h = of(hs + before)[0];
              Vec kept[4] = {sigmoid(input(0) + state(0)), sigmoid(input(1) + state(1))}, next;
              if (layer.is_lstm) {
                kept[2] = tanh(input(2) + state(2));
                kept[3] = sigmoid(input(3) + state(3));
                const Vec old = of(cs + before)[0], c = kept[1] * old + kept[0] * kept[2];
                of(cs + after).set(0, moves ? c : old);
                next = kept[3] * tanh(c);
              } else {
                kept[3] = state(2);
                kept[2] = tanh(input(2) + kept[0] * kept[3]);
                next = kept[2] + kept[1] * (h - kept[2]);
              }
              of(hs + after).set(0, moves ? next : h);
              UNROLLED for (int i = 0; i < 4; i++) of(saved + 4 * at * hidden).set(i, kept[i]);
            }
          }
        }
      });
}

// (the results of `unroll`, weight, active, the gradients of the outputs and of the last h and c;
// reverse) -> those of (the first h, the first c, the input's share, a GRU's state's share)
KERNEL(unroll_backward) {
  using namespace recurring;
  const Array weight = call.operand(3), outputs = call.operand(5);
  float *const hs = call.operand(0).data(), *const cs = call.operand(1).data(),
               *const saved = call.operand(2).data();
  float *const of_h = call.result(0).data(), *const of_c = call.result(1).data(),
               *const of_input = call.result(2).data();
  const Layer layer{call.setting(0) != 0, cs != nullptr, call.operand(4).data<uint8_t>(),
                    outputs[0],           outputs[1],    weight[0]};
  float *const of_state = layer.is_lstm ? of_input : call.result(3).data(), *const of_outputs =
                                                                                outputs.data();
  const Int hidden = layer.hidden, gates = layer.gates;
  for (int part = 0; part <= layer.is_lstm; part++) {
    memcpy(call.result(part).data(), call.operand(6 + part).data(), 4 * layer.batch * hidden);
  }
  layer.by_rows(
      call, {weight.data(), 1, gates}, gates, hidden,
      [&](Int top, Int rows, Panels panels, float*) {
        for (Int number = layer.time - 1; number >= 0; number--) {
          const Int t = layer.step(number);
          for (Int row = top; row < top + rows; row++) {
            const Int before = layer.before(t, row), at = t * layer.batch + row;
            const bool moves = layer.is_active(t, row);
            for (Int j = 0; j < hidden; j += LANES) {
              const auto of = [&](float* row) INLINED { return Blocks{row, hidden, j}; };
              const auto put = [&](float* share, int gate, Vec x)
                                   INLINED { of(share + at * gates).set(gate, moves ? x : Vec{}); };
              const Blocks kept = of(saved + 4 * at * hidden);
              const Vec h = of(of_h + row * hidden)[0] + of(of_outputs + at * hidden)[0];
              const Vec first = kept[0], second = kept[1], candidate = kept[2], last = kept[3];
              if (layer.is_lstm) {
                const Vec shown = tanh(of(cs + layer.after(t, row))[0]),
                          later = of(of_c + row * hidden)[0];
                const Vec c = later + h * last * (1 - shown * shown);
                put(of_input, 0, c * candidate * first * (1 - first));
                put(of_input, 1, c * of(cs + before)[0] * second * (1 - second));
                put(of_input, 2, c * first * (1 - candidate * candidate));
                put(of_input, 3, h * shown * last * (1 - last));
                of(of_c + row * hidden).set(0, moves ? c * second : later);
                of(of_h + row * hidden).set(0, moves ? Vec{} : h);
              } else {
                const Vec fresh = h * (1 - second) * (1 - candidate * candidate);
                const Vec reset = fresh * last * first * (1 - first);
                const Vec keep = h * (of(hs + before)[0] - candidate) * second * (1 - second);
                put(of_input, 0, reset), put(of_input, 1, keep), put(of_input, 2, fresh);
                put(of_state, 0, reset), put(of_state, 1, keep), put(of_state, 2, fresh * first);
                of(of_h + row * hidden).set(0, moves ? h * second : h);
              }
            }
          }
          const Matrix<> shares{of_state + (t * layer.batch + top) * gates, gates};
          panels.after(shares, {of_h + top * hidden, hidden}, rows, gates, true);
        }
      });
}
