"""Tables for a notebook."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from regkit.runs.text import cell

_LONGEST_CELL = 120


def html_table(header: Sequence[str], rows: Iterable[Iterable[Any]], caption: str = "") -> str:
    def line(tag: str, values: Iterable[Any]) -> str:
        # MathJax would typeset what stands between two dollar signs of one element.
        texts = (html.escape(cell(each)[:_LONGEST_CELL]) for each in values)
        shown = (text.replace("$", "<span>$</span>") for text in texts)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in shown)}</tr>"

    body = "".join(line("td", row) for row in rows)
    title = f"<caption>{html.escape(caption)}</caption>" * bool(caption)
    return f"<table>{title}<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
