"""`regraft compare`."""

import os
from collections.abc import Sequence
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
    *more: Annotated[PathLike, Argument("[C]...", "Further models to judge against A.", repeats=True)],
    text: Annotated[
        PathLike | Sequence[PathLike],
        Option("FILE|self", "Plain text or JSON Lines; self has A generate the text. May repeat.", repeats=True),
    ] = SELF,
    images: Annotated[PathLike | None, Option("DIR", "Run the models on the images in this folder.")] = None,
    audio: Annotated[PathLike | None, Option("DIR", "Run the models on the recordings in this folder.")] = None,
    max_kl: Annotated[float | None, Option("X", "Exit with 1 if a KL divergence is above this.")] = None,
    min_cosine: Annotated[float | None, Option("X", "Exit with 1 if embeddings' mean cosine is below this.")] = None,
    max_tokens: MaxTokens = DEFAULT_TOKENS,
    any_base: AnyBase = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.CompareResult":
    """Run models on the same inputs, and say how far each one's predictions are from A's."""
    from regraft.checkpoint.decision import is_decision_model
    from regraft.data.media import read_media
    from regraft.data.questions import read_questions
    from regraft.data.text import read_text
    from regraft.workspace import Workspace

    if max_kl is not None and not max_kl >= 0:
        raise RegraftError(f"--max-kl must be 0 or more, not {max_kl}.")
    if min_cosine is not None and not -1 <= min_cosine <= 1:
        raise RegraftError(f"--min-cosine must be from -1 to 1, not {min_cosine}.")
    require_tokens(max_tokens, _LEAST_TOKENS)
    texts = [text] if isinstance(text, str | os.PathLike) else list(text) or [SELF]
    folders = [read_media(images, "images")] if images else []
    folders += [read_media(audio, "audio")] if audio else []
    if folders and texts == [SELF]:
        texts = []
    with Workspace("compare", locals()) as work:
        arguments = {f"model {number}": model for number, model in enumerate((a, b, *more), 1)}
        models = work.open_models(f"{', '.join(map(str, (b, *more)))} cannot be compared with {a}", **arguments)
        asks = is_decision_model(models[0].base)
        files = [read_questions(one) if asks and one != SELF else read_text(one, _LEAST_TOKENS) for one in texts]
        work.add_files("text", *files)
        work.use_torch()
        from regraft.checks.compare import CompareOptions, compare_models

        options = CompareOptions(max_tokens, _LEAST_TOKENS, max_kl, min_cosine)
        return compare_models(work, models, [*files, *folders], options)
