"""Every use of a name that is private to torch, in one module for each concern.

tests/runtime/test_torch_private.py fails by name when torch changes one.
"""

DYNAMO = "torch._dynamo"
INDUCTOR_CONFIG = "torch._inductor.config"
"""Slow to import, and the first optimizer imports it."""
