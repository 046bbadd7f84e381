"""Files and lakehouse tables as partitions that any worker can read into Arrow tables."""

from daskstack.io.dataset import DataPath, FileDataset, open_dataset
from daskstack.io.partition import FilePartition

__all__ = ["DataPath", "FileDataset", "FilePartition", "open_dataset"]
