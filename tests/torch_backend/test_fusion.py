from collections import Counter

from shunter.backends.torch.fusion import Fusion
from shunter.checkpoints import dummy_checkpoint
from shunter.models import build_model
from shunter.plan import Plan, ops
from tests.torch_backend.plans import Builder


def kinds(plan):
    return Counter(type(stage).__name__ for stage in Fusion(plan).stages)


def test_a_token_routed_layer_takes_six_stages():
    plan = build_model(dummy_checkpoint("tr-hash-moe-500m")).plan
    per_layer = {"AddNorm": 2, "Projections": 1, "Attend": 1, "Branch": 1, "FoldedExperts": 1}
    once = {"Single": 3, "TableRoutes": 1}  # The embedding, its norm and the angles.
    assert kinds(plan) == {kind: 24 * count for kind, count in per_layer.items()} | once


def test_wide_experts_are_not_folded():
    make = Builder(0)
    x = make.embed()
    routed = ops.Experts(x, make.table_route(2), (make.mlp(32), make.mlp(32)))
    assert "FoldedExperts" not in kinds(Plan(ops.GatedMlp(x, make.mlp(64)) + routed))


def test_a_value_with_a_second_reader_is_not_fused_away():
    make = Builder(0)
    x = make.embed()
    q, product = make.norm(x, 32), make.linear(x, x.width)
    plan = Plan(ops.Attention(q, x, x, 32, 1.0) + q + product * 2.0 + product)
    made = set()
    for stage in Fusion(plan).stages:
        assert made >= set(stage.inputs)
        made.update(stage.outputs)
    assert made == set(plan.ops)
