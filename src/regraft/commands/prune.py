"""`regraft prune`."""

from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    MODEL_FORMS,
    SELF,
    TEXT_FORMS,
    AnyBase,
    Argument,
    Context,
    Device,
    DryRun,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Resume,
    Seed,
    ShardSize,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
    parse_size,
    require_context,
    require_tokens,
)

_TOKENS = 16_000
_Amount = int | float | str | None


@command("regraft prune model/ --experts 75% --text code.jsonl -o smaller/")
def prune(
    model: Annotated[PathLike, Argument("MODEL", MODEL_FORMS)],
    output: Output,
    *,
    experts: Annotated[_Amount, Option("N|N%", "The experts that each layer keeps.")] = None,
    layers: Annotated[_Amount, Option("N|N%", "The layers to keep.")] = None,
    vocabulary: Annotated[_Amount, Option("N|N%", "The tokens to keep.")] = None,
    text: Annotated[
        Texts | None, Option("TEXT", f"What the model is for; self by default. {TEXT_FORMS}", repeats=True)
    ] = None,
    max_tokens: Annotated[
        int | None, Option("N", f"About how much of each text to use; by default {_TOKENS} of all together.")
    ] = None,
    context: Context = None,
    any_base: AnyBase = False,
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.PruneResult":
    """Keep the experts, layers or tokens that a text needs most, repair the rest, and say what it cost."""
    from regraft.workspace import Workspace

    with Workspace("prune", locals()) as work:
        from regraft.data.text import listed_texts, name_of, read_texts
        from regraft.pruning.request import PruneRequest, parse_amount

        asked = {"experts": experts, "layers": layers, "vocabulary": vocabulary}
        amounts = {part: parse_amount(amount, f"--{part}") for part, amount in asked.items()}
        if not any(amounts.values()):
            raise RegraftError("Say what to keep, such as --experts 75%, --layers 24 or --vocabulary 32000.")
        listed = listed_texts(text) or [SELF]
        tokens = max(_TOKENS // len(listed), _TOKENS // 4) if max_tokens is None else max_tokens
        require_tokens(tokens)
        require_context(context)
        shard_size = parse_size(shard_size, "--shard-size")
        work.add_texts(texts := read_texts(listed))
        opened = work.open_model("model", model)
        work.set_output(output)
        with work.hashing(value for source in opened.sources for value in source.stored):
            from regraft.pruning.prune import prune_model

        request = PruneRequest(**amounts, texts=texts, max_tokens=tokens, context=context, shard_size=shard_size)
        options = asked | {"text": list(map(name_of, listed)), "max_tokens": tokens, "context": context, "seed": seed}
        return prune_model(work, opened, request, options)
