"""Downloads, checksums and safe writes, for parts that handle files of their own."""

from regkit.runs.durable import checksum_of, replacing, writing
from regkit.runtime.download import cache_folder, download

__all__ = ["cache_folder", "checksum_of", "download", "replacing", "writing"]
