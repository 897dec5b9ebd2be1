"""The tokenizer commands."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

import regraft
from regraft.cli import options
from regraft.cli.running import run
from regraft.vocab.limits import DEFAULT_TOKENS

commands = Typer()

Base = Annotated[str, Argument(metavar="BASE", help=f"Gives the weights. {options.MODEL_FORMS}")]
_DONOR = "Gives the tokenizer: a model in any of the same forms, or a tokenizer alone."


@commands.command(epilog="Example: regraft transplant HuggingFaceTB/SmolLM2-135M openai-community/gpt2 -o draft/")
def transplant(
    context: Context,
    base: Base,
    output: options.Output,
    donor: Annotated[str | None, Argument(metavar="[DONOR]", help=_DONOR)] = None,
    add_tokens: Annotated[
        str | None, Option(metavar="FILE", help="With no DONOR: add these tokens, one on each line, to BASE's own.")
    ] = None,
    method: Annotated[
        str,
        Option(
            metavar="auto|ridge|omp|nearest|subword|mean",
            help="How new rows are made. auto takes ridge, or subword without DONOR's weights, and measures.",
        ),
    ] = "auto",
    k: Annotated[
        int | None, Option("--k", metavar="N", help="Neighbours for ridge (64) and nearest (8), or atoms for omp (64).")
    ] = None,
    map: Annotated[
        str | None, Option(metavar="FILE", help="JSON or YAML that gives tokens a text, whose rows in BASE they take.")
    ] = None,
    text: Annotated[
        str | None,
        Option(metavar="FILE|self", help="Measure bits per byte on this, or on what BASE writes (auto's default)."),
    ] = None,
    max_tokens: options.MaxTokens = DEFAULT_TOKENS,
    vocab_size: Annotated[int | None, Option(metavar="N", help="Rows; by default what DONOR's config says.")] = None,
    force: Annotated[bool, Option("--force", help="Write a result even if it is worse than mean rows.")] = False,
    dtype: Annotated[
        str | None, Option(metavar="fp32|fp16|bf16", help="That of the output; by default BASE's.")
    ] = None,
    shard_size: options.ShardSize = "5GB",
    any_base: options.AnyBase = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write BASE's weights with DONOR's tokenizer.

    BASE gives the weights, and DONOR the tokenizer. Some tools use these two words the other way round.
    """
    from regraft.views.vocab import show_transplant

    run(regraft.transplant, context.params, show_transplant)


@commands.command(epilog="Example: regraft audit HuggingFaceTB/SmolLM2-135M openai-community/gpt2 draft/")
def audit(
    context: Context,
    base: Base,
    donor: Annotated[str, Argument(metavar="DONOR", help=f"{_DONOR} For added tokens, OUTPUT itself.")],
    output: Annotated[str, Argument(metavar="OUTPUT", help="The transplant, from any tool.")],
    text: Annotated[
        str, Option(metavar="FILE|self", help="Plain text or JSON Lines; self has BASE write the text.")
    ] = "self",
    weights_only: Annotated[bool, Option("--weights-only", help="Run no model.")] = False,
    max_tokens: options.MaxTokens = DEFAULT_TOKENS,
    any_base: options.AnyBase = False,
    as_json: options.AsJson = False,
    html: options.Html = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check every row of a tokenizer transplant. Exits with 1 if a check fails.

    BASE gave the weights, and DONOR the tokenizer. Some tools use these two words the other way round.
    """
    from regraft.views.vocab import show_audit

    run(regraft.audit, context.params, show_audit)
