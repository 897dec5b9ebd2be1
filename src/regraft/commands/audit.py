"""`regraft audit`."""

from typing import Annotated

import regraft
from regraft.commands.transplant import DEFAULT_TRANSPLANT_TOKENS, DONOR_FORMS, TransplantBase
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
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
    Switch,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
    require_tokens,
)


@command("regraft audit HuggingFaceTB/SmolLM2-135M openai-community/gpt2 draft/", has_page=True)
def audit(
    base: TransplantBase,
    donor: Annotated[PathLike, Argument("DONOR", f"{DONOR_FORMS} For added tokens, OUTPUT itself.")],
    output: Annotated[PathLike, Argument("OUTPUT", "The transplant, from any tool.")],
    *,
    text: Annotated[Texts, Option("TEXT", f"Measure bits per byte on this. {TEXT_FORMS}", repeats=True)] = SELF,
    weights_only: Annotated[bool, Switch("Run no model.")] = False,
    max_tokens: MaxTokens = DEFAULT_TRANSPLANT_TOKENS,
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
    from regraft.workspace import Workspace

    with Workspace("audit", locals()) as work:
        from regraft.data.text import pooled, read_texts
        from regraft.vocab.arguments import LEAST_TOKENS, open_donor

        require_tokens(max_tokens, LEAST_TOKENS)
        file = pooled(texts := read_texts(text))
        if weights_only and file:
            raise RegraftError("--weights-only runs no model, so it takes no --text.")
        old, new = work.open_models(f"{output} cannot be audited", base=base, output=output)
        giver = open_donor(donor, wants_weights=False)
        work.add_sources(giver.sources)
        work.add_texts(texts)
        work.use_torch()
        from regraft.vocab.audit import audit_transplant

        return audit_transplant(work, (old, giver, new), file, max_tokens, weights_only=weights_only)
