// A binary Tree-LSTM, by the formulas of reference/trees.py. A job takes some of the trees through
// all the steps, so threads never wait for each other.
#pragma once

#include "recurrence.h"

namespace tree_cells {

using recurring::Blocks;

// The nodes of a job. Any other index counts as no node, so no index can lead out of bounds.
struct Range {
  Int first, end;

  bool has(Int node) const { return first <= node && node < end; }
};

// The operands that both kernels start with: (leaves' gates, weight, roots, leaves, parents,
// children).
struct Forest {
  Call& call;
  const Array table, roots = call.operand(2), leaves = call.operand(3), parents = call.operand(4);
  const int32_t* const children = call.operand(5).data<int32_t>();
  const Int nodes = table[1], hidden = table[2], steps = parents[0], width = parents[1];
  // Zeros, which stand for a child that is not there.
  const Memory none{hidden};

  // Where the h (part 0) or the c (part 1) of a slot's child is in an array like `table`.
  float* child(float* array, int part, Int slot, int side, Range range, float* otherwise) const {
    const Int node = children[2 * slot + side];
    return range.has(node) ? array + (part * nodes + node) * hidden : otherwise;
  }

  // Both children's h, side by side.
  void gather(Int slot, Range range, float* row) const {
    for (int side = 0; side < 2; side++) {
      memcpy(row + side * hidden, child(table.data(), 0, slot, side, range, none.floats),
             4 * hidden);
    }
  }

  // Calls use(slot, node, how many were found before) for each node in `numbers` that is in
  // `range`.
  template <class Use>
  static INLINE Int each(Array numbers, Int first, Int count, Range range, Use use) {
    Int found = 0;
    for (Int slot = first; slot < first + count; slot++) {
      if (const Int node = numbers.data<int32_t>()[slot]; range.has(node)) use(slot, node, found++);
    }
    return found;
  }

  // Zeros the rows of `result` that belong to no node.
  void clear_unused(Array numbers, Array result) const {
    for (Int slot = 0; slot < result[0]; slot++) {
      if (Range{0, nodes}.has(numbers.data<int32_t>()[slot])) continue;
      memset(result.data() + slot * result[1], 0, 4 * result[1]);
    }
  }

  // Packs `weight`, then calls body(range, the panels, scratch) for parts of the forest.
  template <class Body>
  void by_trees(Matrix<> weight, Int depth, Int columns, Body body) const {
    const Memory packed(Panels::size(depth, columns));
    if (!call.has(packed) || !call.has(none)) return;
    memset(none.floats, 0, 4 * hidden);
    const Panels panels{packed.floats, depth, columns};
    const Int threads = call.threads(1.0 * steps * width * depth * columns);
    call.each(parts(columns, PANEL), threads, 0, [&](Int job, Scratch) {
      const Int j = job * PANEL;
      pack(weight.from(0, j), depth, min(PANEL, columns - j), panels.at(0, j));
    });
    const Int jobs = min(threads, roots[0]);
    Int used = 0;
    each(leaves, 0, leaves[0], {0, nodes}, [&](Int, Int node, Int) { used = max(used, node + 1); });
    const auto start = [&](Int job) {  // The root that is nearest to its share of the nodes.
      const Int share = used * job / jobs;
      Int best = 0;
      each(roots, 0, roots[0], {0, nodes}, [&](Int, Int node, Int) {
        if (labs(node - share) < labs(best - share)) best = node;
      });
      return job == jobs ? nodes : job ? best : 0;
    };
    const Int size = padded(2 * hidden * width) + padded(5 * hidden * width);
    call.each(jobs, threads, size, [&](Int job, Scratch scratch) {
      body(Range{start(job), start(job + 1)}, panels, scratch);
    });
  }
};

}  // namespace tree_cells

// (a Forest, the parents' own share of the gates) -> (the leaves' gates, the parents', the table)
KERNEL(tree_lstm) {
  using namespace tree_cells;
  const Forest forest{call, call.result(2)};
  const Int hidden = forest.hidden, width = forest.width, plane = forest.nodes * hidden;
  const Array own = call.operand(6);
  float *table = forest.table.data(), *none = forest.none.floats;
  const auto finish = [&](Int node, Int j, Vec c, Vec read) INLINED {
    store(table + node * hidden + j, read * tanh(c), hidden - j);
    store(table + plane + node * hidden + j, c, hidden - j);
  };
  const auto run = [&](Range range, Panels panels, Scratch scratch) {
    float *below = scratch.take(2 * hidden * width), *shares = scratch.next;
    for (Int at = range.first * hidden; at < 2 * plane; at += plane) {
      memset(table + at, 0, 4 * (range.end - range.first) * hidden);
    }
    forest.each(forest.leaves, 0, forest.leaves[0], range, [&](Int slot, Int node, Int) {
      for (Int j = 0; j < hidden; j += LANES) {
        const Blocks x{call.operand(0).data() + slot * 3 * hidden, hidden, j};
        const Blocks gates{call.result(0).data() + slot * 3 * hidden, hidden, j};
        const Vec write = sigmoid(x[0]), candidate = tanh(x[1]), read = sigmoid(x[2]);
        gates.set(0, write), gates.set(1, candidate), gates.set(2, read);
        finish(node, j, write * candidate, read);
      }
    });
    for (Int first = 0; first < forest.steps * width; first += width) {
      const Int rows = forest.each(forest.parents, first, width, range, [&](Int slot, Int, Int i) {
        forest.gather(slot, range, below + i * 2 * hidden);
      });
      panels.after({below, 2 * hidden}, {shares, 5 * hidden}, rows, 2 * hidden, false);
      forest.each(forest.parents, first, width, range, [&](Int slot, Int node, Int i) {
        float *left = forest.child(table, 1, slot, 0, range, none),
              *right = forest.child(table, 1, slot, 1, range, none);
        float *its_own = own.data() + slot % own[0] * 5 * hidden,
              *saved = call.result(1).data() + slot * 5 * hidden;
        for (Int j = 0; j < hidden; j += LANES) {
          const Blocks x{shares + i * 5 * hidden, hidden, j}, y{its_own, hidden, j};
          Vec gates[5];
          UNROLLED for (int k = 0; k < 5; k++) {
            gates[k] = k == 2 ? tanh(x[k] + y[k]) : sigmoid(x[k] + y[k]);
            Blocks{saved, hidden, j}.set(k, gates[k]);
          }
          const Vec kept =
              gates[1] * load(left + j, hidden - j) + gates[4] * load(right + j, hidden - j);
          finish(node, j, gates[0] * gates[2] + kept, gates[3]);
        }
      });
    }
  };
  forest.clear_unused(forest.leaves, call.result(0));
  forest.clear_unused(forest.parents, call.result(1));
  forest.by_trees({call.operand(1).data(), 5 * hidden}, 2 * hidden, 5 * hidden, run);
}

// (a Forest with the leaves' gates from `tree_lstm`, the parents', the table's gradient, the table)
// -> (the gradients of those three, both children's h for each parent)
KERNEL(tree_lstm_backward) {
  using namespace tree_cells;
  const Forest forest{call, call.operand(8)};
  const Int hidden = forest.hidden, width = forest.width, plane = forest.nodes * hidden;
  float *table = forest.table.data(), *of_table = call.result(2).data(), *none = forest.none.floats;
  // Sets the gradients of the three gates that every node has, and returns the gradient of its c.
  const auto start = [&](Int node, Blocks gates, Blocks of_gates, int step) INLINED {
    const auto at = [&](float* x) { return load(x + node * hidden + gates.j, hidden - gates.j); };
    const Vec write = gates[0], candidate = gates[step], read = gates[step + 1];
    const Vec h = at(of_table), shown = tanh(at(table + plane));
    const Vec c = at(of_table + plane) + h * read * (1 - shown * shown);
    of_gates.set(0, c * candidate * write * (1 - write));
    of_gates.set(step, c * write * (1 - candidate * candidate));
    of_gates.set(step + 1, h * shown * read * (1 - read));
    return c;
  };
  const auto run = [&](Range range, Panels panels, Scratch scratch) {
    float *of_below = scratch.take(2 * hidden * width), *shares = scratch.take(5 * hidden * width);
    const auto add = [&](int part, Int slot, int side, Int j, Vec x) INLINED {
      if (float* row = forest.child(of_table, part, slot, side, range, nullptr)) {
        store(row + j, load(row + j, hidden - j) + x, hidden - j);
      }
    };
    for (Int at = range.first * hidden; at < 2 * plane; at += plane) {
      memmove(of_table + at, call.operand(7).data() + at, 4 * (range.end - range.first) * hidden);
    }
    for (Int first = (forest.steps - 1) * width; first >= 0; first -= width) {
      const Int rows =
          forest.each(forest.parents, first, width, range, [&](Int slot, Int node, Int i) {
            for (Int j = 0; j < hidden; j += LANES) {
              const Blocks gates{call.operand(6).data() + slot * 5 * hidden, hidden, j};
              const Blocks of_gates{shares + i * 5 * hidden, hidden, j};
              const Vec c = start(node, gates, of_gates, 2);
              UNROLLED for (int side = 0; side < 2; side++) {
                const Vec keep = gates[1 + 3 * side];
                const Vec old =
                    load(forest.child(table, 1, slot, side, range, none) + j, hidden - j);
                of_gates.set(1 + 3 * side, c * old * keep * (1 - keep));
                add(1, slot, side, j, c * keep);
              }
            }
            memcpy(call.result(1).data() + slot * 5 * hidden, shares + i * 5 * hidden, 20 * hidden);
            forest.gather(slot, range, call.result(3).data() + slot * 2 * hidden);
          });
      panels.after({shares, 5 * hidden}, {of_below, 2 * hidden}, rows, 5 * hidden, false);
      forest.each(forest.parents, first, width, range, [&](Int slot, Int, Int i) {
        for (Int j = 0; j < hidden; j += LANES) {
          const Blocks x{of_below + i * 2 * hidden, hidden, j};
          add(0, slot, 0, j, x[0]), add(0, slot, 1, j, x[1]);
        }
      });
    }
    forest.each(forest.leaves, 0, forest.leaves[0], range, [&](Int slot, Int node, Int) {
      for (Int j = 0; j < hidden; j += LANES) {
        start(node, {call.operand(0).data() + slot * 3 * hidden, hidden, j},
              {call.result(0).data() + slot * 3 * hidden, hidden, j}, 1);
      }
    });
  };
  forest.clear_unused(forest.leaves, call.result(0));
  forest.clear_unused(forest.parents, call.result(1));
  forest.clear_unused(forest.parents, call.result(3));
  forest.by_trees({call.operand(1).data(), 1, 5 * hidden}, 5 * hidden, 2 * hidden, run);
}
