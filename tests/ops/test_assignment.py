import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from d2q.ops import assign


def assert_cost_matches_scipy(cost, counts, group_sizes, device):
    matches = assign(cost.to(device), torch.tensor(counts, device=device), group_sizes).cpu().numpy()
    starts = np.cumsum([0, *group_sizes])
    for image, count in enumerate(counts):
        for group, size in enumerate(group_sizes):
            targets = np.flatnonzero(matches[image, group] >= 0)
            queries = matches[image, group, targets] - starts[group]
            assert len(set(queries)) == len(targets) == min(count, size) and (queries >= 0).all()
            block = cost[image, :count, starts[group] : starts[group + 1]].double().numpy()
            assert block[targets, queries].sum() == pytest.approx(
                block[linear_sum_assignment(block)].sum(), abs=1e-9
            )


@pytest.mark.parametrize("distinct_value_count", [1, 3, 10**6], ids=["constant", "ties", "distinct"])
def test_total_cost_matches_scipy(distinct_value_count, device):
    cost = (
        torch.randint(distinct_value_count, (3, 12, 47), generator=torch.Generator().manual_seed(0))
        / distinct_value_count
        - 0.5
    )
    assert_cost_matches_scipy(cost, [12, 0, 7], [30, 12, 5, 0], device)


def test_more_columns_than_threads_or_shared_memory(device):
    generator = torch.Generator().manual_seed(1)
    cost = torch.rand(1, 1, 1300, generator=generator) + 0.01 * torch.rand(1, 12, 1300, generator=generator)
    assert_cost_matches_scipy(cost, [12], [1300], device)


def test_large_problems(device, skip_if_emulated):
    generator = torch.Generator().manual_seed(2)
    cost = torch.cdist(
        torch.rand(2, 600, 2, generator=generator), torch.rand(2, 2000, 2, generator=generator)
    )
    assert_cost_matches_scipy(cost, [600, 433], [1000, 600, 400], device)


def test_nonfinite_costs_are_avoided(device):
    nan, inf = float("nan"), float("inf")
    cost = torch.tensor([[[nan, 1, inf], [2, 0, nan]], [[nan] * 3] * 2], device=device)
    matches = assign(cost, torch.tensor([2, 2], device=device), [3])
    assert matches[0, 0].tolist() == [1, 0] and len(set(matches[1, 0].tolist()) - {-1}) == 2


def test_opcheck(device):
    arguments = torch.rand(2, 3, 9, device=device), torch.tensor([3, 1], device=device), [5, 4]
    torch.library.opcheck(torch.ops.d2q.assign, arguments)
