"""The commands that set runs side by side. None imports torch."""

import enum
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from regkit.cli.app import Force, app, reporting
from regkit.cli.launching import Better, MeanOver, keys_of
from regkit.registry.errors import UserError

Status = enum.StrEnum("Status", "queued running finished stopped failed dead damaged")


@app.command()
def runs(
    folders: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DIR]...", help="Folders, or URLs of mirrors. Default: runs."),
    ] = None,
    status: Annotated[
        list[Status] | None,
        typer.Option(metavar="STATUS", help=f"Only these: {', '.join(Status)}. Can be repeated."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Of the config or the summary; also != < >."),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A metric or best:METRIC, best first; or a key."),
    ] = None,
    mean_over: MeanOver = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="The other way round.")] = False,
    differing: Annotated[
        bool, typer.Option("--differing", "-d", help="Show the config keys that differ.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print whole records.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print whole records.")] = False,
) -> None:
    """Show a table of runs, or of the points of a sweep or a study."""
    from regkit.runs.mirror.fetching import RECORDS, opened

    with reporting(), opened(folders or ["runs"], RECORDS) as places:
        from regkit.cli import studies, tables
        from regkit.runs import groups, members, records
        from regkit.runs.metrics import BEST
        from regkit.runs.records import run_folders
        from regkit.runs.studies import StudyFolder, is_study
        from regkit.runs.sweeps import SweepFolder, is_sweep

        if as_json and as_csv:
            raise UserError("Choose --json or --csv.")
        with_config = bool(where or sort or differing or as_json or as_csv)
        roots, over = places.folders, keys_of(mean_over)
        is_one_sweep = folders and len(roots) == 1 and is_sweep(roots[0])
        if is_one_sweep and not (with_config or status or reverse):
            print(tables.points(SweepFolder(roots[0]), over))
            return
        is_one_study = len(roots) == 1 and is_study(roots[0])
        if is_one_study and not (with_config or status or reverse or over):
            print(studies.points(StudyFolder(roots[0])))
            return
        paths = members.with_lost_points(roots) if over else list(run_folders(roots))
        found = [records.read(each, with_config) for each in paths]
        is_ranked = over or (sort and sort.startswith(BEST))
        sweep = SweepFolder(roots[0]) if is_one_sweep and is_ranked else None
        if over and not sort:
            names = dict.fromkeys(name for record in found for name in record)
            own = sweep.record["metric"] if sweep else ""
            sort = own if own.removeprefix(BEST) in names else groups.usual_metric(names)
        lower = tables.direction(sort, sweep) if sort else None
        if sort:
            records.add_best_values(found, sort, lower)
        chosen = [record for record in found if not status or record["status"] in status]
        for condition in where or () if found else ():
            kept = {record["run"] for record in records.matching(found, condition)}
            chosen = [record for record in chosen if record["run"] in kept]
        column = records.column_named(sort, found) if sort and found else "created"
        if over:
            everyone, kept = members.read_members(paths), {record["run"] for record in chosen}
            groups.check_keys(over, everyone)
            grouping = groups.Grouping(everyone, over, lambda each: str(each.folder) in kept)
            means = tables.Means(grouping, column if sort else None, lower, reverse)
            if as_json or as_csv:
                keys = [records.CONFIG + key for key in grouping.keys] if differing else None
                shown = list(map(places.with_urls, means.records()))
                print((tables.as_json if as_json else tables.as_csv)(shown, keys), end="")
            else:
                print(means.table())
            return
        chosen = tables.in_order(chosen, column, reverse, lower if column == sort else None)
        chosen = list(map(places.with_urls, chosen))
        keys = records.differing_keys(chosen) if differing else None
        if as_json or as_csv:
            print((tables.as_json if as_json else tables.as_csv)(chosen, keys), end="")
        else:
            print(tables.runs(chosen, [*(keys or ()), *[column] * bool(sort)]))


@app.command()
def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A run folder.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another run folder.")],
    tolerance: Annotated[
        float, typer.Option(min=0, metavar="GAP", help="The largest gap that counts as the same.")
    ] = 0,
) -> None:
    """Compare two runs. Exits 0 if their results are the same, and 1 if not."""
    with reporting():
        from regkit.runs.comparison import compare
        from regkit.runs.folder import RunFolder
        from regkit.runs.text import printable

        inputs, results = compare(RunFolder(first), RunFolder(second), tolerance)
        for section in (*inputs, *results):
            verdict = {True: "same", False: "differs", None: "not compared"}[section.is_same]
            print(printable("\n  ".join([f"{section.title}: {verdict}", *section.lines])))
        verdicts = {section.is_same for section in results} - {None}
        if not verdicts:
            raise UserError("The runs have no results in common to compare.")
        print(f"\nThe results {'differ' if False in verdicts else 'are the same'}.")
        sys.exit(int(False in verdicts))


@app.command()
def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Runs, sweeps, folders of runs, or URLs of mirrors."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")] = Path(
        "report.html"
    ),
    mean_over: MeanOver = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What ranks the runs, or best:NAME. Default: a sweep's."),
    ] = None,
    mode: Better = None,
    force: Force = False,
) -> None:
    """Write one HTML page that compares runs, and opens with no network."""
    with reporting():
        from regkit.runs.creation import local_path
        from regkit.runs.mirror.fetching import RECORDS, opened
        from regkit.runs.text import printable
        from regkit.tools.report import page
        from regkit.tools.report.contents import gather

        local_path(out)
        out = out.expanduser()
        page.check_target(out, force)
        with opened(runs, (*RECORDS, "media/*", "logs/output.log", "logs/rank-0.log")) as places:
            better: Any = mode.value if mode else "auto"
            contents = gather(places.folders, keys_of(mean_over), metric, better, places.url_of)
        page.write(contents, out)
        of_runs = [f"{run.label}: {text}" for run in contents.runs for text in run.damage]
        for text in [*contents.damage, *of_runs]:
            print(printable(text), file=sys.stderr)
        count, size = len(contents.runs), out.stat().st_size / 2**20
        print(printable(f"Wrote {out}: {count} run{'s' * (count != 1)}, {size:.1f} MiB."))
