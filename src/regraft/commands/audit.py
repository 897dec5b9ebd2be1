"""`regraft audit`."""

from typing import Annotated

import regraft
from regraft.commands.transplant import DONOR_FORMS, TransplantBase
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    SELF,
    AnyBase,
    Argument,
    Device,
    MaxTokens,
    Memory,
    Option,
    PathLike,
    Seed,
    Switch,
    TrustRemoteCode,
    Workers,
    command,
    require_tokens,
)
from regraft.vocab.limits import DEFAULT_TOKENS, LEAST_TOKENS


@command("regraft audit HuggingFaceTB/SmolLM2-135M openai-community/gpt2 draft/", has_page=True)
def audit(
    base: TransplantBase,
    donor: Annotated[PathLike, Argument("DONOR", f"{DONOR_FORMS} For added tokens, OUTPUT itself.")],
    output: Annotated[PathLike, Argument("OUTPUT", "The transplant, from any tool.")],
    *,
    text: Annotated[PathLike, Option("FILE|self", "Plain text or JSON Lines; self has BASE write the text.")] = SELF,
    weights_only: Annotated[bool, Switch("Run no model.")] = False,
    max_tokens: MaxTokens = DEFAULT_TOKENS,
    any_base: AnyBase = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.AuditResult":
    """Check every row of a tokenizer transplant. Exits with 1 if a check fails.

    BASE gave the weights, and DONOR the tokenizer. Some tools use these two words the other way round.
    """
    from regraft.data.text import read_text
    from regraft.engine.runner import Runner
    from regraft.inputs import open_models
    from regraft.vocab.arguments import open_donor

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
