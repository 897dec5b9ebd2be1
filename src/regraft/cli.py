"""The `regraft` command, made from the declarations of the functions in `commands`."""

import gc
import inspect
import io
import os
import re
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

import regraft
from regraft.errors import RegraftError
from regraft.options import COMMANDS, Argument, Command, Option, Switch

FAULT_FOUND, REFUSED, CRASHED, INTERRUPTED = 1, 2, 70, 130
_JOBS = {
    "Merge models": ("merge", "moe", "soup"),
    "Extract and use adapters": (
        *("extract", "apply"),
        *("adapter bind", "adapter check", "adapter combine", "adapter resize", "adapter convert"),
    ),
    "Ship a model": ("prune", "quantize", "calibrate"),
    "Check a model": ("compare", "diff", "inspect", "verify", "report"),
    "Change a tokenizer": ("transplant", "audit"),
    "Make datasets from SAE features": ("sae scan", "sae bank", "sae score", "sae show"),
}
_NAMES = [name for names in _JOBS.values() for name in names]
_GROUPS = {
    "adapter": "Bind, check, combine, resize and convert adapters.",
    "sae": "From a sparse autoencoder and some text to a vec bank and a score.",
}
_AS_JSON = Switch("Print the result as JSON.", flag="--json")
_HTML = Option("FILE", "Also write the result as a page, with pictures.")


def main() -> None:
    # torch and transformers create a million long-lived objects. By default the collector walks them again and again
    # while they are imported, and once more on exit.
    gc.set_threshold(200_000, 50, 50)
    # With huge pages, torch gets a large tensor's memory three times as fast.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN and torch each keep a kernel of 0.6 MB for 1,024 shapes of product, and more text brings more shapes.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show an arrow, or a token.
    try:
        app(prog_name="regraft")
    finally:
        gc.freeze()


def _run(name: str, command: Command, given: dict[str, Any]) -> int:
    """Call a command's function, show its progress and its result or error, and return the exit status."""
    from regraft.engine import progress
    from regraft.views.progress import TerminalDisplay
    from regraft.views.text import console, labelled

    as_json, page = given.pop("as_json"), given.pop("html", None)
    arguments = {parameter: value for parameter, value in given.items() if value is not None}
    stderr, display = console(stderr=True), TerminalDisplay()
    shown = progress.display.set(display)
    try:
        if as_json:
            _require_unicode(arguments.values())
        result = command.call(arguments) if page is None else _with_page(command, arguments, page)
        for note in result.notes:
            stderr.print(labelled("note", note, "cyan"))
        for warning in result.warnings:
            display.warn(warning)
        _print(name, result, as_json=as_json)
    except (RegraftError, OSError) as error:
        stderr.print(labelled("error", str(error), "bold red"))
        return REFUSED
    except KeyboardInterrupt:
        stderr.print("Interrupted. Add --resume to continue from here." if "resume" in given else "Interrupted.")
        return INTERRUPTED
    finally:
        progress.display.reset(shown)
    return 0 if getattr(result, "ok", True) else FAULT_FOUND


def _require_unicode(arguments: Iterable[Any]) -> None:
    """Python keeps the bytes of an argument that is not UTF-8 as lone surrogates, which JSON cannot hold."""
    for word in (word for argument in arguments for word in (argument if isinstance(argument, list) else [argument])):
        if re.search("[\ud800-\udfff]", str(word)):
            raise RegraftError(f"{word} is not valid UTF-8, so --json cannot print it. Rename it, or leave out --json.")


def _print(name: str, result: Any, *, as_json: bool) -> None:
    from pydantic_core import PydanticSerializationError

    from regraft.views import view_of_command
    from regraft.views.text import console, printable_json

    try:
        if as_json:
            typer.echo(printable_json(result.model_dump_json(indent=2)))
        else:
            for part in view_of_command(name)(result):
                console().print(part)
    except OSError as error:
        with suppress(OSError):  # On exit Python would try the buffered text again, and print a traceback.
            sys.stdout.close()
        raise RegraftError(f"regraft {name} finished, but its result could not be printed: {error.strerror}.") from None
    except PydanticSerializationError:
        raise RegraftError(
            f"regraft {name} finished, but its result holds a name that is not valid UTF-8. Leave out --json."
        ) from None


def _with_page(command: Command, arguments: dict[str, Any], file: str) -> Any:
    from regraft.views.report import writable_page

    writable_page(file)  # Before the work, which may take long.
    result = command.call(arguments)
    regraft.report(result, file)
    return result


def _callback(name: str, command: Command) -> Callable[..., None]:
    """A function with the signature that typer reads."""

    def callback(**given: Any) -> None:
        try:
            status = _run(name, command, given)
        except KeyboardInterrupt:
            status = INTERRUPTED
        except BaseException:  # Python would exit with 1, which says that a check found a fault. Rust panics too.
            with suppress(OSError):
                traceback.print_exc()
                sys.stderr.write(f"error: regraft {name} crashed, which is no verdict on its input.\n")
            status = CRASHED
        if status:
            raise typer.Exit(status)

    parameters = list(_parameters(command))
    vars(callback)["__signature__"] = inspect.Signature(parameters)
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return callback


def _parameters(command: Command) -> Iterator[inspect.Parameter]:
    for parameter, annotation, declared in command.parameters:
        default = None if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
        yield _parameter(parameter.name, annotation, declared, default)
    yield _parameter("as_json", bool, _AS_JSON, default=False)
    if command.has_page:
        yield _parameter("html", str, _HTML, default=None)


def _parameter(name: str, annotation: Any, declared: Argument | Option | Switch, default: Any) -> inspect.Parameter:
    if isinstance(declared, Argument):
        info = typer.Argument(metavar=declared.metavar, help=declared.help)
    else:
        flags = (declared.flag or f"--{name.replace('_', '-')}").split()
        info = typer.Option(*flags, metavar=getattr(declared, "metavar", None), help=declared.help)
    kind: Any = _typed_as(annotation)
    if getattr(declared, "repeats", False):
        kind, default = list[kind], [default] if isinstance(default, str) else default or None
    if getattr(declared, "required", False):
        default = inspect.Parameter.empty
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def _typed_as(annotation: Any) -> type:
    """A parameter that takes only numbers or a boolean is parsed here. Any other gets the text as it was typed."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kinds = {get_args(member)[0] if get_args(member) else member for member in members} - {NoneType}
    return kinds.pop() if kinds in ({bool}, {int}, {float}) else str


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"regraft {regraft.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _command(name: str) -> Command:
    return COMMANDS[getattr(regraft, name.replace(" ", "_")).__name__]


class _ListedByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _NAMES))
        for job, names in _JOBS.items():
            with formatter.section(job):
                summaries = (re.split(r"(?<=\.)\s", _command(name).description)[0] for name in names)
                formatter.write_dl([(name.ljust(width), line) for name, line in zip(names, summaries, strict=True)])


class _EachOptionOnce(TyperCommand):
    """The parser would keep an option's last value, and drop the others without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not (option.multiple or ctx.resilient_parsing):
                ctx.fail(f"{' or '.join(option.opts)} is given {times} times, and does not repeat. Give it once.")
        return super().parse_args(ctx, args)


def _build() -> typer.Typer:
    root = typer.Typer(
        cls=_ListedByJob,
        callback=_root,
        help="Checkpoint surgery that proves its work.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    groups = {"": root} | {name: typer.Typer(help=text, no_args_is_help=True) for name, text in _GROUPS.items()}
    for name in _GROUPS:
        root.add_typer(groups[name], name=name)
    for name in _NAMES:
        command = _command(name)
        group, _, word = name.rpartition(" ")
        example = f"Example: {command.example}"
        register = groups[group].command(word, cls=_EachOptionOnce, help=command.description, epilog=example)
        register(_callback(name, command))
    return root


app = _build()
