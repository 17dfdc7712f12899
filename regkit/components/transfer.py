"""The init schemes of fine-tuning: load and freeze."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from torch import nn

from regkit import Location, Selection, UserError, dist, require
from regkit.components.datasets.encoding import (
    Encoding,
    classes_of,
    misread_inputs,
    misread_targets,
    tokens_of,
)
from regkit.components.datasets.metadata import first_metadata
from regkit.components.hf.model import can_generate, generation_config_in, set_generation_config
from regkit.components.lora import load_adapter_folder
from regkit.kinds.selection import Patterns
from regkit.runs.forks import encoding_of
from regkit.runs.weights import Saved, saved_with
from regkit.weights import LoadReport, freeze, is_superseded, shape_of
from regkit.weights.adapters import has_adapters, record_source
from regkit.weights.loading import Choice, Tokens, load_files
from regkit.weights.merging import holds_adapters, merged_weights
from regkit.weights.sharded_init import built_whole
from regkit.weights.sources import find_files, is_hub_id

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """Says what `pretrained` has loaded from a run, so that the rest of that run can follow."""

    saved: Saved
    is_whole: bool
    has_same_targets: bool


@dataclass
class Pretrained:
    """Loads weights from a run, a checkpoint, a safetensors or .pt file, a hub id or a URL.

    Names lose `module.`, `_orig_mod.` and `strip_prefix`. Then `rename` replaces whole parts of
    them, as in `{encoder.layer: blocks}`, and its key `""` puts its value in front. `gamma` and
    `beta` become `weight` and `bias` where the model has only those. `ignore` and `only` choose
    among the names by glob.

    A weight that is missing or has another shape is refused unless it is a new head's; with
    `strict`, any mismatch is. Loading nothing is an error. `key` says where in a .pt file the state
    dict is, if not at the top or under a usual name. A run also passes on its task's trained parts
    and its data's seed, scaling and vocabulary, unless `weights_only` is set. A folder of peft's
    adapters is merged in or, after `lora`, loaded into that one's adapters.
    """

    source: Location
    ignore: Patterns = None
    only: Patterns = None
    strip_prefix: str | None = None
    rename: dict[str, str] = field(default_factory=dict)
    key: str | None = None
    checkpoint: Literal["final", "best"] | NonNegativeInt = "final"
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    revision: str | None = None
    strict: bool = False
    weights_only: bool = False

    loads_weights = True

    def __post_init__(self) -> None:
        self.choice = Choice(self.ignore, self.only, self.strip_prefix, self.rename, self.key)
        self.loaded: Loaded | None = None
        # The builder sets these two.
        self.encoding: Encoding | None = None
        self.is_repeated = False

    @staticmethod
    def check_arguments(source: str) -> None:
        if is_hub_id(source):
            require("huggingface_hub", extra="hf", purpose=f"'{source}', which is not a file,")

    def apply(self, model: nn.Module) -> None:
        if can_generate(model):
            # The run keeps it, because a resume does not need the source.
            found = {"settings": generation_config_in(self.source, self.revision)}
            kept, is_earlier = first_metadata("generation.json", found)
            set_generation_config(model, (kept if is_earlier else found)["settings"])
        if is_superseded():
            return
        where = str(Path(self.source).resolve()) if Path(self.source).exists() else self.source
        files = find_files(where, self.checkpoint, self.sha256, self.revision)
        if files[0].with_name("adapter_config.json").exists() and files[0].stem == "adapter_model":
            self._load_adapters(model, files[0].parent)
            return
        saved = saved_with(files[0])
        run = None if self.weights_only else saved.run
        ours, theirs = (
            self.encoding or {},
            encoding_of(run) if run and self.encoding is not None else {},
        )
        tokens = _grown_vocabulary(ours, theirs)
        is_whole_run = run is not None and self.encoding is not None and Path(where) == run.dir
        is_apart = holds_adapters(saved) or (is_whole_run and saved.left_out_adapters)
        merges = is_apart and not has_adapters(model)
        with _merged(saved, model) if merges else nullcontext(files) as files:
            refuses_gaps = not self.is_repeated
            report = load_files(model, files, self.source, self.choice, tokens, refuses_gaps)
        if self.strict and not report.is_complete:
            raise UserError(f"{self.source} does not fit the model: {report}")
        if not self.is_repeated:
            self._refuse_misreading(model, report, ours, theirs, tokens)
        record_source(
            model, {*dict(model.named_parameters())} - {*report.loaded}, _as_base(files[0], saved)
        )
        level = logging.WARNING if report.unexpected and dist.is_main() else logging.INFO
        _log.log(level, f"From {self.source}: {report}")
        if report.show(None) != str(report):
            _log.info(report.show(None), extra={"file_only": True})
        if run:
            is_whole = report.is_complete and not report.ignored
            self.loaded = Loaded(saved, is_whole, not misread_targets(ours, theirs))

    def _load_adapters(self, model: nn.Module, folder: Path) -> None:
        if any(self.choice):
            raise UserError(f"{self.source} holds adapters, which are loaded whole or not at all.")
        load_adapter_folder(model, folder)
        if not has_adapters(model):
            record_source(model, set(), "")
        _log.info(f"From {self.source}: adapters" + ", merged in" * (not has_adapters(model)))

    def _refuse_misreading(
        self,
        model: nn.Module,
        report: LoadReport,
        ours: Encoding,
        theirs: Encoding,
        tokens: Tokens | None,
    ) -> None:
        """Refuse a first or last layer that has learnt another scaling or numbering of the data."""
        matrices = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.ndim > 1}
        if not matrices:
            return
        embeddings = (
            f"{n}.weight" for n, m in model.named_modules() if isinstance(m, nn.Embedding)
        )
        first, *_, last = next(embeddings, next(iter(matrices))).lstrip("."), *matrices
        rows = shape_of(matrices[last])[0]
        has_moved_rows = tokens and tokens.size and shape_of(matrices[first])[0] == tokens.size
        reasons = {first: None if has_moved_rows else misread_inputs(ours, theirs)}
        if rows in (1, len(classes_of(theirs) or theirs.get("target_scales") or ())):
            reasons[last] = reasons.get(last) or misread_targets(ours, theirs)
        elif rows == shape_of(matrices[first])[0] and not theirs.get("fitted"):
            reasons[last] = reasons[first]  # a language model's head
        misread = {n: reason for n, reason in reasons.items() if reason and n in report.loaded}
        if misread:
            layers = ", ".join(name.rpartition(".")[0] or name for name in misread)
            raise UserError(
                f"The weights in {self.source} would misread data.train: "
                f"{next(iter(misread.values()))}. Give the dataset that run's own, or train these "
                f"layers from scratch: add them to `pretrained`'s ignore: [{layers}]"
            )


def _as_base(file: Path, saved: Saved) -> str:
    """Return the folder from which transformers would load these weights, if there is one."""
    is_export = saved.run and file == saved.run.weights_file and not saved.left_out_adapters
    folder = file.parent / "hf" if is_export else file.parent
    return str(folder) if (folder / "config.json").exists() else ""


@contextmanager
def _merged(saved: Saved, model: nn.Module) -> Iterator[list[Path]]:
    """Yield a temporary file of a run's weights with its adapters merged in."""
    assert saved.run
    with TemporaryDirectory() as folder:
        with built_whole():
            torch.save(merged_weights(saved.run, saved, model), file := Path(folder, "merged.pt"))
        yield [file]


def _grown_vocabulary(ours: Encoding, theirs: Encoding) -> Tokens | None:
    """Return where the source's tokens are now, if all are kept and others have been added."""
    old, numbers = tokens_of(theirs), {token: n for n, token in enumerate(tokens_of(ours))}
    if old and set(old) < numbers.keys():
        return Tokens([numbers[token] for token in old], len(numbers))
    return Tokens(range(theirs["tokenizer"]["size"])) if "tokenizer" in theirs else None


@dataclass
class Freeze:
    """Freezes what `match` and `type` select, or everything, but for `exceptions`.

    With `statistics`, a frozen BatchNorm keeps its running statistics too.
    """

    match: Patterns = None
    type: Patterns = None
    exceptions: list[Selection] = field(default_factory=list)
    statistics: bool = True

    def apply(self, model: nn.Module) -> None:
        if not freeze(model, **vars(self)):
            raise UserError(
                "freeze: the exceptions cover all that is selected, so nothing is frozen."
            )
