"""`regraft transplant`."""

from regraft.checkpoint.staging import Target
from regraft.data.text import read_text
from regraft.data.token_lists import Listed, read_map, read_tokens
from regraft.engine.digests import hash_jobs
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import Model, open_model
from regraft.options import DEFAULT_SHARD_SIZE, PathLike, parse_dtype, parse_size, require_tokens
from regraft.vocab.donor import open_donor
from regraft.vocab.grafting.settings import DEFAULT_K, Settings
from regraft.vocab.limits import DEFAULT_TOKENS, LEAST_TOKENS
from regraft.vocab.results import TransplantResult


def transplant(
    base: PathLike,
    donor: PathLike | None = None,
    output: PathLike | None = None,
    *,
    add_tokens: PathLike | None = None,
    method: str = "auto",
    k: int | None = None,
    map: PathLike | None = None,
    text: PathLike | None = None,
    max_tokens: int = DEFAULT_TOKENS,
    vocab_size: int | None = None,
    force: bool = False,
    any_base: bool = False,
    dtype: str | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    ray: str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> TransplantResult:
    """Write the base's weights with the donor's tokenizer.

    Args:
        base: Gives the weights.
        donor: Gives the tokenizer. It is a model, or a tokenizer alone.
        output: The folder to write.
        add_tokens: In place of a donor, a file of tokens to add to the base's own tokenizer.
        method: How new rows are made: `auto`, `ridge`, `omp`, `nearest`, `subword` or `mean`.
        k: The neighbours of `ridge` (64) and `nearest` (8), or the atoms of `omp` (64).
        map: A JSON or YAML file that gives tokens a text, from whose rows in the base they are built.
        text: A file to measure bits per byte on, or `"self"`. By default `auto` uses `"self"`, and the others none.
        max_tokens: About how much of the text to use.
        vocab_size: The number of rows; by default what the donor's config says.
        force: Write a result that is worse than mean rows, or whose tokenizer or stored ids could not be kept right.
        any_base: Apply a bound adapter to a base other than its own.
        dtype: That of the output. By default each tensor keeps the base's.
        shard_size: The most tensor data in one file, in bytes or as in `"2GB"`.
        dry_run: Match the tokens and say what would be written.
        overwrite: Replace an earlier output.
        resume: Continue an interrupted run from its finished jobs.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The weights do not depend on it.
        memory: The most memory to use, in bytes or as in `"8GB"`. A model that would not fit in it is not measured.
        ray: The address of a Ray cluster to run the jobs on, or `"local"`. Text is measured in this process.
        seed: For writing and sampling the text, and for the intervals.
        trust_remote_code: Run code that comes with the models or their tokenizers.
    """
    settings = Settings(
        method.lower(),
        k,
        vocab_size,
        force,
        parse_dtype(dtype),
        parse_size(shard_size, "--shard-size"),
        max_tokens,
        seed,
        trust_remote_code,
    )
    require_tokens(max_tokens, LEAST_TOKENS)
    if output is None:
        raise RegraftError("Name the folder to write, with `output`.")
    file = None if text is None else read_text(text, LEAST_TOKENS)
    mapping = None if map is None else read_map(map)
    model, giver = open_model(base, any_base=any_base), _giver(donor, add_tokens, settings)
    sources = model.sources + (giver.sources if isinstance(giver, Model) else ())
    lists = [own.path for own in (file, mapping, giver) if own and not isinstance(own, Model)]
    target = Target.checked(output, sources, overwrite=overwrite, resume=resume, also=lists)
    with Runner(workers, memory, ray) as runner:
        with runner.ahead(hash_jobs(() if dry_run else model.base.tensors.values())):
            runner.use_torch(device)
            from regraft.vocab.transplant import Transplantation

        measures = text is not None or settings.method == "auto"
        transplantation = Transplantation(runner, model, giver, mapping, settings, measures=measures)
        if dry_run:
            return transplantation.preview(target)
        with runner.staged(target) as stage:
            return transplantation.run(stage, file)


def _giver(donor: PathLike | None, add_tokens: PathLike | None, settings: Settings) -> Model | Listed[list[str]]:
    if donor is not None and add_tokens is None:
        return open_donor(donor, wants_weights=settings.may_learn)
    if donor is not None or add_tokens is None:
        raise RegraftError("Give either a DONOR, whose tokenizer replaces the base's, or --add-tokens FILE.")
    if settings.method in DEFAULT_K or settings.k:
        raise RegraftError(
            f"{', '.join(DEFAULT_K)} and --k need a donor's weights. With --add-tokens use subword or mean."
        )
    return read_tokens(add_tokens)
