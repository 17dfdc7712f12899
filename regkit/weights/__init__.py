"""Loading, skipping init, freezing, and gathering shards."""

from regkit.weights.freezing import freeze
from regkit.weights.lazy_init import no_init
from regkit.weights.loading import LoadReport, is_superseded, load_pretrained
from regkit.weights.sharded_init import built_whole
from regkit.weights.shards import assign, gathered, is_sharded, shape_of, whole

__all__ = [
    "LoadReport",
    "assign",
    "built_whole",
    "freeze",
    "gathered",
    "is_sharded",
    "is_superseded",
    "load_pretrained",
    "no_init",
    "shape_of",
    "whole",
]
