"""Fetch the next batch while this one trains."""

from concurrent.futures import Future, ThreadPoolExecutor

from minitrain.batch import Batch, count_rows
from minitrain.data.stream import TrainingData


class Loader:
    """An endless iterator of global batches. `position` counts the sequences handed out.

    `rows` may change between batches.
    """

    def __init__(self, data: TrainingData, rows: int, position: int = 0) -> None:
        self.data, self.rows, self.position = data, rows, position
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="minitrain-loader")
        self._ahead: Future[Batch] | None = self._thread.submit(data.batch, position, rows)

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        batch = self._ahead.result() if self._ahead else None
        if batch is None or count_rows(batch) != self.rows:
            batch = self.data.batch(self.position, self.rows)
        self.position += self.rows
        if self._ahead:
            self._ahead = self._thread.submit(self.data.batch, self.position, self.rows)
        return batch

    def close(self) -> None:
        """End the background thread. Later batches are fetched in the foreground."""
        self._ahead = None
        self._thread.shutdown(cancel_futures=True)
