"""Tables of text, for a terminal and for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()
    """The columns that align to the right."""
    footer: Sequence[str] = ()
    """Sentences below the table."""

    def text(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join((cell.rjust if i in self.numeric else cell.ljust)(widths[i]) for i, cell in enumerate(row))
            for row in rows
        ]
        return "\n".join([*map(str.rstrip, lines), *([""] if self.footer else []), *self.footer])

    def html(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            sides = ["right" if i in self.numeric else "left" for i in range(len(row))]
            cells = [
                f'<{tag} style="text-align:{side};white-space:pre-wrap">{escape(cell)}</{tag}>'
                for side, cell in zip(sides, row, strict=True)
            ]
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        footer = "".join(f"<p>{escape(sentence)}</p>" for sentence in self.footer)
        return f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>{footer}"


def shortened(text: str, most: int = 72) -> str:
    """Without its middle, where a path has its folders."""
    return text if len(text) <= most else f"{text[: most // 2 - 3]}...{text[-(most // 2) :]}"
