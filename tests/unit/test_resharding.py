"""How heads are split among ranks, and moved between workers of different sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.errors import StartError
from kvrelay.kvtransfer.reshard import Heads, routes
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard


def _sizes(heads):
    return st.sampled_from([n for n in range(1, 17) if heads % n == 0 or n % heads == 0])


@given(
    data=st.data(), heads=st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 48]), size=st.integers(1, 5)
)
def test_resharding_writes_each_needed_byte_exactly_once(data, heads, size):
    senders = data.draw(_sizes(heads))
    receivers = data.draw(_sizes(heads))

    def page(rank, ranks):
        first = heads * rank // ranks
        return list(range(first * size, (first + max(1, heads // ranks)) * size))

    for target in range(receivers):
        written = [[] for _ in page(target, receivers)]
        for source in range(senders):
            plan = routes([Heads(heads, size)], Shard(source, senders), Shard(target, receivers))
            for source_offset, target_offset, size_bytes in plan.values():
                for at in range(size_bytes):
                    written[target_offset + at].append(page(source, senders)[source_offset + at])
        assert written == [[byte] for byte in page(target, receivers)]


def test_a_size_that_does_not_divide_the_model_is_refused(tiny):
    model = describe_model(tiny("llama"))
    for size, message in ((4, "does not divide the model's 6 attention heads"), (3, "2 KV heads")):
        with pytest.raises(StartError, match=message):
            assert model.on_rank(Shard(0, size)).graph
