"""How the model, its gradients and the optimizer's state are laid out over the ranks."""
