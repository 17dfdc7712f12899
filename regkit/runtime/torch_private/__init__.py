"""Every use of a name that is private to torch, in one module for each concern.

tests/runtime/test_torch_private.py fails by name when torch changes one.
"""

DYNAMO = "torch._dynamo"
"""Slow to import, and the first optimizer imports it."""
INDUCTOR_CONFIG = "torch._inductor.config"
