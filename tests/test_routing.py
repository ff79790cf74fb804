import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from dpp.routing.budget import BudgetTable, select_top_k
from dpp.routing.cost import Prices, count_macs
from dpp.routing.loss import (
    complexity_loss,
    greedy_choices,
    iou_loss,
    sampled_choices,
    selection_loss,
    target_count,
)
from dpp.routing.operators import Route
from dpp.routing.selector import MlpSelector


def create_choices(*stages):
    return one_hot(torch.tensor(stages), 3).float()[:, None]


def test_iou_loss_value():
    # g0 at 0.9: 0.1 + 0.9; g1 at 0.2: 0.2 + 0.8; g2 at 0.6: 0.6 + 0.6; g2 at 0.1: 0.1 + 0.1
    ious = torch.tensor([[[0.9, 0.2, 0.6, 0.1]]])
    assert iou_loss(create_choices([0, 1, 2, 2]), ious).item() == pytest.approx(3.4 / 4)
    # Stages add up. All on g2: 2·(0.9 + 0.2 + 0.6 + 0.1)
    assert iou_loss(create_choices([0, 1, 2, 2], [2] * 4), ious.repeat(2, 1, 1)).item() == pytest.approx(
        (3.4 + 3.6) / 4
    )


@pytest.mark.parametrize(
    ("object_count", "target", "loss"),
    [(0, 1, (2 + 0) / 5), (1, 2, (1 + 1) / 5), (2, 4, (1 + 3) / 5), (40, 5, (2 + 4) / 5)],
    ids=["clipped to T_min", "two", "four", "clipped to N"],
)
def test_complexity_loss_value(object_count, target, loss):
    count = target_count(torch.tensor([float(object_count)]), proposals=5, alpha=2, t_min=1)
    assert count.item() == target
    l_c = complexity_loss(create_choices([0, 0, 0, 1, 2], [0, 1, 1, 2, 2]), count)
    assert l_c.item() == pytest.approx(loss)
    assert selection_loss(torch.tensor(0.7), l_c, lam=10).item() == pytest.approx(0.7 + 10 * loss)


def test_each_image_has_its_own_target():
    both = torch.cat([create_choices([0, 0, 0, 0]), create_choices([2, 2, 2, 2])], dim=1)
    assert complexity_loss(both, torch.tensor([2.0, 2.0])).item() == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(5))
def test_iou_loss_gradient_changes_sign_at_one_half(seed):
    torch.manual_seed(seed)
    logits = torch.zeros(1, 1, 3, 3, requires_grad=True)
    iou_loss(sampled_choices(logits), torch.tensor([[[0.55, 0.45, 0.5]]])).backward()
    good, poor, undecided = -logits.grad[0, 0]
    assert good[0] > 0 and good[1] > 0 and good[2] < 0
    assert poor[0] < 0 and poor[1] < 0 and poor[2] > 0
    assert undecided.abs().max() < 1e-7


def test_complexity_loss_counts_arg_max_routes():
    logits = torch.tensor([0.1, 0.0, -9.0]).repeat(1, 1, 100, 1).requires_grad_()
    loss = complexity_loss(greedy_choices(logits), torch.tensor([52.0]))  # what sampling would give
    loss.backward()
    assert loss.item() == pytest.approx(0.48)
    assert (logits.grad[..., 0] > 0).all()


def test_selector_cost_matches_paper():
    assert MlpSelector(256, 128).macs(100) / 1e9 == pytest.approx(0.004, abs=2e-4)


@pytest.mark.parametrize("seed", range(20))
def test_budget_selects_largest_entry_within_it(seed):
    torch.manual_seed(seed)
    count, stages = int(torch.randint(2, 120, ())), int(torch.randint(2, 7, ()))
    prices = [Prices(*(torch.rand(3) * torch.tensor([90, 9, 50]) + 1).tolist()) for _ in range(stages)]
    deciding = sorted(set(torch.randint(stages, (3,)).tolist()))
    table = BudgetTable(prices, count, deciding, 20, bool(seed % 2))

    def compute_macs(counts):
        return sum(price.compute_macs_from_counts(one) for price, one in zip(prices, counts, strict=True))

    dense_macs, total_macs = compute_macs([count] * stages), []
    for budget in torch.linspace(table.min_budget + 1e-9, 0.999, 25, dtype=torch.float64):
        counts = table.get_counts(budget.item())
        assert counts == table.get_tensor_counts(budget)
        assert compute_macs(counts) + 20 <= budget * dense_macs
        assert counts[: deciding[0]] == [count] * deciding[0]
        next_counts = table._compute_counts(np.float64(counts[-1] + 1))
        assert counts[-1] == count - 1 or compute_macs(next_counts) + 20 > budget * dense_macs
        total_macs.append(compute_macs(counts))
    assert total_macs == sorted(total_macs)
    assert table.get_counts(1.0) == [count] * stages


def test_top_k_selects_highest_priorities():
    assert select_top_k(torch.tensor([[0.1, 3, -2, 1], [4, 3, 2, 1]]), torch.tensor(2)).tolist() == [
        [2, 0, 2, 0],
        [0, 0, 2, 2],
    ]


def test_cost_includes_convolutions():
    nn = torch.nn
    module = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.BatchNorm2d(6), nn.Flatten(), nn.Linear(54, 5)
    )
    assert count_macs(module, 4, 7, 7) == 3 * 3 * 6 * (2 * 3 * 3) + 54 * 5


def test_gate_gradient_samples_static_rows_without_bias():
    torch.manual_seed(0)
    operators = torch.tensor([[0] * 4 + [1] * 128])
    gate, row_counts = (operators == 0).float().requires_grad_(), []

    def compute_term(rows):
        row_counts.append(len(rows))
        return torch.ones(len(rows), 1)

    for _ in range(200):
        Route(operators, gate).add_dynamic(torch.zeros(132, 1), compute_term).sum().backward()
    assert set(row_counts) == {4, 32}
    torch.testing.assert_close(gate.grad / 200, torch.ones(1, 132), atol=0.4, rtol=0)
