"""The same examples on every run, and text that shells, SLURM and spreadsheets treat specially."""

from hypothesis import HealthCheck, given, settings, strategies as st

PIECES = [
    *"'\"\\ \t\n\r#%$=+-@~*?!&|;:,.()[]{}<>/aé0",
    *("$(touch ran)", "`touch ran`", "${HOME}", "%j", "../", "<script>", "[red]", "[/]"),
    *("\x1b[31m", "\x85", "\xa0", "\u2028", "\u201c", "\u201d", "1e3", "null", "no", "\U0001f600"),
]
awkward = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


def for_all(*strategies, examples=100):
    chosen = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(*strategies)(test))
