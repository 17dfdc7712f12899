"""Each oracle goes the other way: it writes what regkit reads, or reads what regkit writes."""

import itertools
import math
import re
from datetime import timedelta

from hypothesis import strategies as st
from property_support import for_all

from regkit.config.scalars import parse_duration, to_plain
from regkit.launchers import slurm
from regkit.runtime.world import first_host, tasks_per_node


@st.composite
def bracket(draw):
    """Its text, and the numbers that it stands for."""
    width = draw(st.integers(1, 4))
    spans = draw(
        st.lists(st.tuples(st.integers(0, 120), st.integers(0, 2)), min_size=1, max_size=3)
    )
    spans = [[f"{start + n:0{width}}" for n in range(more + 1)] for start, more in spans]
    written = ",".join("-".join(span[:1] + span[1:][-1:]) for span in spans)
    return f"[{written}]", [number for span in spans for number in span]


@st.composite
def node_list(draw):
    """Its text, and its hosts."""
    word = st.sampled_from(["n", "gpu-", "r1c", "10.0.0.", "a_b"]).map(lambda w: (w, [w]))
    written, hosts = [], []
    for _ in range(draw(st.integers(1, 3))):
        parts = [draw(each) for each in [word, bracket()] * 2][: draw(st.integers(1, 4))]
        written.append("".join(text for text, _ in parts))
        hosts += map("".join, itertools.product(*(names for _, names in parts)))
    return ",".join(written), hosts


@for_all(node_list(), examples=60)
def test_the_first_host(nodes):
    assert first_host(nodes[0]) == nodes[1][0]


@for_all(st.lists(st.sampled_from([1, 2, 16, 128]), min_size=1, max_size=30))
def test_tasks_per_node(counts):
    runs = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
    assert tasks_per_node(",".join(f"{n}(x{k})" if k > 1 else f"{n}" for n, k in runs)) == counts


@for_all(st.sets(st.integers(0, 25), min_size=1))
def test_an_array_has_exactly_its_points(numbers):
    ends = [list(map(int, part.split("-"))) for part in slurm.ranges(numbers).split(",")]
    assert [n for span in ends for n in range(span[0], span[-1] + 1)] == sorted(numbers)


@for_all(st.integers(0, 400), st.integers(0, 99), *[st.integers(0, 59)] * 2, st.integers(0, 999))
def test_a_time_keeps_its_length(days, hours, minutes, seconds, milliseconds):
    whole = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    assert parse_duration(f"{days}-{hours}:{minutes:02}:{seconds:02}").total_seconds() == whole
    time = parse_duration(f"{days}d{hours}H {minutes}min{seconds}s{milliseconds}ms")
    assert time == timedelta(seconds=whole, milliseconds=milliseconds)
    assert parse_duration(to_plain(time)) == time
    clock = re.fullmatch(r"(?:(\d+)-)?([01]\d|2[0-3]):([0-5]\d):([0-5]\d)", slurm.duration(time))
    asked = sum(
        int(n) * unit for n, unit in zip(clock.groups(0), (86400, 3600, 60, 1), strict=True)
    )
    assert asked == whole + math.ceil(milliseconds / 1000)
