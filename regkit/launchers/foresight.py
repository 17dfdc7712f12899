"""Tells where an experiment will run before its plugins have finished loading."""

from collections.abc import Sequence

from regkit.config.check import Checker
from regkit.config.compose import Source, compose
from regkit.config.interpolation import Resolver
from regkit.config.signatures import signature_of
from regkit.engine.parts import PartBuilder
from regkit.kinds.schema import ExperimentKeys


def runs_in_this_process(source: Source, overrides: Sequence[str]) -> bool:
    """False too for a launcher that cannot be built yet."""
    tree = compose(source, overrides)
    Resolver(tree).resolve(("launcher",))
    known = len(tree.problems)
    annotation = signature_of(ExperimentKeys).arguments["launcher"].annotation
    launcher = Checker(tree).check(annotation, ("launcher",)).value
    if len(tree.problems) > known or not hasattr(launcher, "factory"):
        return False
    return bool(getattr(PartBuilder({}).build(launcher), "is_in_process", False))
