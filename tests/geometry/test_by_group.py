import pytest

from shardprep.geometry.axes import ByGroup, Heads


@pytest.mark.parametrize("shared", [0, 3])
@pytest.mark.parametrize(("groups", "each"), [(1, 5), (2, 3), (3, 1), (5, 2)])
def test_a_rank_gets_the_indices_of_its_own_heads(groups, each, shared):
    heads, owners = Heads(groups * each, groups), []
    for group in range(groups):
        run = [("head", group * each + head) for head in range(each) for _ in range(4)]
        owners += [("group", group)] * shared + run * 2
    axis = ByGroup(heads, shared, width=4, runs=2)
    assert axis.size == len(owners)
    for tp in range(1, heads.query + 1):
        for rank in range(tp):
            mine = dict(zip(("head", "group"), heads.of_rank(rank, tp), strict=True))
            expected = [index for index, (kind, n) in enumerate(owners) if n in mine[kind]]
            assert [i for span in axis.ranges(rank, tp) for i in range(*span)] == expected
