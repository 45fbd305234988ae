"""Which part of each layer one rank of a tensor-parallel worker holds."""

from dataclasses import dataclass

from kvrelay.errors import StartError


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    expert_parallel: bool = False  # a rank holds some experts whole, and not a part of each
    sketch: bool = False  # for sizing only: a layer lists just the first expert that it holds

    def heads(self, total: int, what: str) -> range:
        if total % self.size:
            raise self._refusal(f"does not divide the model's {total} {what}")
        return self.shared_heads(total, what)

    def shared_heads(self, total: int, what: str) -> range:
        """Where there are more ranks than heads, neighbours hold copies of one."""
        if total % self.size and self.size % total:
            raise self._refusal(f"neither divides nor is a multiple of the model's {total} {what}")
        first = total * self.rank // self.size
        return range(first, first + max(1, total // self.size))

    def run(self, total: int, what: str, units: tuple[int, ...] = (32, 8, 1)) -> range:
        """A nearly equal share, cut where it is least likely to cut a group of quantized inputs."""
        unit = next((unit for unit in units if total // unit >= self.size), None)
        if unit is None:
            raise self._refusal(f"is more than the model's {total} {what}")
        start, stop = (total // unit * r // self.size * unit for r in (self.rank, self.rank + 1))
        return range(start, total if self.rank == self.size - 1 else stop)

    def _refusal(self, why: str) -> StartError:
        return StartError(f"A tensor-parallel size of {self.size} {why}.")


UNSHARDED = Shard()
