"""Turns declared options into typer flags, and flags back into a command line."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from fp8cli.commands.output import tell
from fp8cli.errors import UsageError, exit_code
from fp8cli.other_names import MOST_LISTED, describe_unknown, hint_for, option_name
from fp8cli.plans.options import PlanOptions
from fp8cli.settings import OptionSpec, Panel, WeightedPath, flag, options_of, require_path, subset
from fp8cli.training.config import PLANNING_OPTIONS, TRAIN_OPTIONS

Command = Callable[..., None]
PATH_METAVARS = ("MODEL", "DIR", "FILE")

MODEL_ARGUMENT = typer.Argument(help=TRAIN_OPTIONS["model"].help, metavar="MODEL")
Model = Annotated[str, MODEL_ARGUMENT]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", metavar="DIR")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the model in that folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

TRUST = subset(TRAIN_OPTIONS, ["trust_remote_code"])
PLANNING_AND_WORKLOAD = PLANNING_OPTIONS | options_of(PlanOptions, panel="Planning")


def with_flags(*groups: Mapping[str, OptionSpec]) -> Callable[[Command], Command]:
    """Give a command a flag for each option that is not already one of its parameters.

    The command receives them as keywords. A flag that was not given is None, so that files and defaults can fill it.
    """

    def declare(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        options = {name: each for group in groups for name, each in group.items() if name not in signature.parameters}
        parameters += map(_parameter, sorted(options.values(), key=lambda each: get_args(Panel).index(each.panel)))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return declare


def with_help(options: Mapping[str, OptionSpec], panel: Panel, **texts: str) -> dict[str, OptionSpec]:
    """Return the named options with the help texts and panel that suit another command."""
    return {name: replace(options[name], help=text, panel=panel) for name, text in texts.items()}


def _parameter(option: OptionSpec) -> inspect.Parameter:
    """Build the keyword parameter from which typer makes a flag. Choices pass as text, and are checked later."""
    is_path = option.item_type in (Path, WeightedPath)
    kind: Any = Path if is_path else str if get_args(option.item_type) else option.item_type
    if get_origin(option.type) is tuple:
        kind = list[kind] if Ellipsis in get_args(option.type) else option.type
    name = flag(option.name) + (f"/{flag(f'no_{option.name}')}" if kind is bool and option.negatable else "")
    names = [name, option.alias] if option.alias else [name]
    metavar = option.metavar or ("FILE" if is_path else None)
    info = typer.Option(*names, help=_help(option), rich_help_panel=option.panel, metavar=metavar)
    annotation = Annotated[kind | None, info]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _help(option: OptionSpec) -> str:
    values = option.default if isinstance(option.default, tuple) else [option.default]
    default = " ".join(str(value) for value in values if value is not None and not isinstance(value, bool))
    text = option.help + (" Default: {default}." if default and "Default:" not in option.help else "")
    return text.format(default=default, choices=" or ".join(", ".join(get_args(option.item_type)).rsplit(", ", 1)))


class CheckingCommand(TyperCommand):
    """A command that checks the raw arguments: typer names only one unknown flag, and takes an empty path for `.`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            if ctx.allow_interspersed_args:  # Otherwise the flags may be those of the user's own command.
                self._refuse_unknown_flags(ctx, args)
            typed, _, _ = self.make_parser(ctx).parse_args(list(args))
            rest = super().parse_args(ctx, args)
            self._refuse_empty_paths(typed)
        except UsageError as error:
            tell(f"Error: {error}", "red")
            raise typer.Exit(exit_code(error)) from error
        return rest

    def _refuse_unknown_flags(self, ctx: Any, args: list[str]) -> None:
        parser = self.make_parser(ctx)
        parser.ignore_unknown_options = True
        before_end = args[: args.index("--")] if "--" in args else args
        typed, left, _ = parser.parse_args(list(before_end))
        arguments = [typed.get(x.name or "") for x in self.params if x.param_type_name == "argument"]
        words = [x.partition("=")[0] for x in (*arguments, *left) if isinstance(x, str) and x.startswith("--")]
        if words:
            known = [option_name(name) for each in self.params for name in each.opts if name.startswith("--")]
            hints = {word: hint_for(word, known, flag) for word in words[:MOST_LISTED]}
            raise UsageError(describe_unknown("The command", "flag", hints))

    def _refuse_empty_paths(self, typed: Mapping[str, Any]) -> None:
        for parameter in self.params:
            if parameter.metavar in PATH_METAVARS:
                flags = [name for name in parameter.opts if name.startswith("-")]
                words = typed.get(parameter.name or "")
                for word in words if isinstance(words, list | tuple) else [words]:
                    require_path(" / ".join(flags) or parameter.metavar, word)


def as_argument(model: str) -> str:
    """Prefix a name that begins with a dash, so that it is not taken for a flag."""
    return f"./{model}" if model.startswith("-") else model


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """Return the command-line words that give these flags."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            for item in value if isinstance(value, list) else [value]:
                words += [flag(name), *map(str, item if isinstance(item, tuple) else [item])]
    return words


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Drop the flags that the user did not give."""
    return {name: value for name, value in flags.items() if value is not None and value != []}
