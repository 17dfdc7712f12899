"""Loading, skipping init, freezing, and gathering shards."""

from regkit.weights.deferring import no_init
from regkit.weights.freezing import freeze
from regkit.weights.loading import LoadReport, load_pretrained
from regkit.weights.shards import gathered
from regkit.weights.spreading import built_whole

__all__ = ["LoadReport", "built_whole", "freeze", "gathered", "load_pretrained", "no_init"]
