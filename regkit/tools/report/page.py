"""Writes a report's contents into one HTML page."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from pathlib import Path
from string import Template

from regkit.registry.errors import UserError
from regkit.runs.durable import replace_file, writing
from regkit.runs.own_files import check_output
from regkit.tools.report.contents import Contents

_SCRIPTS = ("data", "elements", "plots", "table", "studies", "curves", "sweeps", "panels", "start")


def check_target(out: Path, force: bool) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file: --out {out / 'report.html'}")
    check_output(out, _is_report, force)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(2**16).partition(b"<style>")[0]
    return " · regkit</title>".encode() in head and b"script-src 'sha256-" in head


def write(contents: Contents, out: Path) -> None:
    page, target = render(contents).encode(errors="replace"), out.resolve()
    with writing(out):
        target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, page)


def render(contents: Contents) -> str:
    plotly = _plotly()
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(contents, default=vars, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(contents.title),
        hashes=f"{_csp_hash(plotly)} {_csp_hash(script)}",
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c"),  # so that no text can end its element
        plotly=plotly,
        script=script,
    )


def _asset(name: str) -> str:
    return (files("regkit.tools.report") / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UserError("A report needs plotly. Install it: pip install plotly") from None
    return str(get_plotlyjs()).replace("</script", "<\\/script")


def _csp_hash(script: str) -> str:
    """Return the hash by which the page's Content Security Policy allows a script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
