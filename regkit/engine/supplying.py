"""Works out what a job is given, for a run and for its rehearsal alike."""

from typing import Any

from regkit.engine.feed import length_of
from regkit.engine.parts import PartBuilder
from regkit.kinds.coherence import takes_steps, wants_function
from regkit.kinds.plan import Plan
from regkit.kinds.split import steps_in
from regkit.registry.errors import UserError


def total_steps(plan: Plan, train: Any) -> int | None:
    trainer = plan.trainer
    if not takes_steps(plan.parts["job"]):
        return None
    if trainer.epochs is None:
        return trainer.steps
    if (length := length_of(train)) is None:
        raise UserError(
            "data.train is a stream without __len__, so an epoch has no known length. "
            "Use trainer.steps, with trainer.epochs=null."
        )
    return steps_in(trainer.epochs, length, trainer.batch_size)


def needs_model(plan: Plan) -> bool:
    return plan.parts["model"] is not None and ("model" in plan.job_asks_for or bool(_ready(plan)))


def optimizer_and_scheduler(plan: Plan, builder: PartBuilder, model: Any) -> dict[str, Any]:
    """Each is built on `model`, or left as a function if the job's annotation asks for that."""
    asks, ready = plan.job_asks_for, _ready(plan)
    parts = {
        name: builder.part(name) for name in ("optimizer", "scheduler") if name in asks or ready
    }
    try:
        if ready:
            optimizer = parts["optimizer"](model)
            parts |= {"optimizer": optimizer} if "optimizer" in ready else {}
        if "scheduler" in ready:
            parts["scheduler"] = parts["scheduler"](optimizer)
    except ValueError as error:
        raise UserError(f"The optimizer or its scheduler cannot be built: {error}") from error
    return parts


def _ready(plan: Plan) -> list[str]:
    asked = [name for name in ("optimizer", "scheduler") if name in plan.job_asks_for]
    return [name for name in asked if not wants_function(plan.parts["job"], name)]
