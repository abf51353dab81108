// The forward algorithm of CTC and its gradient, as in reference/alignment.py. A job is a sequence.
#pragma once

#include "elementwise.h"

namespace aligning {

using elementwise::Point;

constexpr float LOG_ZERO = -1e30f;
// A row of log-probabilities starts with this many impossible states, which the first ones read.
constexpr Int MARGIN = 2;

// log(exp(a) + exp(b))
INLINE Point log_sum(Vec a, Vec b) {
  const Point rest = elementwise::softplus(-magnitude(a - b));
  return {at_least(a, b) + rest.value, a < b ? rest.slope : 1 - rest.slope,
          a < b ? 1 - rest.slope : rest.slope};
}

// The paths into some states, which stay, move on by one state, or skip a blank.
struct Paths {
  Point near, all;

  INLINE Paths(const float* before, const float* skips, Int count)
      : near(log_sum(load(before, count), load(before - 1, count))),
        all(log_sum(near.value,
                    load(skips, count) != 0 ? load(before - 2, count) : splat(LOG_ZERO))) {}
};

struct Sequence {
  const Int blank, frames, states, classes, pitch;
  const int32_t* const labels;
  // (time + 1, pitch): the log-probability of each state, before the first frame and after each.
  float* const lattice;
  // 1 for each state that a path may reach by skipping a blank, and otherwise 0.
  float* const skips;

  Sequence(const Call& call, Array lattices, Int i, Scratch& scratch)
      : blank(call.setting(0)),
        frames(call.operand(1).data<int32_t>()[i]),
        states(2 * call.operand(3).data<int32_t>()[i] + 1),
        classes(call.operand(0)[2]),
        pitch(lattices[2]),
        labels(call.operand(2).data<int32_t>() + i * call.operand(2)[1]),
        lattice(lattices.data() + i * lattices[1] * pitch + MARGIN),
        skips(scratch.take(pitch)) {
    for (Int s = 0; s < states; s++) skips[s] = s >= 2 && class_of(s) != class_of(s - 2);
  }

  Int class_of(Int state) const { return state % 2 ? labels[state / 2] : blank; }
  float* after(Int frame) const { return lattice + frame * pitch; }

  // A path ends in the last blank, or in the last label.
  Point total() const {
    return log_sum(splat(after(frames)[states - 1]), splat(after(frames)[states - 2]));
  }

  float forward(const float* scores, Scratch scratch) const {
    float* const emitted = scratch.take(pitch);
    for (Int s = -MARGIN; s < states; s++) lattice[s] = s ? LOG_ZERO : 0;
    for (Int t = 0; t < frames; t++) {
      for (Int s = 0; s < states; s++) emitted[s] = scores[t * classes + class_of(s)];
      after(t + 1)[-2] = after(t + 1)[-1] = LOG_ZERO;
      along(states, [&](Int s, Int count) INLINED {
        const Vec y = Paths(after(t) + s, skips + s, count).all.value + load(emitted + s, count);
        store(after(t + 1) + s, at_least(y, splat(LOG_ZERO)), count);
      });
    }
    const float y = total().value[0];
    return y < LOG_ZERO / 2 ? -INFINITE : y;
  }

  // Adds to the gradient of the scores.
  void backward(float g, float* of_scores, Scratch scratch) const {
    const Point end = total();
    if (end.value[0] < LOG_ZERO / 2) return;
    // The gradient of each state, and the parts of it that go one state back and two states back.
    memset(scratch.next, 0, 3 * 4 * padded(pitch));
    float *const own = scratch.take(pitch) + MARGIN, *const moved = scratch.take(pitch);
    float* const skipped = scratch.take(pitch);
    own[states - 1] = g * end.slope[0], own[states - 2] = g * end.other_slope[0];
    for (Int t = frames - 1; t >= 0; t--) {
      for (Int s = 0; s < states; s++) of_scores[t * classes + class_of(s)] += own[s];
      along(states, [&](Int s, Int count) INLINED {
        const Paths paths(after(t) + s, skips + s, count);
        const Vec whole = load(own + s, count), near = whole * paths.all.slope;
        store(own + s, near * paths.near.slope, count);
        store(moved + s, near * paths.near.other_slope, count);
        store(skipped + s, whole * paths.all.other_slope, count);
      });
      along(states, [&](Int s, Int count) INLINED {
        const Vec back = load(moved + s + 1, count) + load(skipped + s + 2, count);
        store(own + s, load(own + s, count) + back, count);
      });
    }
  }
};

// Calls use(the sequence's number, the sequence, scratch) for each sequence.
template <class Use>
INLINE void each_sequence(Call& call, Array lattices, Use use) {
  const Int threads = call.threads(256.0 * lattices.rows() * lattices.last());
  call.each(lattices[0], threads, 4 * padded(lattices.last()), [&](Int i, Scratch scratch) {
    const Sequence sequence(call, lattices, i, scratch);
    use(i, sequence, scratch);
  });
}

}  // namespace aligning

// (log-probabilities (batch, time, classes), each sequence's number of frames, labels, each
// sequence's number of labels; the blank) -> (the log-likelihoods, the lattices)
KERNEL(align) {
  using namespace aligning;
  const Array scores = call.operand(0);
  each_sequence(call, call.result(1), [&](Int i, const Sequence& sequence, Scratch scratch) {
    call.result(0).data()[i] = sequence.forward(scores.data() + i * scores[1] * scores[2], scratch);
  });
}

// (the operands of `align`, the lattices, the log-likelihoods' gradient) -> the scores' gradient
KERNEL(align_backward) {
  using namespace aligning;
  const Int size = call.operand(0)[1] * call.operand(0)[2];
  each_sequence(call, call.operand(4), [&](Int i, const Sequence& sequence, Scratch scratch) {
    float* const of_scores = call.result(0).data() + i * size;
    memset(of_scores, 0, 4 * size);
    sequence.backward(call.operand(5).data()[i], of_scores, scratch);
  });
}
