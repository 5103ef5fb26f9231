"""The `tickwise` command."""

import os
import sys

import typer

from tickwise import __version__
from tickwise.cli import bench, demo, inspect, run
from tickwise.errors import Error
from tickwise.runtime.explain import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (demo.demo, run.run, inspect.explain, inspect.check, bench.bench):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Run an offline neural network as a stream, on native code."""
    if version:
        print(f"tickwise {__version__}")
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="tickwise")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError) as error:
        sys.exit(f"tickwise: {printable(str(error))}")
