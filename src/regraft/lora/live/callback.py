"""`BindingCallback`, for `transformers.Trainer`."""

import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from regraft import wording
from regraft.adapters.peft import PREFIX
from regraft.checkpoint.folders import ADAPTER_CONFIG
from regraft.engine.digests import table_of
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json, dump_json, parse_json, parse_versioned
from regraft.formats.sidecar import SIDECAR, Sidecar
from regraft.inputs import open_adapter
from regraft.lora.live.base import base_of
from regraft.lora.live.inventory import Inventory, take_inventory
from regraft.lora.live.validation import buffer_problems, compare, describe
from regraft.options import PathLike
from regraft.tensors.derived import Resident


class BindingCallback(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Binds each checkpoint to its base, and on resuming checks the base and every tensor of the adapter.

    It also stops a run at its start if the checkpoints would lose something, such as an unfrozen norm. The Trainer
    does not tell its callbacks of `save_model`, so follow that with `bind`.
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
                hashes = _hashes(base.runner, inventory)
                if lost := [key for key, saved in earlier["tensors"].items() if hashes.get(key, saved) != saved]:
                    problems.append(f"These did not come back as they were saved: {wording.listing(lost)}.")
                refuse_if(problems, f"Training cannot resume from step {state.global_step}")
            elif state.global_step:
                warnings.warn("The checkpoint is not bound, so its base was not checked.", stacklevel=1)
            self._inventory, self._sidecar = inventory, describe(inventory, base, self.base_id, include=False)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if args.should_save and self._inventory and (self._folder_in(folder) / ADAPTER_CONFIG).is_file():
            self._write_sidecar(self._folder_in(folder))

    def bind(self, folder: PathLike) -> None:
        """Bind what `trainer.save_model(folder)` or `model.save_pretrained(folder)` has just written."""
        if self._inventory is None:
            raise RegraftError("This callback has seen no training. Use AdapterRecord.capture(model).save(folder).")
        adapter = open_adapter(self._folder_in(Path(folder)))
        with base_of(self._inventory) as base:
            problems = list(buffer_problems(self._inventory, base.moved_buffers()))
            live = _hashes(base.runner, self._inventory)
            saved = table_of(base.runner, adapter.tensors).tensors
        if others := [key for key in live if (row := saved.get(PREFIX + key)) is None or row.hash != live[key]]:
            problems.append(f"It does not hold the model's {wording.listing(others, 2)}. Save the model there first.")
        refuse_if(problems, f"{adapter.label} cannot be bound")
        self._write_sidecar(self._folder_in(Path(folder)))

    def state(self) -> Json:
        exported: Json = {"args": {"base_id": self.base_id}, "attributes": {}}
        if self._inventory and self._sidecar:
            with base_of(self._inventory) as base:
                refuse_if(buffer_problems(self._inventory, base.moved_buffers()), "The checkpoint would be incomplete")
                hashes = _hashes(base.runner, self._inventory)
            exported["checkpoint"] = {"sidecar": self._sidecar.model_dump(mode="json"), "tensors": hashes}
        return exported

    def _folder_in(self, folder: Path) -> Path:
        """PEFT saves an adapter with a name of its own in a sub-folder."""
        return folder / self._inventory.name if self._inventory and self._inventory.name != "default" else folder

    def _write_sidecar(self, folder: Path) -> None:
        """PEFT wrote the tensors and chose which, so the schema is left to be read from them."""
        assert self._sidecar is not None
        config = parse_json(folder / ADAPTER_CONFIG, str(folder / ADAPTER_CONFIG))
        partial = folder / f".{SIDECAR}"
        partial.write_bytes(self._sidecar.model_copy(update={"live": None}).describing(config, []).as_file())
        partial.replace(folder / SIDECAR)


def _hashes(runner: Runner, inventory: Inventory) -> dict[str, str]:
    table = table_of(runner, {key: Resident.of(tensor) for key, tensor in inventory.adapter.items()})
    return {key: row.hash for key, row in table.tensors.items()}
