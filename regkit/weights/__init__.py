"""Loading, skipping init, freezing, and gathering shards."""

from regkit.weights.freezing import freeze
from regkit.weights.lazy_init import no_init
from regkit.weights.loading import LoadReport, load_pretrained
from regkit.weights.sharded_init import built_whole
from regkit.weights.shards import gathered

__all__ = ["LoadReport", "built_whole", "freeze", "gathered", "load_pretrained", "no_init"]
