"""The Mamba-2 layers of hybrid families."""

import math
from collections.abc import Iterator
from typing import Any

from regraft.formats.gguf.families.family import Mixed, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, convolution, linear, whole
from regraft.formats.gguf.families.settings import Header, Size, each_layer
from regraft.formats.gguf.routes import Function, Route
from regraft.formats.jsonfiles import Json


class Mamba2(Mixed):
    """A header shows a layer without attention by a `head_count_kv` of 0."""

    fixed = {"use_conv_bias": True}
    header_keys = {
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
    }
    unadaptable = ["ssm_conv1d"]

    conv_kernel: Size = 4
    ssm_state_size: Size
    n_groups: Size
    mamba_num_heads: Size = 128
    mamba_head_dim: Size
    time_step_limit: list[Any] | None = None

    @property
    def mamba_width(self) -> int:
        return self.mamba_num_heads * self.mamba_head_dim

    def is_consistent(self) -> bool:
        return super().is_consistent() and self.mamba_num_heads % self.n_groups == 0

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        # JSON has no infinity, so configs write it in several ways.
        if any(type(end) in (int, float) and 0 < end < math.inf for end in self.time_step_limit or ()):
            yield f"Its time_step_limit is {self.time_step_limit}, and llama.cpp sets no limit."

    def header(self) -> Header:
        return super().header() | {"ssm.inner_size": self.mamba_width}

    def mamba(self, module: str) -> Routes:
        heads, inner, groups = self.mamba_num_heads, self.mamba_width, self.n_groups
        channels = inner + 2 * groups * self.ssm_state_size
        return {
            **linear("ssm_in", f"{module}.in_proj", inner + channels + heads, self.hidden_size),
            "ssm_conv1d.weight": convolution(f"{module}.conv1d", channels, self.conv_kernel),
            "ssm_conv1d.bias": whole(f"{module}.conv1d.bias", channels),
            "ssm_dt.bias": whole(f"{module}.dt_bias", heads),
            "ssm_a": Route({f"{module}.A_log": (heads,)}, (heads, 1), function=Function.MINUS_EXP),
            "ssm_d": Route({f"{module}.D": (heads,)}, (heads, 1)),
            "ssm_norm.weight": Route({f"{module}.norm.weight": (inner,)}, (groups, inner // groups)),
            **linear("ssm_out", f"{module}.out_proj", self.hidden_size, inner),
        }

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        heads = each_layer(settings["num_key_value_heads"], settings["num_hidden_layers"])
        return settings | {
            "num_key_value_heads": max(heads),
            "mamba_head_dim": header["ssm.inner_size"] // header["ssm.time_step_rank"],
        }
