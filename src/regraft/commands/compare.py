"""`regraft compare`."""

from regraft.checks.results import CompareResult
from regraft.data.text import SELF, read_text
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import open_models
from regraft.options import DEFAULT_TOKENS, PathLike, require_tokens

_LEAST_TOKENS = 32


def compare(
    a: PathLike,
    b: PathLike,
    *,
    text: PathLike = SELF,
    max_kl: float | None = None,
    max_tokens: int = DEFAULT_TOKENS,
    any_base: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> CompareResult:
    """Run two models on the same text, and say how far B's predictions are from A's.

    Args:
        a: The reference.
        b: The model to judge. Either may be `BASE+ADAPTER`.
        text: A file of plain text or JSON Lines, or `"self"` to have A write the text.
        max_kl: The result's `ok` is false if the KL divergence is above this.
        max_tokens: About how much of the text to use.
        any_base: Apply a bound adapter to a base other than its own.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads that read the weights.
        memory: The most to use, in bytes or as in `"2GB"`. Models that would not fit are refused.
        seed: For writing and sampling the text, and for the intervals.
        trust_remote_code: Run the models' own code.
    """
    if max_kl is not None and not max_kl >= 0:
        raise RegraftError(f"--max-kl must be 0 or more, not {max_kl}.")
    require_tokens(max_tokens, _LEAST_TOKENS)
    file = read_text(text, _LEAST_TOKENS)
    models = open_models(f"{b} cannot be compared with {a}", a, b, any_base=any_base)
    with Runner(workers, memory) as runner:
        runner.use_torch(device)
        from regraft.checks.compare import compare_live
        from regraft.models.classes import Classes
        from regraft.models.running.footprint import require_room
        from regraft.models.running.live import load_live
        from regraft.models.running.probes import gather

        classes = Classes(trust_remote_code)
        old, new = (model.checkpoint(runner, classes) for model in models)
        require_room(runner, old, new)
        first, second = load_live(runner, classes, old, new.files), load_live(runner, classes, new, old.files)
        probe = gather(first, file, least=_LEAST_TOKENS, most=max_tokens, seed=seed)
        comparison, notes = compare_live(first, second, probe.passages, seed)
    if max_kl is not None and comparison.kl is None:
        raise RegraftError(f"--max-kl cannot be checked: {a} and {b} have different tokenizers, so there is no KL.")
    return CompareResult(
        **dict(comparison),
        a=old.label,
        b=new.label,
        text=file.label if file else SELF,
        max_kl=max_kl,
        ok=max_kl is None or (comparison.kl is not None and comparison.kl.value <= max_kl),
        notes=[*old.notes, *new.notes, *probe.notes, *notes],
        warnings=[*old.warnings, *new.warnings],
    )
