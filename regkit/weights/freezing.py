"""Takes parameters out of training."""

from collections.abc import Sequence

from torch import nn

from regkit.kinds.selection import Patterns, Selection


def freeze(
    model: nn.Module,
    *,
    match: Patterns = None,
    type: Patterns = None,
    exceptions: Sequence[Selection | dict[str, Patterns]] = (),
    statistics: bool = True,
) -> list[str]:
    """Freeze parameters and return their names. The arguments are the `freeze` scheme's."""
    selections = [Selection(**each) if isinstance(each, dict) else each for each in exceptions]
    spared = {id(p) for each in selections for p in each.parameters(model).values()}
    selected = Selection(match, type).parameters(model)
    chosen = {name: each for name, each in selected.items() if id(each) not in spared}
    for parameter in chosen.values():
        parameter.requires_grad_(False)
    for name, module in model.named_modules() if statistics else ():
        if getattr(module, "track_running_stats", False):
            own = list(module.parameters()) or list(
                model.get_submodule(name.rpartition(".")[0]).parameters()
            )
            if own and not any(parameter.requires_grad for parameter in own):
                vars(module.eval())["stays_in_eval_mode"] = True
    return list(chosen)
