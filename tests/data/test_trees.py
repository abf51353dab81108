"""Tree and Trees: what a batch holds, its shapes, and what is refused."""

import copy
import itertools
import pickle
import re

import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax.data import Tree, Trees
from lampjax.data.shapes import few_shapes
from tests.data.structures import chain, random_tree, random_trees


def shape_of(batch):
    return tuple(x.shape for x in jax.tree.leaves(batch))


def rows_of_work(forest):
    leaves, parents, _, _ = forest.schedule()
    return leaves.real.size + parents.real.size


def test_an_epoch_has_each_tree_once_beside_its_fields():
    trees = random_trees(0, 23)
    fields = trees, np.arange(23), {"twice": 2 * np.arange(23)}
    batches, orders = Trees(fields, size=5, shuffle=True), []
    for epoch in (0, 1, 0):
        orders.append([])
        for forest, numbers, more in batches.epoch(epoch):
            values = [node.value for i in numbers for node in trees[i].walk()]
            np.testing.assert_array_equal(forest.values[forest.node_mask], values)
            assert forest.node_counts.tolist() == [len([*trees[i].walk()]) for i in numbers]
            assert (more["twice"] == 2 * numbers).all()
            orders[-1] += numbers.tolist()
        assert sorted(orders[-1]) == list(range(23))
    assert orders[0] == orders[2] != orders[1]
    assert [i for _, numbers, _ in Trees(fields, size=5) for i in numbers] == list(range(23))


@pytest.mark.parametrize("seed", range(4))
def test_each_node_is_computed_once_after_its_children(seed):
    trees = random_trees(seed, 40, largest=30, most=2 + 5 * seed)
    for (forest,) in itertools.chain(*map(Trees(trees, 6, shuffle=True).epoch, range(5))):
        leaves, parents, children, _ = forest.schedule()
        done = leaves.nodes[leaves.real].tolist()
        for nodes, real, below in zip(*parents, children, strict=True):
            assert set(below[below >= 0]) <= set(done)
            done += nodes[real].tolist()
        assert sorted(done) == np.flatnonzero(forest.node_mask).tolist()


def test_many_epochs_take_few_shapes_and_little_padding():
    trees = random_trees(0, 1000, largest=99, most=2, value=int)
    batches = Trees(trees, size=32, shuffle=True)
    forests = [forest for epoch in range(12) for (forest,) in batches.epoch(epoch)]
    assert len({*map(shape_of, forests)}) <= 8
    assert sum(map(rows_of_work, forests)) < 1.6 * sum(f.node_mask.sum() for f in forests)


def test_a_long_chain_or_a_wide_node_burdens_only_its_own_batch():
    star = Tree(1.0, *[Tree(1.0)] * 500)
    trees = [*random_trees(0, 318, largest=40, value=float), chain(10_000), star]
    for (forest,) in Trees(trees, size=16, shuffle=True).epoch(3):
        assert rows_of_work(forest) < 4 * forest.node_mask.sum()
        assert forest.most_children < 20 or 501 in forest.node_counts


def test_a_batch_beyond_all_the_chosen_shapes_gets_a_larger_one():
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, 200 if i < 8 else 2, most=2) for i in range(400)]
    (forest,) = Trees(trees, size=8, shuffle=True).take(np.arange(8))
    assert forest.node_mask.sum() == 1600 and forest.most_children == 2


def test_the_shapes_are_the_best_among_all_choices():
    rng = np.random.default_rng(0)
    for _ in range(20):
        needs = np.sort(rng.integers(1, 100, 9))

        def total(widths, needs=needs):
            return sum(min(w for w in widths if w >= n) for n in needs)

        found = few_shapes(needs[:, None], needs, np.ravel, 0, 3).ravel()
        assert total(found) == min(total([*w, needs[-1]]) for w in itertools.combinations(needs, 2))


def test_values_may_be_pytrees_and_parents_may_have_none():
    def leaf(i):
        return Tree({"id": i, "pair": ([i, i], 0.5)})

    ((forest,),) = Trees([Tree(None, leaf(4), Tree(None, leaf(5))), leaf(6)], size=2)
    assert forest.values["id"][forest.node_mask].tolist() == [4, 4, 5, 5, 6]
    assert forest.values["pair"][0].shape[1:] == (2,) and not forest.parents_have_values


LEAF = Tree([1.0, 2.0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (([], []), "Trees got no examples"),
        ([], "Trees got no examples"),
        (([LEAF] * 2, [0]), "lengths are 2, 1"),
        ([LEAF, LEAF, Tree([1.0, 2.0], Tree([1.0]))], r"node 1 of example 2 has shape \(1,\)"),
        ([LEAF, Tree({"x": 1})], r"node 0 of example 1 has the form \{'x': array\}"),
        ([Tree(1), Tree("word")], "node 0 of example 1: expected numbers"),
        ([LEAF, Tree(None)], "node 0 of example 1 has no value"),
        ([Tree(None, LEAF), Tree([1.0, 2.0], LEAF)], "node 0 of example 1 has a value"),
        ([LEAF, (1, 2)], "example 1 is tuple, not a Tree"),
        ([(LEAF, 0), (LEAF, 1)], r"a list for each field, as in \(examples, labels\)"),
        (iter([LEAF]), "Make a list of it"),
        ([lj.data.Graph(np.ones((2, 3)), [0], [1])] * 2, "Batch those with lj.data.Graphs"),
        (([LEAF] * 2, [[0], [0, 1]]), r"field 1 of Trees: example 1 has shape \(2,\)"),
        ((np.ones(3), np.ones(3)), "needs a field that is a list of lj.data.Tree"),
    ],
)
def test_bad_data_is_refused_by_example(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trees(fields, size=2)


def test_a_tree_is_immutable_and_says_how_to_build_one():
    with pytest.raises(TypeError, match=r"Tree\(value, \*children\)"):
        Tree(0, [LEAF, LEAF])
    with pytest.raises(TypeError, match="first argument is its value"):
        Tree(LEAF, LEAF)
    with pytest.raises(AttributeError, match="immutable"):
        LEAF.value = 1


def test_a_deep_tree_is_copied_and_shown_without_recursion():
    deep, bushy = chain(10_000), random_trees(1, 1, value=float)[0]
    assert len([*copy.deepcopy(deep).walk()]) == 10_000
    assert repr(pickle.loads(pickle.dumps(bushy))) == repr(bushy)
    assert len(repr(deep)) < 5000 and "10,000 nodes" in deep._repr_html_()


def test_a_tree_draws_its_children_in_order_and_its_text_as_text():
    page = Tree("<b>", Tree("a much longer one"), Tree("&", Tree(2.5)))._repr_html_()
    boxes = re.findall(r'translate\((\d+) (\d+)\).*?<text y="4">(.*?)</text>', page)
    places = {text: (int(x), int(y)) for x, y, text in boxes}
    assert list(places) == ["&lt;b&gt;", "a much longer one", "&amp;", "2.5"]
    root, left, right, below = places.values()
    assert left[0] < root[0] < right[0] == below[0] and root[1] < left[1] == right[1] < below[1]


def test_pooling_a_forest():
    ((forest,),) = Trees([Tree(1.0, Tree(5.0)), Tree(-2.0)], size=2)
    assert forest.pool(forest.values, "max").tolist() == [5, -2]
    with pytest.raises(lj.ShapeError, match="8 rows of nodes"):
        forest.with_values(np.ones(3))
