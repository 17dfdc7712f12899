"""Runs a LightningModule and a LightningDataModule as they are. Nothing here imports Lightning."""
