"""`regraft sae scan`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from regraft.checkpoint.staging import Target
from regraft.data.corpus import Shard, shards_of
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.banks import Origin
from regraft.inputs import open_model
from regraft.options import PathLike
from regraft.sae.opening import open_sae, require_at_least
from regraft.sae.results import ScanResult
from regraft.tensors.reader import Reader


def sae_scan(
    model: PathLike,
    sae: PathLike,
    output: PathLike,
    *,
    text: PathLike,
    layer: int | None = None,
    module: str | None = None,
    center: bool | None = None,
    input_scale: float | None = None,
    window: int = 32,
    top: int = 16,
    maemm: bool = False,
    batch_size: int = 32,
    any_base: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    ray: str | None = None,
    trust_remote_code: bool = False,
) -> ScanResult:
    """Find the windows of a corpus that activate each feature of an SAE most.

    Args:
        model: The model whose activations the SAE reads.
        sae: Its file or folder, as dictionary_learning, SAELens, sparsify or Gemma Scope saves it.
        output: The folder to write.
        text: A file with a document on each line: plain text, or JSON Lines with `text` or `messages`.
        layer: Read the output of this block, counted from 0. By default the SAE's config says where.
        module: Read the output of this module, or with `.input` at the end what goes into it.
        center: Whether each token's mean is taken off first. By default the SAE's config says.
        input_scale: Multiplies the activations before they are encoded.
        window: The tokens in a window.
        top: The windows to keep for each feature.
        maemm: Also write `max_acts.pt` and `sae.pt`, which the maemm trainers load.
        batch_size: The windows in a forward pass.
        any_base: Apply a bound adapter to a base other than its own.
        dry_run: Measure the reconstruction on a sample of the text, and write nothing.
        overwrite: Replace an earlier output.
        resume: Continue an interrupted run from its finished shards of the corpus.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The result does not depend on it.
        memory: The most memory to use, in bytes or as in `"8GB"`.
        ray: The address of a Ray cluster to run on, or `"local"` to start one.
        trust_remote_code: Run the model's own code.
    """
    require_at_least(1, window=window, top=top, batch_size=batch_size)
    shards, files = shards_of(text), open_sae(sae)
    layout = files.ready_to_encode(layer, module, center, input_scale, Origin())
    opened = open_model(model, any_base=any_base)
    sources, corpus = (*opened.sources, files.source), shards[0].file.path
    target = Target.checked(output, sources, overwrite=overwrite, resume=resume, also=[corpus])
    with Runner(workers, memory, ray) as runner:
        documents = _checked(runner, shards)
        runner.use_torch(device)
        from regraft.models.classes import Classes
        from regraft.sae.passes import Windowing
        from regraft.sae.scan import Scanning

        windowing, classes = Windowing(window, top, batch_size), Classes(trust_remote_code)
        files = replace(files, layout=layout)
        scanning = Scanning(runner, classes, opened, files, documents, windowing, maemm=maemm, on_ray=ray is not None)
        if dry_run:
            return scanning.preview(target)
        with runner.staged(target) as stage:
            return scanning.run(stage)


def _checked(runner: Runner, shards: list[Shard]) -> dict[Shard, int]:
    """The number of documents in each shard that has any. A bad line is found now, and not hours into the scan."""

    def each(function: Callable[[Reader, Shard], int]) -> list[int]:
        return runner.run("Reading the text", [Job(function, (own,), len(own.span)) for own in shards], here=True)

    first_lines = accumulate(each(_line_ends), initial=1)
    shards = [replace(shard, first_line=line) for shard, line in zip(shards, first_lines, strict=False)]
    if not (filled := {shard: count for shard, count in zip(shards, each(_documents), strict=True) if count}):
        raise RegraftError(f"{shards[0].file.label} holds no text.")
    return filled


def _line_ends(_: Reader, shard: Shard) -> int:
    return shard.line_ends()


def _documents(_: Reader, shard: Shard) -> int:
    return len(shard.documents())
