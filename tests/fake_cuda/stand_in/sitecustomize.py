"""With FAKE_GPUS=N and this folder on PYTHONPATH, every Python process has N fake GPUs."""

import importlib
import importlib.machinery
import os
import sys


class AfterTorch:
    """Waits for the process's own `import torch`, since some of regkit's must never import it."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            importlib.import_module("fake_cuda").install()

        spec.loader.exec_module = execute_and_patch
        return spec


if os.environ.get("FAKE_GPUS"):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # dynamo would trace the stand-in itself
    sys.meta_path.insert(0, AfterTorch())
