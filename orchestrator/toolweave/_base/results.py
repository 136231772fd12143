"""Everything that a finished or paused batch gives back."""

from collections.abc import Iterator, Sequence
from typing import overload

from .calls import Result
from .requests import Request


class Results(Sequence[Result]):
    """A batch's results: a sequence with one `Result` for each call, in the order of the calls.

    Attributes:
        id: Names the batch to `resume`.
        pending: The calls that wait for approval, those of batches started by its tools included.
        trace_id: The batch's trace as 32 hex digits, if one was recorded.
        attachment: What the `attachment` option stored with the batch, after `resume`.
    """

    __slots__ = ("_results", "attachment", "id", "pending", "trace_id")

    def __init__(
        self,
        results: list[Result],
        id: str,
        pending: tuple[Request, ...] = (),
        trace_id: str | None = None,
        attachment: str | None = None,
    ) -> None:
        self._results = results
        self.id = id
        self.pending = pending
        self.trace_id = trace_id
        self.attachment = attachment

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return f"Results({self._results!r})"
