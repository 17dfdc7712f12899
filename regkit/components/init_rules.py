"""The init scheme that gives different parts of a model different schemes."""

import logging
from typing import Annotated, Any

from pydantic import Field
from torch import nn

from regkit import InitScheme, Selection, UserError, suggest
from regkit.registry.names import display_name
from regkit.runtime.logs import FILE_ONLY

_log = logging.getLogger(__name__)


class Rule(Selection):
    def __init__(
        self,
        scheme: InitScheme,
        match: str | list[str] | None = None,
        type: str | list[str] | None = None,
    ) -> None:
        super().__init__(match, type)
        self.scheme: Any = scheme

    def apply(self, model: nn.Module) -> list[str]:
        """Returns the names of what it set."""
        if hasattr(self.scheme, "apply_to"):
            return list(self.scheme.apply_to(self.parameters(model)))
        modules = dict(self.modules(model))
        if not modules:
            names = [name for name, _ in model.named_modules() if name]
            raise UserError(f"It matches no module. {suggest(''.join(self.match[:1]), names)}")
        outermost = [n for n in modules if not any(n.startswith(f"{other}.") for other in modules)]
        for name in [""] if "" in modules else outermost:
            replacement = self.scheme.apply(modules[name])
            if replacement is not None and replacement is not modules[name]:
                if not name:
                    raise UserError("It would replace the whole model. List it under init instead.")
                model.set_submodule(name, replacement)
        return outermost


class Rules:
    """Applies each `{match, type, scheme}` in order, so a later rule wins.

    `match` is a glob for parameter or module names, and `type` a module's class name. A rule that
    matches nothing is an error. What no rule matches keeps the model's own init.
    """

    def __init__(self, rules: Annotated[list[Rule], Field(min_length=1)]) -> None:
        self.rules = rules

    def apply(self, model: nn.Module) -> None:
        for number, rule in enumerate(self.rules, start=1):
            label = f"Init rule {number} ({rule})"
            try:
                names = rule.apply(model)
            except UserError as error:
                raise UserError(f"{label}: {error}") from None
            done = f"{label}: {display_name(type(rule.scheme).__name__)} set"
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            _log.info(f"{done} {', '.join(names[:6])}{more}")
            if more:
                _log.info(f"{done} {', '.join(names[6:])}", extra=FILE_ONLY)
