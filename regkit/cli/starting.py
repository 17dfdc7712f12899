"""`regkit new`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from regkit.cli.app import app, reporting
from regkit.registry.errors import UserError


@app.command()
def new(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a small project that runs at once."""
    with reporting():
        from regkit.config.locations import SHIPPED
        from regkit.runs.durable import writing

        sources = sorted(filter(Path.is_file, (SHIPPED / "starter").iterdir()))
        files = {folder / each.name.replace("gitignore", ".gitignore"): each for each in sources}
        if taken := [file.name for file in files if file.exists()]:
            raise UserError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for file, source in files.items():
                file.write_bytes(source.read_bytes())
        print(f"Made {', '.join(file.name for file in files)}. Next:\n")
        print(f"  cd {shlex.quote(str(folder))}\n  regkit run exp.yaml")
        print("  regkit sweep exp.yaml model.width=8,64 optimizer.lr=1e-3,1e-2 --out runs/first")
        print("  regkit report runs/first --out report.html")
