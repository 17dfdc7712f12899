"""A job that saves the same state in turn with torch's `async_save` and with regkit."""

import shutil
import time
from typing import Any

import torch.distributed as distributed
import torch.distributed.checkpoint as dcp

import regkit


@regkit.Job.register
def async_saving(run: regkit.Run, loop: regkit.Loop, model: Any, optimizer: Any, task: Any) -> Any:
    group, ended = distributed.new_group(backend="gloo"), 0.0
    waits: dict[str, list[float]] = {"regkit": [], "async_save": []}
    for step in loop.steps({"model": model, "optimizer": optimizer}):
        if step.number > 3:
            waits["regkit"].append(max(regkit.dist.gather(time.perf_counter() - ended)))
            while run.read_record().get("checkpoint") != step.number - 1:
                time.sleep(0.05)  # as a real step would let the write end
            regkit.dist.barrier()
            start, state = time.perf_counter(), {"model": model.state_dict()}
            state["optimizer"] = optimizer.state_dict()
            saving: Any = dcp.async_save(state, checkpoint_id=run.dir / "bare", process_group=group)
            waits["async_save"].append(max(regkit.dist.gather(time.perf_counter() - start)))
            saving.result()
            regkit.dist.barrier()
            shutil.rmtree(run.dir / "bare", ignore_errors=True)
        for batch in step:
            step.backward(task.step(model, batch))
        step.update(optimizer)
        if step.number >= 3:
            step.save()
        regkit.dist.barrier()
        ended = time.perf_counter()
    return waits
