"""Which part of each layer one rank of a tensor-parallel worker holds."""

from dataclasses import dataclass

from kvrelay.errors import StartError


@dataclass(frozen=True)
class Shard:
    """One rank's place among the ranks of its worker.

    Each method raises StartError if the model cannot be sharded that way. Its `what` is the plural
    noun for that message.
    """

    rank: int = 0
    size: int = 1  # the tensor-parallel size
    expert_parallel: bool = False  # A rank holds some experts whole, and not a slice of each.
    sketch: bool = False  # For sizing only: a layer lists just the first expert that it holds.

    def heads(self, total: int, what: str) -> range:
        """Returns this rank's heads, of which every rank has as many."""
        if total % self.size:
            raise self._refusal(f"does not divide the model's {total} {what}")
        return self.shared_heads(total, what)

    def shared_heads(self, total: int, what: str) -> range:
        """Returns this rank's heads. With more ranks than heads, neighbours hold copies of one."""
        if total % self.size and self.size % total:
            raise self._refusal(f"neither divides nor is a multiple of the model's {total} {what}")
        first = total * self.rank // self.size
        count = max(1, total // self.size)
        return range(first, first + count)

    def share(self, total: int, what: str, units: tuple[int, ...] = (32, 8, 1)) -> range:
        """Returns this rank's nearly equal share of `total` rows, columns or experts.

        Shares begin at multiples of the first of `units` that leaves every rank something. The
        default units are those least likely to cut through a quantization group.
        """
        unit = next((unit for unit in units if total // unit >= self.size), None)
        if unit is None:
            raise self._refusal(f"is more than the model's {total} {what}")
        whole_units = total // unit
        start = whole_units * self.rank // self.size * unit
        stop = whole_units * (self.rank + 1) // self.size * unit
        is_last_rank = self.rank == self.size - 1
        return range(start, total if is_last_rank else stop)

    def _refusal(self, why: str) -> StartError:
        return StartError(f"A tensor-parallel size of {self.size} {why}.")


UNSHARDED = Shard()
