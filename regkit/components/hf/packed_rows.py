"""Several documents in one row of a batch, none of which attends to another."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from regkit import UserError
from regkit.components.tasks import IGNORED


def pack(lengths: Sequence[int], context: int) -> list[list[int]]:
    """Pack documents into rows by best-fit decreasing, and return each row's document indices."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    for document in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        place = bisect.bisect_left(rooms, lengths[document])
        if place == len(rooms):
            rows.append([])
            room, row = context, rows[-1]
        else:
            room = rooms[place]
            row = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        row.append(document)
        if not with_room[left := room - lengths[document]]:
            bisect.insort(rooms, left)
        with_room[left].append(row)
    return rows


def collate_packed(samples: Sequence[Mapping[str, Any]], pad_token: int) -> dict[str, Any]:
    """Collate packed rows with no mask and no cache, so transformers splits them at position 0."""
    size = len(samples), max(len(sample["input_ids"]) for sample in samples)
    batch = {
        "input_ids": torch.full(size, pad_token),
        "labels": torch.full(size, IGNORED),
        "position_ids": torch.zeros(size, dtype=torch.int64),
    }
    for row, sample in enumerate(samples):
        length = len(sample["input_ids"])
        # In a mixture, a row may be one plain document.
        plain = {"labels": sample["input_ids"], "position_ids": range(length)}
        for name, rows in batch.items():
            rows[row, :length] = torch.as_tensor((plain | dict(sample))[name])
        batch["position_ids"][row, length:] = torch.arange(size[1] - length)
    return batch | {"use_cache": False}


def is_packed(batch: Mapping[str, Any]) -> bool:
    return "position_ids" in batch and "use_cache" in batch and "attention_mask" not in batch


def uses_flash_attention(model: Any) -> bool:
    return "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def as_model_needs(model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Join packed rows for flash attention, which finds the documents only in a single row."""
    if not (is_packed(batch) and uses_flash_attention(model)):
        return batch
    joined = {n: e.reshape(1, -1) if isinstance(e, Tensor) else e for n, e in batch.items()}
    if "labels" in joined:
        joined["labels"] = joined["labels"].masked_fill(joined["position_ids"] == 0, IGNORED)
    return joined


def checked_step(task: Any, model: nn.Module, batch: Any) -> Any:
    """Run `task.step`, and refuse if it passes packed rows to transformers as whole documents."""
    is_built_in = type(task).__module__.startswith(
        "regkit.components."
    )  # those check for themselves
    if is_built_in or not (isinstance(batch, Mapping) and is_packed(batch)):
        return task.step(model, batch)
    is_apart: set[bool] = set()

    def watch(module: Any, arguments: Any, given: dict[str, Any]) -> None:
        mask, caches = given.get("attention_mask"), given.get("use_cache")
        caches = getattr(module.config, "use_cache", False) if caches is None else caches
        has_own_mask = mask is not None and getattr(mask, "ndim", 4) == 4
        has_positions = mask is None and given.get("position_ids") is not None and not caches
        if has_positions and uses_flash_attention(module) and len(given["position_ids"]) > 1:
            has_positions = "cu_seq_lens_q" in given
        is_apart.add(has_own_mask or has_positions)

    models: list[Any] = [m for m in model.modules() if hasattr(type(m), "main_input_name")]
    with ExitStack() as hooks:
        for base in {each.base_model for each in models}:
            hooks.enter_context(base.register_forward_pre_hook(watch, with_kwargs=True))
        output = task.step(model, batch)
    if is_apart == {False}:
        raise UserError(
            "The documents of a packed row attend to each other, unless the model gets the batch's "
            "position_ids and use_cache, and no attention_mask. Have the task pass them on, as "
            "model(**batch) does, or set the dataset's packing=false. Under flash attention, also "
            "join the rows into one."
        )
    return output
