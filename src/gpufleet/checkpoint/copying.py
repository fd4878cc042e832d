"""Makes a checkpoint the newest of another store, or of its own."""

from collections.abc import Sequence

from gpufleet.checkpoint import manifest
from gpufleet.checkpoint.deduplication import likely_sources
from gpufleet.checkpoint.download import download
from gpufleet.checkpoint.entries import Checkpoint, Part
from gpufleet.checkpoint.history import History
from gpufleet.checkpoint.log import Log
from gpufleet.checkpoint.upload import Decide, Upload, publish
from gpufleet.store import Store


def copy(
    checkpoint: Checkpoint,
    source: Store,
    live_in_source: Sequence[Part],
    target: Store,
    target_log: Log,
    attempt: str,
) -> Checkpoint:
    def copy_part(upload: Upload, part: Part) -> Part:
        live = target_log.read().live_parts()
        itself = [part] if part in live else []
        upload.borrow_from(itself + likely_sources(live, part.rank))
        original = manifest.load(source, part)
        missing = {digest: at for digest, at in original.places.items() if not upload.has(digest)}
        download(source, missing, upload.send, live_in_source)
        return upload.describe(part.rank, original)[0]

    def fill(upload: Upload) -> Decide:
        parts = tuple(copy_part(upload, part) for part in checkpoint.parts)

        def decide(history: History) -> Checkpoint:
            history.check_in_force(attempt)
            return checkpoint._replace(
                id=history.slot + 1, attempt=attempt, lineage=history.lineage, parts=parts, round=0
            )

        return decide

    target_log.read().check_in_force(attempt)
    return publish(target, target_log, fill)[0].checkpoints[-1]
