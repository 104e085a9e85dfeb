from graph_text import after, graph_of, is_unchanged_by, stored

from fuser.passes.index_bounds import bound_indices


def shuffled(times):
    steps = (f"t{i} = t(x{i})\nx{i + 1} = reshape(t{i}, [5, 7])" for i in range(times))
    return graph_of("x0: f32[5, 7]", *steps, f"y = neg(x{times})", "return y")


def test_a_long_chain_of_reshapes_and_transposes_is_cut_by_stores():
    assert len(stored(after(shuffled(6), bound_indices))) > 1


def test_a_short_chain_is_not():
    assert is_unchanged_by(shuffled(1), bound_indices)
