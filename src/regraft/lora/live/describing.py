"""A live model as a sidecar and a config, and against a recorded sidecar."""

import dataclasses
import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from regraft.engine.runner import Runner
from regraft.errors import refuse_if
from regraft.formats.jsonfiles import Json
from regraft.formats.peft_config import read_peft_config
from regraft.formats.sidecar import Sidecar
from regraft.lora.live import validation
from regraft.lora.live.base import LiveBase
from regraft.lora.live.inventory import Inventory


def describe(inventory: Inventory, base: LiveBase, base_id: str | None, include: bool | Collection[str]) -> Sidecar:
    """The sidecar for a live model, refusing if a record of it would lose something."""
    moved = base.moved_buffers()
    asked = [include] if isinstance(include, str) else [] if isinstance(include, bool) else list(include)
    matches = {wanted: [name for name in inventory.base if f"{name}.".startswith(f"{wanted}.")] for wanted in asked}
    everything = [*inventory.other_trainables(), *moved] if include is True else []
    inventory.take_over([*base.resized(), *everything, *(name for names in matches.values() for name in names)])
    problems = [*validation.label_problems(base_id, base_id), *validation.trainable_problems(inventory)]
    problems += [f"include names {wanted!r}, which the model lacks." for wanted, names in matches.items() if not names]
    problems += validation.buffer_problems(inventory, moved)
    for target in inventory.targets:
        if not (math.isfinite(target.scale) and 0 <= target.dropout < 1):
            problems.append(f"{target.name} has scale {target.scale} and dropout {target.dropout}.")
    refuse_if(problems, "The adapter cannot be captured")
    return Sidecar(
        model_class=base.view.architecture.class_name,
        overwrites=inventory.overwrites,
        base=base.binding(base_id, inventory.replaced),
        live=inventory.schema(),
    )


def compare(sidecar: Sidecar, inventory: Inventory, base: LiveBase, base_id: str | None) -> tuple[list[str], list[str]]:
    """The problems with restoring a record here, and notes on how its base matched."""
    assert sidecar.base is not None and sidecar.live is not None
    inventory.take_over(sidecar.overwrites)
    identity = validation.identify_base(sidecar.base, base, inventory)
    problems = [
        *([] if identity.matches else [identity.problem(sidecar.base)]),
        *validation.label_problems(sidecar.base.label, base_id),
        *validation.trainable_problems(inventory),
        *validation.schema_problems(sidecar.live, inventory.schema()),
    ]
    return problems, identity.notes


@contextmanager
def base_of(inventory: Inventory) -> Iterator[LiveBase]:
    with Runner() as runner:
        runner.use_torch("cpu")
        yield LiveBase(runner, inventory.model, inventory.base)


def config_of(inventory: Inventory) -> Json:
    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.asdict(value)
        return value.value if isinstance(value, Enum) else sorted(value) if isinstance(value, set) else str(value)

    config: Json = json.loads(json.dumps(inventory.config.to_dict(), default=plain)) | {"inference_mode": True}
    config.pop("runtime_config", None)
    # A scale that was set on the live layer is not in the config, and stock PEFT would not know of it.
    stated = read_peft_config(config, "The adapter's config")
    rescaled = {
        f"^{re.escape(own.name)}": own.scale * (math.sqrt(own.rank) if stated.use_rslora else own.rank)
        for own in inventory.targets
        if not math.isclose(own.scale, stated.scale_of(own.name))
    }
    return config | {"alpha_pattern": rescaled | (config.get("alpha_pattern") or {})}
