"""Encodes this rank's share of the work, and stores the results and the failures."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ...core.table import KEY
from ...errors import SampleError
from ...execute.processes import WorkerOptions
from ...order.hashing import Ints
from ...progress import progress
from ...stored.precomputed import FILES, FINGERPRINT, PrecomputedFolder
from ...stored.shard_writer import ResultGroup, ShardWriter
from .bad_samples import record_bad
from .batches import Batches, InputBatch
from .changes import ChangeCheck
from .disk import SizeEstimate
from .encoder import Encoder
from .inputs import Inputs
from .launch import Termination
from .survey import PrecomputeReport


@dataclass
class Encoding:
    """One rank's work. It adds what it computes and skips to `report`."""

    folder: PrecomputedFolder
    inputs: Inputs
    encoder: Encoder
    changes: ChangeCheck
    report: PrecomputeReport
    termination: Termination
    max_errors: int | None
    _failed: set[int] = field(default_factory=set)  # samples, so that all variants of one count once

    def constants(self, constants: Mapping[str, Any], writer: ShardWriter) -> None:
        with writer, self.termination.interruptible():
            for name in self.report.constants:
                group = self.encoder.constant(name, constants[name], self.inputs.metadata.constants[name])
                self.changes.save()
                writer.add(group)

    def samples(self, rows: Ints, keep: Sequence[str], writer: ShardWriter, workers: WorkerOptions) -> None:
        report, batches, is_signed = self.report, Batches(self.inputs, rows), False
        estimate = SizeEstimate(self.folder, batches.counts, sum(report.todo.values()) / len(rows))
        with (
            writer,
            closing(batches.run(workers, keep)) as input_batches,
            progress(
                "Encoding" + f", rank {report.rank}" * (report.world_size > 1), len(rows), estimate.note
            ) as advance,
            self.termination.interruptible(),
        ):
            for batch in input_batches:
                groups, bad = self._encode(batch, keep)
                if groups and not is_signed:
                    self.changes.save()
                    is_signed = True
                for group in groups:
                    writer.add(group)
                writer.poll()
                self._skip(bad)
                if self.termination.requested or (
                    self.max_errors is not None and len(report.problems) > self.max_errors
                ):
                    break
                estimate.add(batch.bucket, groups)
                estimate.require_room()
                advance(len(batch.rows) + len(batch.bad))
        report.computed = writer.committed
        if is_signed:
            self.changes.save()

    def _encode(self, batch: InputBatch, keep: Sequence[str]) -> tuple[list[ResultGroup], dict[int, SampleError]]:
        """Return the results of one batch, and its bad samples by row."""
        if not len(rows := batch.rows):
            return [], batch.bad
        files = [json.dumps(extras.files, sort_keys=True) if extras.files else None for extras in batch.extras]
        cells = zip(self.inputs.cells(KEY, rows), self.inputs.cells(FINGERPRINT, rows), files, strict=True)
        entries = [dict(zip((KEY, FINGERPRINT, FILES), row, strict=True)) for row in cells]
        groups, errors = self.encoder(
            batch.values, entries, {name: [x.kept[name] for x in batch.extras] for name in keep}
        )
        return groups, batch.bad | {int(rows[place]): error for place, error in errors.items()}

    def _skip(self, bad: Mapping[int, SampleError]) -> None:
        for row, error in bad.items():
            problem, sample = record_bad(self.folder, self.inputs, row, error), int(self.inputs.owners[row])
            if sample not in self._failed:
                self._failed.add(sample)
                self.report.problems.append(problem)
