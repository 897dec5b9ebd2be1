"""`regraft audit`."""

from regraft.data.text import SELF, read_text
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import open_models
from regraft.options import PathLike, require_tokens
from regraft.vocab.donor import open_donor
from regraft.vocab.limits import DEFAULT_TOKENS, LEAST_TOKENS
from regraft.vocab.results import AuditResult


def audit(
    base: PathLike,
    donor: PathLike,
    output: PathLike,
    *,
    text: PathLike = SELF,
    weights_only: bool = False,
    max_tokens: int = DEFAULT_TOKENS,
    any_base: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> AuditResult:
    """Check a transplant that any tool made. The result's `ok` is false if a check fails.

    Args:
        base: The model that gave the weights.
        donor: The model or tokenizer that gave the tokens. After adding tokens, that is the output itself.
        output: The transplant.
        text: A file to measure bits per byte on, or `"self"` to have the base write the text.
        weights_only: Run no model.
        max_tokens: About how much of the text to use.
        any_base: Apply a bound adapter to a base other than its own.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads.
        memory: The most memory to use, in bytes or as in `"8GB"`. A model that would not fit in it is not run.
        seed: For writing and sampling the text, and for the intervals.
        trust_remote_code: Run code that comes with the models or their tokenizers.
    """
    require_tokens(max_tokens, LEAST_TOKENS)
    if weights_only and text != SELF:
        raise RegraftError("--weights-only runs no model, so it takes no --text.")
    file = read_text(text, LEAST_TOKENS)
    old, new = open_models(f"{output} cannot be audited", base, output, any_base=any_base)
    models = (old, open_donor(donor, wants_weights=False), new)
    with Runner(workers, memory) as runner:
        runner.use_torch(device)
        from regraft.vocab.audit import run_audit

        return run_audit(
            runner,
            models,
            file,
            weights_only=weights_only,
            max_tokens=max_tokens,
            seed=seed,
            trust_remote_code=trust_remote_code,
        )
