"""The registries of parts, and the records that parts exchange. Imports no torch."""

from regkit.kinds import catalog, rules

__all__ = ["catalog", "rules"]
