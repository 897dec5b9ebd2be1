"""`regraft transplant`."""

from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    MODEL_FORMS,
    OUTPUT,
    SELF,
    TEXT_FORMS,
    AnyBase,
    Argument,
    Device,
    DryRun,
    MaxTokens,
    Memory,
    Option,
    OutputDType,
    Overwrite,
    PathLike,
    Ray,
    Resume,
    Seed,
    ShardSize,
    Switch,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
    parse_dtype,
    parse_size,
    require_tokens,
)

DEFAULT_TRANSPLANT_TOKENS = 4000
"""Half of what `compare` takes, since three models read it."""
DONOR_FORMS = "Gives the tokenizer: a model in any of the same forms, or a tokenizer alone."
TransplantBase = Annotated[PathLike, Argument("BASE", f"Gives the weights. {MODEL_FORMS}")]


@command("regraft transplant HuggingFaceTB/SmolLM2-135M openai-community/gpt2 -o draft/")
def transplant(
    base: TransplantBase,
    donor: Annotated[PathLike | None, Argument("[DONOR]", DONOR_FORMS)] = None,
    output: Annotated[PathLike | None, OUTPUT] = None,
    *,
    add_tokens: Annotated[
        PathLike | None, Option("FILE", "With no DONOR: add these tokens, one on each line, to BASE's own.")
    ] = None,
    method: Annotated[
        str,
        Option(
            "auto|ridge|omp|nearest|subword|mean",
            "How new rows are made. auto takes ridge, or subword without DONOR's weights, and measures.",
        ),
    ] = "auto",
    k: Annotated[int | None, Option("N", "Neighbours for ridge (64) and nearest (8), or atoms for omp (64).")] = None,
    map: Annotated[
        PathLike | None, Option("FILE", "JSON or YAML that gives tokens a text, whose rows in BASE they take.")
    ] = None,
    text: Annotated[
        Texts | None,
        Option("TEXT", f"Measure bits per byte on this; self is auto's default. {TEXT_FORMS}", repeats=True),
    ] = None,
    max_tokens: MaxTokens = DEFAULT_TRANSPLANT_TOKENS,
    vocab_size: Annotated[int | None, Option("N", "Rows; by default what DONOR's config says.")] = None,
    force: Annotated[bool, Switch("Write a result even if it is worse than mean rows.")] = False,
    any_base: AnyBase = False,
    dtype: OutputDType = None,
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    ray: Ray = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.TransplantResult":
    """Write BASE's weights with DONOR's tokenizer.

    BASE gives the weights, and DONOR the tokenizer. Some tools use these two words the other way round.
    """
    from regraft.workspace import Workspace

    with Workspace("transplant", locals()) as work:
        from regraft.data.text import pooled, read_texts
        from regraft.data.token_lists import read_map
        from regraft.vocab.arguments import LEAST_TOKENS, TransplantOptions, open_new_tokens

        method, shard_size = method.lower(), parse_size(shard_size, "--shard-size")
        file = pooled(texts := read_texts(text))
        measured_on = file.label if file else SELF if texts or method == "auto" else None
        options = TransplantOptions(
            method, k, vocab_size, force, parse_dtype(dtype), shard_size, max_tokens, measured_on
        )
        require_tokens(max_tokens, LEAST_TOKENS)
        if output is None:
            raise RegraftError("Name the folder to write, with `output`.")
        mapping = None if map is None else read_map(map)
        model, new_tokens = work.open_model("base", base), open_new_tokens(work, donor, add_tokens, options)
        work.add_files("map", mapping)
        work.add_texts(texts)
        work.set_output(output)
        with work.hashing(model.base.tensors.values()):
            work.use_torch()
            from regraft.vocab.transplant import transplant_tokenizer
        return transplant_tokenizer(work, model, new_tokens, mapping, file, options)
