"""The built-in parts. They use nothing that a plugin could not."""
