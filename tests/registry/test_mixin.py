import sys

import pytest
from support import ROOT, call, write

import regkit
from regkit.registry.names import display_name


@pytest.fixture
def Shape():
    class Shape(regkit.RegistryMixin):
        pass

    return Shape


def test_every_way_to_register_and_load(Shape):
    @Shape.register
    class Circle:
        def __init__(self, name="anonymous"):
            self.name = name

    @Shape.register("my box", alias=["cube", "Big_Box"])
    def box(side):
        return side**3

    Shape.register_value(len, name="length")
    assert Shape.registered_names() == ["circle", "my-box", "length"]
    assert Shape.registered_aliases() == ["cube", "big-box"]
    assert Shape.get_value_from_registry("Circle") is Circle
    assert Shape.load("bigbox", side=2) == Shape.load_from_registry(name="my_box", side=2) == 8
    assert Shape.load_from_registry("circle", name="Giotto").name == "Giotto"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("ImageNetDataset", "image-net-dataset"),
        ("image_net dataset", "image-net-dataset"),
        ("MLP", "mlp"),
        ("GPT2Model", "gpt2-model"),
        ("HTTPServer", "http-server"),
        ("Conv2D", "conv2d"),
    ],
)
def test_shown_names(written, shown):
    assert display_name(written) == shown


def test_unknown_name_suggests_and_points_to_other_kinds():
    with pytest.raises(KeyError, match=r"Did you mean 'gpt'\? Choices: cnn, gpt, hf, mlp"):
        regkit.Model.load("gtp")
    with pytest.raises(KeyError, match="registered as: Optimizer"):
        regkit.Model.load("adamw")


def test_a_clash_names_both_places_and_leaves_nothing(Shape):
    line = sys._getframe().f_lineno
    Shape.register_value(min, "low")
    with pytest.raises(KeyError) as caught:
        Shape.register_value(max, "high", alias=["top", "LOW"])
    assert f"min at {__file__}:{line + 1}" in str(caught.value)
    assert f"max at {__file__}:{line + 3}" in str(caught.value)
    assert (Shape.registered_names(), Shape.registered_aliases()) == (["low"], [])


def test_override_replaces_under_the_aliases_too(Shape):
    Shape.register_value(min, "pick", alias="choose-one")
    Shape.register_value(max, "pick", override=True)
    assert Shape.get_value_from_registry("choose_one") is max
    assert Shape.registered_aliases() == ["choose-one"]


def test_a_rerun_cell_replaces_but_a_copy_in_one_file_clashes(Shape):
    scope = {"Shape": Shape, "__name__": "__main__"}
    cell = "@Shape.register\nclass Net:\n    size = {}\n"
    for size in (1, 2):
        exec(compile(cell.format(size), f"<cell {size}>", "exec"), scope)
    assert Shape.load("net").size == 2
    with pytest.raises(KeyError, match="taken"):
        exec(compile(cell.format(3) + cell.format(4), "<cell 3>", "exec"), scope)


def test_subclass_check(Shape):
    Shape.registry_requires_subclass = True
    with pytest.raises(ValueError, match="not a subclass of Shape"):
        Shape.register_value(dict)
    with pytest.raises(ValueError, match="not a subclass of Shape"):
        Shape.load("collections:Counter")
    Shape.register_value(type("Square", (Shape,), {}))
    assert Shape.registered_names() == ["square"]


def test_a_subclass_has_a_registry_of_its_own(Shape):
    Round = type("Round", (Shape,), {})
    Round.register_value(min)
    assert (Round.registered_names(), Shape.registered_names()) == (["min"], [])


@pytest.mark.parametrize("name", ["", "--", "a:b", 3])
def test_impossible_names(Shape, name):
    with pytest.raises(ValueError, match="cannot be a name"):
        Shape.register_value(min, name)


def test_references_are_not_normalised(Shape):
    write("My_Dir/Odd-File.py", "class Outer:\n    class In_ner: pass")
    assert Shape.get_value_from_registry("My_Dir/Odd-File.py:Outer.In_ner").__name__ == "In_ner"
    with pytest.raises(KeyError, match="Did you mean 'OrderedDict'"):
        Shape.load("collections:ordereddict")


def test_works_with_the_standard_library_alone():
    program = """
import regkit
class Codec(regkit.RegistryMixin): pass
Codec.register_value(dict)
print(Codec.load("dict", a=1), Codec.load("collections:Counter"), regkit.Model.registered_names())
"""
    output = call([sys.executable, "-S", "-c", program], env={"PYTHONPATH": str(ROOT)})
    assert output.strip() == "{'a': 1} Counter() ['cnn', 'gpt', 'hf', 'mlp']"


def test_looking_up_a_built_in_imports_that_one():
    program = """
import sys, regkit
regkit.Model.get_value_from_registry("mlp")
print(sorted(name.rpartition(".")[2] for name in sys.modules if ".components.models." in name))
"""
    assert call([sys.executable, "-c", program]).strip() == "['layers', 'mlp']"


def test_decorators_keep_the_type():
    write(
        "typed.py",
        """
        from regkit.registry.mixin import RegistryMixin
        class Kind(RegistryMixin): ...
        @Kind.register
        def bare(x: int) -> str: return ""
        @Kind.register("name", alias="other")
        def called(x: bytes) -> int: return 0
        reveal_type(bare)
        reveal_type(called)
        """,
    )
    output = call(
        [
            "env",
            f"MYPYPATH={ROOT}",
            sys.executable,
            "-m",
            "mypy",
            "typed.py",
            "--follow-imports=silent",
            "--no-site-packages",
        ]
    )
    plain = output.replace("builtins.", "")
    assert "def (x: int) -> str" in plain
    assert "def (x: bytes) -> int" in plain
