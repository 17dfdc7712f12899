"""tests/fixtures/public.txt is what has been released. Lines are added to it, and never removed."""

import re
from pathlib import Path

from support import FIXTURES, ROOT, add_parts, mistakes, spawn_script, train, write

RELEASED = set((FIXTURES / "public.txt").read_text().splitlines())


def test_the_surface_is_the_released_one():
    # In a process of its own, where no other test has registered anything.
    today = set(spawn_script(ROOT / "tests/public_surface.py").finish().splitlines())
    may_be_given = {re.sub(r"(argument \d: \w+)\)", r"\1, required)", line) for line in today}
    assert not sorted(RELEASED - today - may_be_given), "Users' programs rely on these."
    assert not sorted(today - RELEASED), "Make these private, or add them to public.txt for good."


def test_the_reference_has_every_python_name():
    """Keys, flags and parts are on the generated pages."""
    names = {
        found[1] for line in RELEASED if (found := re.match(r"regkit[\w.]*\.(?!_)(\w+)", line))
    }
    text = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "contracts.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    assert names
    assert not sorted(name for name in names if not re.search(rf"\b{name}\b", code))


def test_a_plugin_keeps_a_name_that_a_built_in_part_has_taken_since(project):
    plain = Path("parts.py").read_text()
    add_parts("regkit.Dataset.register_value(Rows, 'kfold')")
    assert train("data.train=kfold").status == "finished"
    write("other.py", plain)
    assert "needs 'dataset'" in str(mistakes("plugins=[other.py]", "data.train=kfold"))
