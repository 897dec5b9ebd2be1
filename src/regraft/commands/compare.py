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
    TEXT_FORMS,
    AnyBase,
    Argument,
    Device,
    MaxTokens,
    Memory,
    Option,
    PathLike,
    Seed,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
    require_context,
    require_tokens,
)

_LEAST_TOKENS = 32


@command("regraft compare tuned/ base/+adapter/ --max-kl 0.01", has_page=True)
def compare(
    a: Annotated[PathLike, Argument("A", f"The reference. {MODEL_FORMS}")],
    b: Annotated[PathLike, Argument("B", "The model to judge, in any of the same forms.")],
    *more: Annotated[PathLike, Argument("[C]...", "Further models to judge against A.", repeats=True)],
    text: Annotated[Texts, Option("TEXT", f"What to run the models on. {TEXT_FORMS}", repeats=True)] = SELF,
    images: Annotated[PathLike | None, Option("DIR", "Run the models on the images in this folder.")] = None,
    audio: Annotated[PathLike | None, Option("DIR", "Run the models on the recordings in this folder.")] = None,
    max_kl: Annotated[float | None, Option("X", "Exit with 1 if a KL divergence is above this.")] = None,
    min_cosine: Annotated[float | None, Option("X", "Exit with 1 if embeddings' mean cosine is below this.")] = None,
    max_tokens: MaxTokens = DEFAULT_TOKENS,
    context: Annotated[
        int | None,
        Option("N", "The tokens in a passage; by default 512, and in a few enough to pass a sliding window."),
    ] = None,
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
    from regraft.data.text import Text, listed_texts, name_of, read_text
    from regraft.workspace import Workspace

    if max_kl is not None and not max_kl >= 0:
        raise RegraftError(f"--max-kl must be 0 or more, not {max_kl}.")
    if min_cosine is not None and not -1 <= min_cosine <= 1:
        raise RegraftError(f"--min-cosine must be from -1 to 1, not {min_cosine}.")
    require_tokens(max_tokens, _LEAST_TOKENS)
    require_context(context)
    texts = listed_texts(text) or [SELF]
    folders = [read_media(images, "images")] if images else []
    folders += [read_media(audio, "audio")] if audio else []
    if folders and list(map(name_of, texts)) == [SELF]:
        texts = []
    with Workspace("compare", locals()) as work:
        arguments = {f"model {number}": model for number, model in enumerate((a, b, *more), 1)}
        models = work.open_models(f"{', '.join(map(str, (b, *more)))} cannot be compared with {a}", **arguments)
        asks = is_decision_model(models[0].base)
        files = [read_questions(name_of(one)) if asks and name_of(one) != SELF else read_text(one) for one in texts]
        work.add_texts(file for file in files if isinstance(file, Text))
        work.use_torch()
        from regraft.checks.compare import CompareOptions, compare_models

        options = CompareOptions(max_tokens, _LEAST_TOKENS, max_kl, min_cosine, context)
        return compare_models(work, models, [*files, *folders], options)
