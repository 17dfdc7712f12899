"""The parts of `trainer.exact`, under which no result depends on the number of processes."""
