"""The ``daskstack`` command. Heavy libraries are imported only when a subcommand runs."""

import io
import sys

from daskstack.cli.commands import command
from daskstack.errors import DaskStackError
from daskstack.formatting import escape_text


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot encode must not fail a completed job.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(prog_name="daskstack")
    except DaskStackError as error:
        print(f"Error: {escape_text(error)}", file=sys.stderr)
        sys.exit(2)
