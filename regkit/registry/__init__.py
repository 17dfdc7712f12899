"""Names, the registry mixin and plugin loading. Standard library only."""
