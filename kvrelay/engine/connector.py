"""The scheduler's interface to whatever moves KV into or out of its cache."""

from collections.abc import Collection

from kvrelay.engine.batch import ScheduledBatch
from kvrelay.engine.request import Output
from kvrelay.engine.sequence import Sequence


class KvConnector:
    """Lets a transfer of KV take part in scheduling. A subclass overrides the half that it needs.

    A connector that brings KV in waits for its turn (`Scheduler.next_in_line`), takes pages
    (`Scheduler.reserve`), and hands the sequence over once they are filled (`Scheduler.adopt`).
    A connector that sends KV out has its sequences computed (`Scheduler.enqueue`), and is shown
    each step that completes.
    """

    def awaiting_pages(self) -> Collection[Sequence]:
        """Returns the sequences that wait for pages to receive KV into, oldest first."""
        return ()

    def receiving(self) -> Collection[Sequence]:
        """Returns the sequences whose KV is on its way. Each holds a batch slot."""
        return ()

    def sequence_queued(self, sequence: Sequence) -> None:
        """Is called once for each sequence whose prompt is to be computed here."""

    def step_computed(self, batch: ScheduledBatch) -> None:
        """Is called before the step's sequences give up any page, so that it can retain them."""

    def sequence_ending(self, sequence: Sequence) -> None:
        """Is called before a finished or cancelled sequence gives up the pages that it has."""

    def take_output(self, output: Output) -> bool:
        """Returns True if this output belongs to the connector, and is not to go to a router.

        It is not asked about plain tokens, and a request's first token is never plain.
        """
        return False
