"""The tokenizer, chat template and generation config of a sum of adapters."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from regraft import wording
from regraft.adapters.adapter import Adapter
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.errors import refuse_if
from regraft.formats.jsonfiles import dump_json
from regraft.models.config_changes import inference_changes
from regraft.workspace import Workspace


def combined_files(work: Workspace, adapters: Sequence[Adapter], weights: Sequence[float], summary: str) -> SideFiles:
    """The heaviest chat adapter's, with every adapter's stop tokens. Other token ids or other maths are refused."""
    refuse_if(_config_clashes(adapters), summary)
    ranked = sorted(zip(adapters, weights, strict=True), key=lambda pair: -pair[1])
    bringing = [Checkpoint(adapter.label, {}, adapter.files, ()) for adapter, _ in ranked if adapter.files]
    if len(bringing) < 2:
        return bringing[0].files if bringing else {}
    ids = {one: work.vocabulary(one).ids if work.vocabulary(one).stored else {} for one in bringing}
    widest = max(bringing, key=lambda one: (len(ids[one]), bool(one.chat_templates)))
    if others := [one.label for one in bringing if not ids[one].items() <= ids[widest].items()]:
        problem = (
            f"{widest.label} and {wording.listing(others)} add different tokens, so an id means something else to "
            "each. `regraft merge BASE+ADAPTER...` aligns them by token."
        )
        refuse_if([problem], summary)

    files: SideFiles = {}
    chats = [one for one in bringing if one.chat_templates]
    # Each is laid over those before it, so the widest gives the tokenizer and the heaviest chat the template.
    for one in [*reversed(bringing), *chats[:1], widest]:
        files = sidefiles.overlay(files, one.files, one.label)
    if chats and widest is not chats[0]:
        template = chats[0].chat_templates.get("default", "").encode()
        files = sidefiles.overlay(files, {"chat_template.jinja": template}, chats[0].label)
    if others := [one.label for one in chats if one.chat_templates != chats[0].chat_templates]:
        work.warnings.append(
            f"The chat templates of {chats[0].label} and {wording.listing(others)} differ. The output has the first."
        )
    return _with_every_stop(work, files, [*chats[:1], *bringing])


def _with_every_stop(work: Workspace, files: SideFiles, bringing: list[Checkpoint]) -> SideFiles:
    stops = [work.vocabulary(one).stops for one in bringing]
    if len({frozenset(ids) for ids in stops if ids}) < 2:
        return files
    generation = sidefiles.read_json(files, sidefiles.GENERATION_CONFIG, bringing[0].label)
    every = list(dict.fromkeys(number for ids in stops for number in ids))
    return {**files, sidefiles.GENERATION_CONFIG: dump_json(generation | {"eos_token_id": every})}


def _config_clashes(adapters: Sequence[Adapter]) -> Iterator[str]:
    configs = {adapter.label: adapter.sidecar.config for adapter in adapters if adapter.sidecar.config}
    for first, second in combinations(configs, 2):
        if fields := [field for field, *_ in inference_changes(configs[first], configs[second])]:
            yield (
                f"The fine-tunes behind {first} and {second} differ in {wording.listing(fields)}, so no config suits "
                "both. Leave one out."
            )
