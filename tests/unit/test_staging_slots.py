"""How the slots of a staging buffer are shared among peers."""

import random

from kvrelay.kernels.cuda.staging_sizes import STAGING_SLOTS
from kvrelay.kvtransfer.staging.slots import MAX_SLOTS_PER_PEER, Slots


def claim_many(slots, peer, count):
    return [slots.claim(peer, lambda slot: None) for _ in range(count)]


def granted(claims):
    return [claim for claim in claims if claim.slot is not None]


def test_six_stalled_peers_leave_a_slot_for_a_seventh():
    slots = Slots(STAGING_SLOTS)
    held = [len(granted(claim_many(slots, peer, 100))) for peer in range(6)]
    assert held == [4, 4, 4, 1, 1, 1]
    for claim in claim_many(slots, "healthy", 50):
        assert claim.slot is not None
        slots.release(claim)


def test_peers_take_turns_at_the_last_slot():
    slots = Slots(1)
    order = []
    claims = [slots.claim(peer, lambda _, peer=peer: order.append(peer)) for peer in "aaaabbcc"]
    while claims:
        (holder,) = granted(claims)
        claims.remove(holder)
        slots.release(holder)
    assert "".join(order) == "aabcabca"


def test_no_slot_has_two_holders_and_no_peer_waits_without_one_while_one_is_free():
    rng = random.Random(0)
    slots = Slots(STAGING_SLOTS)
    claims = []
    for _ in range(3000):
        if rng.random() < len(claims) / 80:
            slots.release(claims.pop(rng.randrange(len(claims))))
        else:
            claims += claim_many(slots, rng.randrange(9), 1)
        holders = granted(claims)
        assert len({claim.slot for claim in holders}) == len(holders) == slots.used
        peers = [claim.peer for claim in holders]
        assert all(peers.count(peer) <= MAX_SLOTS_PER_PEER for peer in peers)
        assert slots.used == STAGING_SLOTS or set(peers) == {claim.peer for claim in claims}
    for claim in claims:
        slots.release(claim)
    assert slots.used == 0
