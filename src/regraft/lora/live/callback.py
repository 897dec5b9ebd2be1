"""`BindingCallback`, for `transformers.Trainer`."""

import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from regraft import wording
from regraft.engine.digests import table_of
from regraft.engine.runner import Runner
from regraft.errors import refuse_if
from regraft.formats.jsonfiles import Json, dump_json, parse_versioned
from regraft.formats.sidecar import SIDECAR, Sidecar
from regraft.lora.live.describing import base_of, compare, describe
from regraft.lora.live.inventory import Inventory, take_inventory
from regraft.lora.live.validation import buffer_problems
from regraft.tensors.derived import Resident


class BindingCallback(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Binds each checkpoint to its base, and on resuming checks the base and every tensor of the adapter.

    It also stops a run at its start if the checkpoints would lose something, such as an unfrozen norm.
    """

    def __init__(self, base_id: str | None = None) -> None:
        self.base_id = base_id
        self._inventory: Inventory | None = None
        self._sidecar: Sidecar | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        # The Trainer does not say where it resumed from, but it does hand back what `state` returned there.
        earlier = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("checkpoint")
        with base_of(inventory := take_inventory(model, None)) as base:
            if earlier:
                recorded = parse_versioned(Sidecar, dump_json(earlier["sidecar"]), "trainer_state.json")
                problems, _notes = compare(recorded, inventory, base, self.base_id)
                hashes = _hashes(inventory)
                if lost := [key for key, own in earlier["tensors"].items() if hashes.get(key, own) != own]:
                    problems.append(f"These did not come back as they were saved: {wording.listing(lost)}.")
                refuse_if(problems, f"Training cannot resume from step {state.global_step}")
            elif state.global_step:
                warnings.warn("The checkpoint is not bound, so its base was not checked.", stacklevel=1)
            self._inventory, self._sidecar = inventory, describe(inventory, base, self.base_id, include=False)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (args.should_save and self._inventory and self._sidecar):
            return
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        folder = folder if self._inventory.name == "default" else folder / self._inventory.name
        if folder.is_dir():
            # PEFT wrote the tensors and chose which, so the schema is left to be read from them.
            partial = folder / f".{SIDECAR}"
            partial.write_bytes(self._sidecar.model_copy(update={"live": None}).as_file())
            partial.replace(folder / SIDECAR)

    def state(self) -> Json:
        exported: Json = {"args": {"base_id": self.base_id}, "attributes": {}}
        if self._inventory and self._sidecar:
            with base_of(self._inventory) as base:
                refuse_if(buffer_problems(self._inventory, base.moved_buffers()), "The checkpoint would be incomplete")
            exported["checkpoint"] = {
                "sidecar": self._sidecar.model_dump(mode="json"),
                "tensors": _hashes(self._inventory),
            }
        return exported


def _hashes(inventory: Inventory) -> dict[str, str]:
    with Runner(1) as runner:
        table = table_of(runner, {key: Resident.of(tensor) for key, tensor in inventory.adapter.items()})
    return {key: row.hash for key, row in table.tensors.items()}
