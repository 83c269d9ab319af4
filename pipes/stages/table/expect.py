"""The `expect` stage checks a dataset against the totals in its index."""

from dataclasses import dataclass

from ...core.context import TableContext
from ...core.stage import TableStage
from ...core.table import Table
from ...errors import SampleError
from ...storage import paths


@dataclass(frozen=True)
class Expect(TableStage):
    """Raise if the data disagrees with the totals in its index, as a partial copy does.

        pipe.expect("dataset_index.json", samples=1_281_167, shards=8)

    Args:
        index: the file that states the totals, to name in the error
        samples: the expected number of rows
        slack: how many extra rows are allowed
        shards: the expected number of files

    It checks nothing once samples have been left out.
    """

    index: paths.PathLike
    samples: int | None = None
    slack: int = 0
    shards: int | None = None

    def apply(self, table: Table, context: TableContext) -> Table:
        shards = len(table.shard_runs()[2]) if table.shards else len(table)
        if self.shards not in (None, shards):
            cause = f"it lists {self.shards:,} shards, and there are {shards:,}."
        elif self.samples is not None and not 0 <= len(table) - self.samples <= self.slack:
            cause = f"it lists {self.samples:,} samples, and there are {len(table):,}."
        else:
            return table
        if table.complete:
            file = paths.redact(paths.normalize(self.index))
            cause += " Restore the data that is missing, or correct the index."
            context.reject([SampleError(cause, file=file, kind="index", key=paths.basename(file))])
        return table
