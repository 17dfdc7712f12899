"""The task for models that compute their own loss."""

from collections.abc import Mapping
from typing import Any

from regkit import Output, UserError
from regkit.components.tasks import IGNORED


class OwnLoss:
    """Calls `model(**batch)` and takes its `loss`, as transformers' Trainer does.

    With a label for each token, the loss is weighted by those that count. With a class for each
    sample, accuracy is logged too.
    """

    def step(self, model: Any, batch: Any) -> Output:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise UserError("The task 'hf' takes batches that are mappings, with 'labels' in them.")
        outputs, labels = model(**batch), batch["labels"]
        if getattr(outputs, "loss", None) is None:
            raise UserError("The model gave no loss. Choose an Auto class that has a head.")
        if labels.is_floating_point():
            return Output(outputs.loss)
        if labels.ndim == 1:
            return Output(
                outputs.loss,
                None,
                {"accuracy": (outputs.logits.argmax(1) == labels).float().mean()},
            )
        predicts_next = model.can_generate() and not model.config.is_encoder_decoder
        count = (labels[:, int(predicts_next) :] != IGNORED).sum()
        return Output(outputs.loss.masked_fill(count == 0, 0), count)
