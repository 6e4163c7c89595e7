"""One limit on the records that a source loses, whatever the cause."""

import logging
import re

from minitrain.data.corpus import Corpus
from minitrain.data.samples import Samples
from minitrain.errors import DataError
from minitrain.ingest.notes import SKIPPED
from minitrain.ingest.sources import Source

logger = logging.getLogger(__name__)

ALWAYS_ALLOWED = 20
COUNTED = re.compile(rf"{SKIPPED}.*?: (\d[\d,]*)( \(first: |\.$)")


def check_dropped(source: Source, parts: list[Samples], limit: float) -> None:
    """`parts` are all that the run takes of the source: to train on, or to validate on, or both."""
    causes, skipped, read = _skipped(parts[0].corpus)
    lost, share = skipped, skipped / read
    if too_long := sum(part.too_long for part in parts):
        # Of the records that were tokenised, a limit on tokens may have let only the first in.
        measured = sum(len(part.all_lengths) for part in parts)
        lost, share = lost + too_long, share + (1 - share) * too_long / measured
        causes.append(
            f"{too_long:,} of {measured:,} {parts[0].unit}s are too long for training.seq_len = "
            f"{parts[0].seq_len}{parts[0].reserved_for}. "
            f"The longest needs {max(part.longest for part in parts)}."
        )
    if not all(part.count for part in parts):
        raise DataError(f"{source} has nothing that fits a sequence: {causes[-1]}")
    # With a margin for rounding: exactly 5% is not more than 0.05.
    is_over = lost > ALWAYS_ALLOWED and share > limit + 1e-9
    if is_over and source.version > 2:  # a run that began without this limit goes on
        raise DataError(
            f"{source} loses {lost:,} records, {share:.1%} of those read, and "
            f"data.max_dropped_fraction is {limit}. Mend the cause, or raise that key if the "
            "rest is what you mean to use." + "".join(f"\n  {cause}" for cause in causes)
        )
    if too_long:
        logger.warning(f"{source.name}: {causes[-1]} They are left out.")


def _skipped(corpus: Corpus) -> tuple[list[str], int, int]:
    """The notes on records that gave no tokens, their number, and that of all records."""
    found = filter(None, map(COUNTED.match, corpus.manifest.get("notes", [])))
    counts = {match.string: int(match[1].replace(",", "")) for match in found}
    kept = len(corpus.starts) // (corpus.documents_per_record or 1)
    read = corpus.manifest.get("records") or kept + sum(counts.values())
    # WikiText has a blank record for each blank line. Nothing is lost there, unless most are.
    blank = [line for line in counts if line.startswith(f"{SKIPPED}empty")]
    if 2 * sum(counts[line] for line in blank) <= read:
        read -= sum(counts.pop(line) for line in blank)
    return list(counts), sum(counts.values()), max(read, 1)
