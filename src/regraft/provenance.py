"""A command's inputs, as its receipt describes them."""

from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.engine.digests import block_hashes, digest_files
from regraft.engine.runner import Runner
from regraft.formats.receipt import Input
from regraft.tensors.reader import refuse_non_finite


def describe_inputs(runner: Runner, role: str, checkpoint: Checkpoint, fingerprint: str | None = None) -> list[Input]:
    """A checkpoint's sources, for a receipt. Any of their values that is not finite is refused."""
    require_finite(runner, checkpoint.sources)
    further = "adapter" if checkpoint.sources[0].weights else "parent"  # A recipe has no weights of its own.
    return [
        Input(
            role=role if place == 0 else f"{role} {further}",
            source=source.location.label,
            revision=source.location.revision,
            fingerprint=fingerprint,
            files=digest_files(runner, source.weights, source.files),
            decoded=sorted(source.decoded) or None,
        )
        for place, source in enumerate(checkpoint.sources)
    ]


def require_finite(runner: Runner, sources: tuple[Source, ...]) -> None:
    # Codes are no numbers, whichever dtype holds them. They are checked as they are decoded.
    stored = [value for source in sources for value in source.stored if value.name not in source.decoded]
    hashes = block_hashes(runner, stored)
    for value in stored:
        if not all(block.finite for block in hashes[value]):
            refuse_non_finite(value)
