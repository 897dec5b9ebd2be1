"""`regraft compare`."""

from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_TOKENS,
    MODEL_FORMS,
    SELF,
    AnyBase,
    Argument,
    Device,
    MaxTokens,
    Memory,
    Option,
    PathLike,
    Seed,
    TrustRemoteCode,
    Workers,
    command,
    require_tokens,
)

_LEAST_TOKENS = 32


@command("regraft compare tuned/ base/+adapter/ --max-kl 0.01", has_page=True)
def compare(
    a: Annotated[PathLike, Argument("A", f"The reference. {MODEL_FORMS}")],
    b: Annotated[PathLike, Argument("B", "The model to judge, in any of the same forms.")],
    *,
    text: Annotated[PathLike, Option("FILE|self", "Plain text or JSON Lines; self has A write the text.")] = SELF,
    max_kl: Annotated[float | None, Option("X", "Exit with 1 if the KL divergence is above this.")] = None,
    max_tokens: MaxTokens = DEFAULT_TOKENS,
    any_base: AnyBase = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.CompareResult":
    """Run two models on the same text, and say how far B's predictions are from A's."""
    from regraft.checks.results import CompareResult
    from regraft.data.text import read_text
    from regraft.engine.runner import Runner
    from regraft.inputs import open_models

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
