"""The command line. Each command imports what it needs as it runs, so that `--help` is instant."""

import atexit
import gc
import os
import sys

import typer

from agem.cli import looking, operating, running
from agem.errors import AgemError, describe
from agem.privacy import redact

app = typer.Typer(
    help="Keep an image-retrieval index fresh, and audit it before it goes live.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (running.app, looking.app, operating.app):
    app.add_typer(commands)


def main() -> None:
    # torch and Prefect make a million lasting objects. Sweeping them costs most of a second, at start and at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="agem")
    except Exception as error:
        if os.environ.get("AGEM_DEBUG"):
            raise
        from agem.cli.output import fail

        if isinstance(error, AgemError):
            fail(str(error))
            sys.exit(error.exit_code)
        where = f": {error.filename}" if isinstance(error, OSError) and error.filename else ""
        hint = "" if isinstance(error, OSError) else f" ({type(error).__name__}; AGEM_DEBUG=1 shows where)"
        fail(redact(f"{describe(error)}{where}{hint}"))
        sys.exit(1)
