"""State that no `state_dict` has: whatever has changed on a part since it was built."""
