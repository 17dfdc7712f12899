"""Loading, skipping init, and freezing."""

from regkit.weights.deferring import no_init
from regkit.weights.freezing import freeze
from regkit.weights.loading import LoadReport, load_pretrained

__all__ = ["LoadReport", "freeze", "load_pretrained", "no_init"]
