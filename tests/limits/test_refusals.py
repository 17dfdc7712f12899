"""Each limit holds under a memory cap. just_below.py has the large inputs that have to work."""

import io
import struct
import zlib
from pathlib import Path

import pytest
from limit_support import IMAGES, capped, code_of, extend, variables
from PIL import Image
from support import add_parts, check, resume, train, write

import regkit
from regkit.sweeps.space import Space

pytestmark = pytest.mark.usefixtures("project")
LONG = "x" * 400_000
KEYS = "{" + ",".join(f"k{n}: 0" for n in range(500)) + "}"
CONFIGS = {
    "size": ("#" * 2**20, "1 MiB"),
    "depth": ("vars: " + "[" * 64 + "]" * 64, "64 levels"),
    "great depth": ("vars: " + "[" * 200_000 + "]" * 200_000, "64 levels"),
    "nodes": ("vars: [" + "0," * 500_000 + "]", "100,000 nodes"),
    "alias of itself": ("vars: &loop [*loop]", "64 levels"),
    "nested aliases": (variables("0", "[*@]", 70), "64 levels"),
    "aliases of lists": (variables("0", "[*@,*@,*@,*@]", 30), "100,000 nodes"),
    "aliases of a text": (variables(LONG, "[*@,*@]", 14), "1 MiB"),
    "merges": (variables(KEYS, "{<<: [*@,*@,*@]}", 30), "100,000 nodes"),
    "interpolated texts": (variables("xxxxxxxx", "'${vars.@}${vars.@}'", 50), "1 MiB"),
    "interpolated lists": (variables("x" * 999, "['${vars.@}','${vars.@}']", 50), "1 MiB"),
    "interpolated depth": (variables("0", "[[[[[[[['${vars.@}']]]]]]]]", 20), "64 levels"),
    "selected text": (variables(LONG, "'" + "${oc.select:vars.@}" * 99 + "'", 3), "1 MiB"),
    "countless look-ups": (variables("''", "'" + "${vars.@}" * 90_000 + "'", 1), "look-ups"),
    # A value made of a secret is never kept, so each use works it out again.
    "secrets": (variables("${oc.env:NO_KEY,''}", "'" + "${vars.@}" * 40 + "'", 9), "look-ups"),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config(kind):
    text, limit = CONFIGS[kind]
    extend(text)
    output = capped("run", "exp.yaml", expect=2)
    assert limit in output.partition("over the limit of")[2]
    assert "exp.yaml" in output
    assert len(output) < 400 and not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["+vars.a=" + "x" * 2**20], "1 MiB"),
        ([f"+vars.{name}={'x' * 4000}" for name in "ab"], "1 MiB"),
        (["+vars" + ".a" * 60_000 + "=1"], "64 levels"),
        (["+vars.a=" + "[" * 64 + "]" * 64], "64 levels"),
        (["+vars.a=" + "[" * 5000 + "]" * 5000], "64 levels"),
        ([text for n in range(40) for text in (f"+vars.a{n}=${{vars}}", f"+vars.a{n}.b=1")], "MiB"),
    ],
    ids=["size", "sum", "key", "depth", "great depth", "copies"],
)
def test_a_config_through_overrides(overrides, limit):
    extend(f"vars: {{texts: [&text {'x' * 26_100}{', *text' * 39}]}}")
    assert limit in capped("check", "exp.yaml", *overrides, expect=2).partition("the limit of")[2]


@pytest.mark.parametrize(
    ("file", "limit"),
    [
        (f"text: {LONG}\ndefaults: [NEXT]", "1 MiB"),
        ("defaults: [NEXT@a, NEXT@b]", "500 included files"),
        ("defaults: [f0]", "include itself"),
    ],
    ids=["sum", "doubling", "cycle"],
)
def test_a_config_through_groups(file, limit):
    for number in range(40):
        write(f"vars/f{number}.yaml", file.replace("NEXT", f"f{number + 1}"))
    write("vars/f40.yaml", "{}")
    extend("defaults: [{vars: f0}]")
    assert limit in capped("check", "exp.yaml", expect=2)


def test_a_config_from_python():
    add_parts("""
        from omegaconf import OmegaConf

        loop, doubled = [], [0]
        loop += [loop, loop]
        for _ in range(60):
            doubled = [doubled, doubled]
        texts = {"v0": "x"} | {f"v{n + 1}": f"${{v{n}}}${{v{n}}}" for n in range(25)}
        part = OmegaConf.create(texts | {"part": {"name": "${v25}"}}).part
        for config in [*({"vars": v} for v in (loop, doubled, ["x" * 10**6] * 10**4)), part]:
            try:
                regkit.run(config)
            except regkit.ConfigError as error:
                print("refused:", str(error).partition("limit of ")[2].partition(".")[0])
        """)
    output = capped("list", "--plugin", "parts.py")
    assert [line[9:] for line in output.splitlines() if line.startswith("refused: ")] == [
        "64 levels",
        "100,000 nodes",
        "1 MiB",
        "1,000 look-ups for one value",
    ]


def test_a_flood_of_mistakes_is_cut_short():
    extend("".join(f"key{number}: 0\n" for number in range(300)))
    with pytest.raises(regkit.ConfigError, match=r"300 mistakes\. The first 50:") as caught:
        check()
    assert str(caught.value).count("has no key") == 50


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["seed=sort(range(1000000000000),reverse=true)"], "1,000,000,000,000 points, over"),
        (["seed=range(10**12)"], "cannot read"),
        (["optimizer.lr=range(0,1,1e-320)"], "over the limit of 10,000"),
        (["optimizer.lr=range(0,inf)"], "finite"),
        ([f"+vars.{name}=range(1000)" for name in "abcd"], "1,000,000,000,000 points, over"),
        ([*(f"+vars.v{n}=a,b" for n in range(40)), "--trials=2"], "over the limit of 10,000"),
    ],
)
def test_a_sweep(overrides, words):
    assert words in capped("sweep", "exp.yaml", *overrides, expect=2)
    assert not Path("runs").exists()


def test_the_limit_of_a_sweep_is_exact_and_can_be_raised(monkeypatch):
    def points(count):
        return len(Space.of("exp.yaml", [f"seed=range({count})"]).grid())

    assert points(10_000) == 10_000
    with pytest.raises(regkit.UserError, match=r"10,001 points.*REGKIT_MAX_SWEEP_POINTS"):
        points(10_001)
    monkeypatch.setenv("REGKIT_MAX_SWEEP_POINTS", "10001")
    assert points(10_001) == 10_001


@pytest.mark.parametrize(("mebibytes", "files"), [(256, 1), (3000, 1), (3000, 300)])
def test_a_snapshot(mebibytes, files):
    code_of(mebibytes, files)
    output = capped("run", "exp.yaml", expect=2)
    assert f"{mebibytes + 1} MiB, over the limit of 256 MiB" in output
    assert "bulk/data" in output and not Path("runs").exists()


def test_stored_code_needs_no_raised_limit(monkeypatch):
    run = train("trainer.steps=1")
    monkeypatch.setenv("REGKIT_MAX_SNAPSHOT_MIB", "0")
    assert resume(run, "trainer.steps=2").step == 2


@pytest.mark.parametrize("variable", ["REGKIT_MAX_SNAPSHOT_MIB", "REGKIT_MAX_SWEEP_POINTS"])
def test_a_limit_that_is_no_number(variable, monkeypatch):
    def use():
        return check()["seed"], Space.of("exp.yaml", ["seed=0,1"]).grid()

    for text in ("lots", "1e6", "-1", "512M", "20,000"):
        monkeypatch.setenv(variable, text)
        with pytest.raises(regkit.UserError, match=f"{variable} is '{text}'.* whole number"):
            use()
    monkeypatch.setenv(variable, "")
    assert use() == (0, [["seed=0"], ["seed=1"]])


def claiming(form, side):
    """A small picture whose header says that it is a large one."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), form, disposal=2)
    raw = bytearray(file.getvalue())
    if form == "png":
        raw[16:24] = struct.pack(">II", side, side)
        raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    else:
        frame = raw.index(b",\0\0\0\0")
        raw[6:10] = raw[frame + 5 : frame + 9] = struct.pack("<HH", side, side)
    return raw


@pytest.mark.parametrize(
    ("form", "side", "scan"),
    [("png", 14_143, True), ("png", 2**31 - 1, False), ("gif", 65_535, True)],
)
def test_an_image(form, side, scan):
    write(f"images/a/big.{form}", "").write_bytes(claiming(form, side))
    overrides = *IMAGES, "~data.val", f"data.train.scan={scan}"
    output = capped("run", "exp.yaml", *overrides, expect=2 if scan else 1)
    assert f"big.{form} is refused" in output
    assert "megapixels, and the limit is 200" in output
