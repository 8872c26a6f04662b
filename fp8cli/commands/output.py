"""All terminal output: data goes to stdout, everything else to stderr, and no text is read as markup."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from fp8cli.errors import printable

_PIPE_WIDTH = 200
_WIDTH_BESIDE_NAMES = 42

# Consoles look up sys.stdout and sys.stderr on each write.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def _literal(text: object, style: str = "") -> Text:
    return Text(printable(text), style=style)


def show(text: str = "", style: str = "") -> None:
    """Print a result on stdout."""
    stdout.print(_literal(text, style))


def tell(text: str, style: str = "") -> None:
    """Print progress, a warning or an error on stderr."""
    stderr.print(_literal(text, style))


def show_json(data: Any) -> None:
    sys.stdout.write(json.dumps(data, indent=2) + "\n")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    cells = [[_literal(cell) for cell in row] for row in rows]
    # Names stay on one line, unless that would leave the other columns no room.
    names_fit = all(row[0].cell_len <= stdout.width - _WIDTH_BESIDE_NAMES for row in cells)
    for index, heading in enumerate(headings):
        justify: JustifyMethod = "right" if heading in numeric else "left"
        table.add_column(heading, justify=justify, overflow="fold", no_wrap=index == 0 and names_fit)
    for row in cells:
        table.add_row(*row)
    # A pipe has no width, and a wrapped name cannot be searched for.
    options = stdout.options if stdout.is_terminal else stdout.options.update(width=_PIPE_WIDTH)
    for line in stdout.render_lines(table, options, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        stdout.print(text)


def is_debugging() -> bool:
    return logging.getLogger("fp8cli").isEnabledFor(logging.DEBUG)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(self.format(record), "yellow" if record.levelno >= logging.WARNING else "")
