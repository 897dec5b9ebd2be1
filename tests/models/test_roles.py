"""What a tensor is for, by its name, against the modules that transformers builds."""

import pytest
from transformers.pytorch_utils import Conv1D

from regraft.inputs import open_model
from regraft.models import roles
from regraft.models.architecture import Architecture
from regraft.tensors.names import owner_of
from support import tiny

MATRIX, STACK = (8, 8), (4, 8, 8)


@pytest.mark.parametrize(
    ("expert", "shape", "router"),
    [
        ("block_sparse_moe.experts.3.w1.weight", MATRIX, "block_sparse_moe.gate.weight"),
        ("block_sparse_moe.input_linear.weight", STACK, "block_sparse_moe.router.layer.weight"),
        ("experts.down_proj", STACK, "router.proj.weight"),
        ("mlp.experts.0.up_proj.weight", MATRIX, "mlp.gate.wg.weight"),
        ("mlp.experts.gate_up_proj", STACK, "mlp.shared_expert_gate.weight"),
        ("ffn.experts.expert_1.fc1.weight", MATRIX, "ffn.router.classifier.weight"),
        ("moe.up_proj.weight", STACK, "moe.gate.weight"),
    ],
)
def test_a_router_is_found_beside_its_experts(expert, shape, router):
    shapes = {f"layers.0.{expert}": shape, f"layers.0.{router}": MATRIX, f"layers.1.{router}": MATRIX}
    shapes |= {"layers.0.mlp.gate_proj.weight": MATRIX, "layers.0.self_attn.gate.weight": MATRIX}
    assert roles.router_tensors(shapes) == [f"layers.0.{router}"]
    assert roles.is_expert_stack(f"layers.0.{expert}", shape) == (shape == STACK)
    assert (roles.expert_of(f"layers.0.{expert}") is None) == (shape == STACK)


def test_an_experts_place():
    assert roles.expert_of("layers.0.mlp.experts.12.w1.weight") == ("layers.0.mlp.experts", 12, "w1.weight")
    assert roles.expert_of("layers.0.mlp.experts.expert_2") == ("layers.0.mlp.experts", 2, "")
    assert roles.expert_of("layers.0.mlp.shared_experts.0.w1.weight") is None


@pytest.mark.parametrize("family", ["gpt2", "gpt-oss", "mixtral", "mamba", "siglip-vision"])
def test_names_and_classes_agree(family, tmp_path):
    model = tiny.build(family)
    architecture = Architecture.of_model(model)
    conv1d = {name for name, module in model.named_modules() if isinstance(module, Conv1D)}
    stacks = {name for name, shape in architecture.shapes.items() if roles.is_expert_stack(name, shape)}
    assert roles.conv1d_modules(open_model(tiny.save(model, tmp_path)).base) == conv1d
    assert stacks == architecture.expert_stacks
    assert len(stacks) == (4 if family in ("gpt-oss", "mixtral") else 0)
    transposed = {owner_of(name) for name in architecture.shapes if architecture.is_transposed(name)}
    assert transposed == (set(map(owner_of, stacks)) if family == "gpt-oss" else conv1d)
