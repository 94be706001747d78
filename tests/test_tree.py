import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax import Tree


@pytest.mark.parametrize("nodes", [1, 2, 5, 16, 33])
def test_random_trees_match_a_walk_up_the_parents(nodes):
    rng, batch = np.random.default_rng(nodes), 40
    reach = rng.integers(1, 6, (batch, 1))  # A reach of 1 makes a chain.
    parents = np.maximum(np.arange(nodes) - rng.integers(1, reach + 1, (batch, nodes)), 0)
    accepted = rng.random((batch, nodes)) < 0.8
    tree = Tree(jnp.zeros((batch, nodes), int), jnp.asarray(parents))
    found = jax.jit(lambda tree, accepted: (tree.ancestors(), tree.depths(), *tree.accepted_path(accepted)))
    ancestors, depths, paths, lengths = jax.device_get(found(tree, accepted))
    for row in range(batch):
        lines = [[0]]
        for node in range(1, nodes):
            lines.append([*lines[parents[row, node]], node])
        assert [np.flatnonzero(each).tolist() for each in ancestors[row]] == lines
        assert depths[row].tolist() == [len(line) - 1 for line in lines]
        assert paths[row, : lengths[row]].tolist() == max((x for x in lines if accepted[row, x[1:]].all()), key=len)


def test_the_anchors_parent_may_be_minus_one():
    trees = (Tree(jnp.zeros((1, 4), int), jnp.array([[root, 0, 1, 1]])) for root in (0, -1))
    np.testing.assert_array_equal(*(tree.ancestors() for tree in trees))


def test_a_first_branch_keeps_its_probabilities_and_is_certain_of_its_padding():
    probs = np.random.default_rng(0).random((1, 4, 6), np.float32)
    branch = Tree(jnp.array([[5, 1, 2, 3]]), jnp.array([[0, 0, 0, 1]]), probs).first_branch()
    assert branch.tokens.tolist() == [[5, 1, 3, 5]]
    np.testing.assert_array_equal(branch.probs[0], [*probs[0, [0, 1, 3]], np.eye(6)[5]])
