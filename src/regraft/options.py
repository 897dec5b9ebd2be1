"""Declaring an option once, for a function and its command; the options that several share; and reading their values.

A command's signature is its declaration. `--help` imports every one, so this module imports nothing slow.
"""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

from regraft.errors import RegraftError
from regraft.quiet import quietly

PathLike = str | os.PathLike[str]
TextArgument = PathLike | Iterable[Mapping[str, Any]]
"""A file, a folder or `self`; or a list of rows, or a `datasets.Dataset`."""
Texts = TextArgument | Sequence[TextArgument]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Argument:
    """A parameter that the command line takes by its position."""

    metavar: str
    help: str
    repeats: bool = False


@dataclass(frozen=True)
class Option:
    """A parameter that the command line takes after a flag."""

    metavar: str
    help: str
    flag: str | None = None
    """By default the parameter's name. Other spellings follow after spaces."""
    repeats: bool = False
    required: bool = False
    """On the command line, even where the function has a default."""


@dataclass(frozen=True)
class Switch:
    """A flag that takes no value."""

    help: str
    flag: str | None = None


@dataclass(frozen=True)
class Command:
    function: Callable[..., Any]
    description: str
    example: str
    has_page: bool
    """Whether it takes `--html`."""

    @property
    def parameters(self) -> Iterator[tuple[inspect.Parameter, Any, Argument | Option | Switch]]:
        """Each one with its type and its declaration."""
        for parameter in inspect.signature(self.function).parameters.values():
            annotation, declaration = get_args(parameter.annotation)
            yield parameter, annotation, declaration

    def call(self, arguments: dict[str, Any]) -> Any:
        """Call the function with arguments that are all given by name, a `*more` parameter's too."""
        bound = inspect.signature(self.function).bind_partial()
        bound.arguments.update(arguments)
        return self.function(*bound.args, **bound.kwargs)


COMMANDS: dict[str, Command] = {}
"""By their functions' names."""


def command(example: str, *, has_page: bool = False) -> Callable[[_Function], _Function]:
    """Make a function a command too, keep libraries quiet while it runs, and add its options' help to its docstring."""

    def declare(function: _Function) -> _Function:
        function = quietly()(function)
        declared = COMMANDS[function.__name__] = Command(function, inspect.getdoc(function) or "", example, has_page)
        lines = (f"    {parameter.name}: {option.help}" for parameter, _, option in declared.parameters)
        function.__doc__ = "\n".join([declared.description, "", "Args:", *lines])
        return function

    return declare


MODEL_FORMS = "A folder, a weights file, org/name[@revision] on the Hub, BASE+ADAPTER, or a merge's RECIPE.yaml."
TEXT_FORMS = "A file or a folder of text, chats or prompts; self has the model write it. May repeat."
RECIPE_SUFFIXES = (".yaml", ".yml")
MODEL_READERS: dict[str, Callable[[Any, str], Any]] = {}
"""An operation whose result can be a MODEL is listed here, by its file's suffix, since opening cannot import it.

A reader takes the workspace and the argument, and returns a checkpoint.
"""
SELF = "self"
"""In place of a text file: the model generates the text."""

Base = Annotated[PathLike, Argument("BASE", f"The base model. {MODEL_FORMS}")]
Tuned = Annotated[PathLike, Argument("TUNED", "The fine-tune, in any of the same forms.")]
Adapter = Annotated[PathLike, Argument("ADAPTER", "A PEFT folder or a diffusion adapter's file, here or on the Hub.")]
OUTPUT = Option("DIR", "The folder to write.", flag="--output -o", required=True)
Output = Annotated[PathLike, OUTPUT]

Overwrite = Annotated[bool, Switch("Replace an earlier output, and keep any files that you added to it.")]
DryRun = Annotated[bool, Switch("Check the inputs and say what would be done.")]
Resume = Annotated[bool, Switch("Continue an interrupted run from its finished jobs.")]
AnyBase = Annotated[bool, Switch("Apply a bound adapter to a base other than its own.")]
BASE_FORMS = ("trained", "stored", "nf4", "nf4-double", "fp4", "fp4-double", "int8")
BaseAs = Annotated[
    str | None,
    Option(
        "nf4|fp4|int8|stored",
        "How bitsandbytes rounded a QLoRA's base, if its files do not say; nf4-double and fp4-double quantize the "
        "scales too. stored leaves the base as it is.",
    ),
]
Portable = Annotated[bool, Switch("Write only what every runtime reads the same way: linear layers, at one rank.")]
TrustRemoteCode = Annotated[bool, Switch("Run code that comes with a model.")]
OutputDType = Annotated[str | None, Option("fp32|fp16|bf16", "That of the output; by default the weights keep theirs.")]
FactorDType = Annotated[str | None, Option("fp32|fp16|bf16", "That of the factors; fp32 by default.")]
Workers = Annotated[int | None, Option("N", "Threads; by default one for each core, up to 8.")]
Memory = Annotated[
    int | str | None, Option("SIZE", "The most memory to use, as in 2GB; by default the machine's or the container's.")
]
Ray = Annotated[str | None, Option("ADDRESS|local", "Run the jobs on this Ray cluster, or start one.")]

ShardSize = Annotated[int | str, Option("SIZE", "The most tensor data in one file.")]
DEFAULT_SHARD_SIZE = "5GB"
MaxTokens = Annotated[int, Option("N", "About how much of the text to use.")]
DEFAULT_TOKENS = 8000
LEAST_TOKENS, FEWEST_PASSAGES = 100, 8
"""The least text that a fit takes, as a part of it is held out."""
Context = Annotated[int | None, Option("N", "The most tokens that the model reads in one passage; 512 by default.")]
FitTexts = Annotated[
    Texts | None,
    Option("TEXT", "Fit to this: what a model is for, as prompts, chats or text. One for each.", repeats=True),
]
BaseText = Annotated[
    TextArgument | None, Option("TEXT|none", "In a fit, the text on which to stay close to the base; self by default.")
]
FitTokens = Annotated[int | None, Option("N", f"About how much of each text to use; {DEFAULT_TOKENS} by default.")]
Device = Annotated[str, Option("auto|cpu|cuda|mps", "Where to compute.")]
AUTO = "auto"
Seed = Annotated[int, Option("N", "Seeds all randomness.")]
DEFAULT_SEED = 0

_LEAST_CONTEXT = 32
_DTYPE_NAMES = {
    "float32": ("float32", "fp32", "f32"),
    "float16": ("float16", "fp16", "f16"),
    "bfloat16": ("bfloat16", "bf16"),
}


def parse_dtype(dtype: object) -> str | None:
    """The full name of a dtype given as text or as a torch dtype."""
    if dtype is None:
        return None
    typed = str(dtype).lower().removeprefix("torch.")
    for name, forms in _DTYPE_NAMES.items():
        if typed in forms:
            return name
    raise RegraftError(f"--dtype must be float32, float16 or bfloat16 (or fp32, fp16, bf16), not {dtype!r}.")


def parse_choice(typed: str | None, choices: Sequence[str], option: str) -> str | None:
    if typed is not None and str(typed).lower() not in choices:
        raise RegraftError(f"{option} must be {', '.join(choices[:-1])} or {choices[-1]}, not {typed!r}.")
    return typed and typed.lower()


def parse_size(size: int | str, option: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        nbytes = int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        nbytes = 0
    # ByteSize reads a leading number and unit, and would take "1,5GB" for one byte.
    if nbytes <= 0 or not str(size).replace(".", "", 1).replace(" ", "").isalnum():
        raise RegraftError(f"{option} must be a size such as 500MB, 1.5GB or 4GiB, not {size!r}.")
    return nbytes


def parse_weights(weights: str | Sequence[float] | None, count: int) -> list[float]:
    """One number for each input; 1 by default."""
    if weights is None:
        return [1.0] * count
    try:
        numbers = [float(weight) for weight in (weights.split(",") if isinstance(weights, str) else weights)]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise RegraftError(f"--weights must be {count} numbers with commas between, such as 1,-0.5, not {weights!r}.")
    return numbers


def parse_rank(rank: int | str | None) -> int | None:
    if rank is None or str(rank).lower() == "auto":
        return None
    if not str(rank).isdecimal() or int(rank) < 1:
        raise RegraftError(f"--rank must be a whole number from 1 up, not {rank!r}.")
    return int(rank)


def require_tokens(max_tokens: int, least: int = LEAST_TOKENS) -> None:
    if max_tokens < least:
        raise RegraftError(f"--max-tokens must be at least {least}, not {max_tokens}.")


def require_context(context: int | None) -> None:
    if context is not None and context < _LEAST_CONTEXT:
        raise RegraftError(f"--context must be at least {_LEAST_CONTEXT} tokens, not {context}.")
