"""Runs a LightningModule on Lightning's own Trainer, with regkit around it."""
