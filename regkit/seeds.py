"""Seeds for a part's own draws, and draws that leave the global RNGs as they were."""

from regkit.runtime.seeding import derive, generators_restored

__all__ = ["derive", "generators_restored"]
