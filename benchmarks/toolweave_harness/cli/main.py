"""The `toolweave` command. Only the module of the command that was asked for is imported."""

import importlib
import pkgutil
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..files import InputError
from . import commands

# Plain help, because rich's takes longer to import than a small batch takes to run, and would read
# `[each]` as markup. Plain tracebacks, because locals may hold arguments and keys.
_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}


class _Commands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        names = (module.name for module in pkgutil.iter_modules(commands.__path__))
        unloaded: Any = {name: None for name in names if not name.startswith("_")}
        self.commands = unloaded

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            return None
        single = typer.Typer(**_PLAIN)
        single.command(cmd_name)(importlib.import_module(f"{commands.__name__}.{cmd_name}").command)
        return typer.main.get_command(single)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            from ..terminal import printable

            typer.echo(f"Error: {printable(error, lines=True)}", err=True)
            raise typer.Exit(2) from None


app = typer.Typer(
    name="toolweave",
    cls=_Commands,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_PLAIN,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"toolweave {version('toolweave')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run an LLM's batched tool calls as a dependency graph. Start with `toolweave demo`."""
