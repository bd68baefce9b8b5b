from collections import Counter

from shunter.backends.torch.fusion import Fusion
from shunter.checkpoints import random_checkpoint
from shunter.models import build_model
from shunter.plan import Plan, ops
from tests.torch_backend.plans import Parts


def kinds(plan):
    return Counter(type(stage).__name__ for stage in Fusion(plan).stages)


def test_a_token_routed_layer_takes_six_stages():
    plan = build_model(random_checkpoint("tr-hash-moe-500m")).plan
    per_layer = {"AddNorm": 2, "Projections": 1, "Attend": 1, "Branch": 1, "FoldedExperts": 1}
    once = {"Single": 3, "TableRoutes": 1}  # The embedding, its norm and the angles.
    assert kinds(plan) == {kind: 24 * count for kind, count in per_layer.items()} | once


def test_wide_experts_are_not_folded():
    parts = Parts(0)
    x = parts.embed()
    routed = ops.Experts(x, parts.table_route(2), (parts.mlp(32), parts.mlp(32)))
    assert "FoldedExperts" not in kinds(Plan(ops.GatedMlp(x, parts.mlp(64)) + routed))


def test_a_value_with_a_second_reader_is_not_fused_away():
    parts = Parts(0)
    x = parts.embed()
    q, product = parts.norm(x, 32), parts.linear(x, x.width)
    plan = Plan(ops.Attention(q, x, x, 32, 1.0) + q + product * 2.0 + product)
    made = set()
    for stage in Fusion(plan).stages:
        assert made >= set(stage.inputs)
        made.update(stage.outputs)
    assert made == set(plan.ops)
