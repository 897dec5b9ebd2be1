"""A model's vision tower and projector as the second GGUF file that llama.cpp takes with `--mmproj`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.lineage import header_of
from regraft.encoding.encoders import as_ggml_type
from regraft.engine.writer import Plan
from regraft.errors import RegraftError, refuse_if
from regraft.exporting.gguf.export import FILE_TYPE, file_type_of
from regraft.formats.gguf.file import Gguf, GgufFile, Metadata, TensorType, read_gguf
from regraft.formats.gguf.routes import Route
from regraft.formats.gguf.towers import PATCHES, ROW_BREAK, TOWERS, Pixels, Tower, plain_name
from regraft.formats.jsonfiles import validated
from regraft.models import roles
from regraft.tensors.arrays import Widened, reshaped
from regraft.tensors.value import File, Value
from regraft.workspace import Workspace

# llama.cpp convolves, adds or transposes these, which not every backend does in 16 bits.
_ALWAYS_F32 = ("v.patch_embd.", "v.position_embd.", "mm.input_projection.")
_LEND = "Name the model that it was made from with --base, which lends what is missing."


@dataclass(frozen=True)
class Mmproj:
    fields: Metadata
    weights: Mapping[str, Value]
    """By their names in the file, and not yet rounded."""
    taken: Mapping[str, list[str]]
    """Each tensor of the model's tower, and its names in the file. One that the model never runs has none."""

    def plan(self, file: str, type_name: str, about: Metadata) -> Plan:
        """With the matrices in one of the float types."""
        tensors, types = {}, {}
        for name, value in self.weights.items():
            is_narrow = len(value.spec.shape) > 1 and not name.startswith(_ALWAYS_F32)
            types[name] = stored = TensorType(type_name if is_narrow else "F32", value.spec.shape)
            tensors[name] = as_ggml_type(value, type_name, name) if is_narrow else Widened(stored.spec, value)
        fields = self.fields | about | {FILE_TYPE: file_type_of(type_name)}
        return Plan({file: tensors}, {}, {file: Gguf(fields, types)})


def mmproj_of(work: Workspace, model: Checkpoint, base: Checkpoint | None) -> Mmproj | None:
    """None if there is no tower that llama.cpp can run. The `base` lends what the model was saved without."""
    sources = [model] if base is None else [model, base]
    described, embedding = next(filter(_describes_tower, sources), None), roles.embedding_of(model)
    if described is None or embedding is None:
        return None
    tower = TOWERS[described.config["model_type"]].of(described.config, described.label)
    tensors = {plain_name(name): one.tensors[name] for one in sources[::-1] for name in _names_in(tower, one)}
    if not tensors:
        work.warnings.append(f"{model.label} was saved without its vision tower, so it cannot see. {_LEND}")
        return None
    table = model.tensors[embedding]
    rows, width = table.spec.shape
    row_break = work.vocabulary(model).id_of(tower.row_break)
    causes = list(tower.inexpressible(described.config))
    if tower.row_break and row_break not in range(rows):
        causes.append(f"its tokenizer has no {tower.row_break}")
    routes = {} if causes else _checked_routes(tower, tensors, width, model.label)
    homes: dict[str, list[str]] = {name: [] for name in tensors}
    for name, route in routes.items():
        for source in route.sources:
            homes[source].append(name)
    if routes and (unplaced := [name for name in tensors if not (homes[name] or name.startswith(tower.unused))]):
        causes.append(f"llama.cpp has no place for {wording.kinds(unplaced, 3)}")
    if causes:
        work.warnings.append(f"There is no mmproj for the vision tower of {described.label}: {'; '.join(causes)}.")
        return None

    weights = {name: route.convert(tensors) for name, route in routes.items()}
    weights[PATCHES] = reshaped(weights[PATCHES], tower.kernel)
    if row_break is not None:
        weights[ROW_BREAK] = reshaped(table, (width,), row_break * width)
    taken = {name: homes.pop(plain_name(name)) for name in _names_in(tower, model)}
    if base and (lent := [name for name, home in homes.items() if home]):
        part = wording.kinds(lent, 3) if taken else "the vision tower"
        work.notes.append(f"Took {part} from {base.label}, since {model.label} was saved without it.")
    return Mmproj(tower.fields(width) | _pixels(work, tower, sources).fields, weights, taken)


def mmproj_beside(model: Checkpoint, width: int) -> GgufFile | None:
    """The most exact of the mmproj files in a GGUF's folder that suit a language model of this width."""
    folder = model.sources[0].location.path
    paths = sorted(folder.glob("*mmproj*.gguf")) if header_of(model.sources[0]) and folder.is_dir() else []
    files = (read_gguf(File.at(path, f"{path.name} in {model.label}")) for path in paths)
    fitting = (file for file in files if file.fields.get("clip.vision.projection_dim") == width)
    return max(fitting, key=lambda file: file.file.size, default=None)


def _describes_tower(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return str(config.get("model_type")) in TOWERS and isinstance(config.get("vision_config"), dict)


def _names_in(tower: Tower, checkpoint: Checkpoint) -> list[str]:
    names = (name for name in checkpoint.root_tensors if plain_name(name).startswith(tower.parts))
    return [name for name in names if not roles.STALE_BUFFERS.search(name)]


def _checked_routes(tower: Tower, tensors: Mapping[str, Value], text_width: int, label: str) -> dict[str, Route]:
    summary = f"The vision tower of {label} cannot be written"
    # Routes list every layer and reordered row, so no size is believed that these tensors could not hold.
    elements = sum(value.spec.numel for value in tensors.values())
    if tower.num_hidden_layers > len(tensors) or math.prod(tower.kernel) > elements:
        raise RegraftError(f"{summary}: its config states more than it has weights for. {_LEND}")
    routes, problems = tower.routes(text_width), []
    shapes = {source: shape for route in routes.values() for source, shape in route.sources.items()}
    if missing := [name for name in shapes if name not in tensors]:
        problems.append(f"It lacks {wording.listing(missing, 3)}. {_LEND}")
    if misshapen := [name for name, value in tensors.items() if value.spec.shape != shapes.get(name, value.spec.shape)]:
        problems.append(
            f"The shape of {wording.listing(misshapen, 3)} does not fit its config and a language model of width "
            f"{text_width:,}."
        )
    refuse_if(problems, summary)
    return routes


def _pixels(work: Workspace, tower: Tower, sources: Sequence[Checkpoint]) -> Pixels:
    for source in sources:
        stated = source.json("processor_config.json").get("image_processor") or source.json("preprocessor_config.json")
        if stated and isinstance(stated, dict):
            given = {key: value for key, value in stated.items() if value is not None}
            return validated(Pixels, dict(tower.pixels) | given, f"The image processor of {source.label}")
    work.notes.append(f"{sources[0].label} has no image processor, so pixels are normalized as its family's are.")
    return tower.pixels
