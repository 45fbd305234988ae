"""Links, which carry messages, and transfers, which carry pages."""

from collections import deque


class Link:
    """In order until it breaks. Then a tail of messages is lost, and each end finds out late."""

    def __init__(self, prefill, decode):
        self.prefill = prefill
        self.decode = decode
        self.to_receiver = deque()
        self.to_sender = deque()
        self.accepted = self.distrusted = self.fenced = False
        self.epoch = None
        self.broken = not decode.alive
        self.pace = decode.world.rng.choice([3, 3, 3, 0.5])

    @property
    def open_at_decode(self):
        return self.decode.alive and self.decode.links.get(self.prefill.name) is self

    @property
    def open_at_prefill(self):
        return self.prefill.alive and self.prefill.links.get(self.decode.name) is self

    def cut(self, rng):
        self.broken = True
        for _ in range(rng.randint(0, len(self.to_receiver))):
            self.to_receiver.pop()

    def moves(self):
        writer = self.prefill.name
        receiver = self.decode.receiver
        sender = self.prefill.sender
        if not self.accepted and not self.broken:
            yield 3, self._accept
        if self.open_at_decode and self.distrusted:
            yield 1, self.close_at_decode
        if self.open_at_decode and self.to_receiver:
            yield self.pace, lambda: receiver.receive(writer, self.to_receiver.popleft())
        elif self.open_at_decode and self.broken:
            yield 1, self.close_at_decode
        if self.open_at_prefill and self.broken:
            yield 1, self._close_at_prefill
        elif self.open_at_prefill and self.to_sender:
            yield 3, lambda: sender.receive(self.decode.name, self.to_sender.popleft())

    def _accept(self):
        if last := self.decode.links.get(self.prefill.name):
            last.close_at_decode()
        self.accepted = True
        self.decode.links[self.prefill.name] = self
        self.epoch = self.decode.receiver.link_opened(self.prefill.name)

    def close_at_decode(self):
        self.broken = True
        self.decode.world.ended.append(self)
        del self.decode.links[self.prefill.name]
        self.decode.receiver.link_lost(self.prefill.name)

    def _close_at_prefill(self):
        del self.prefill.links[self.decode.name]
        self.prefill.sender.link_lost(self.decode.name)
        if self.decode.alive:
            self.prefill.connect(self.decode.name)


class Transfer:
    def __init__(self, prefill, write, link):
        self.prefill = prefill
        self.write = write
        self.link = link
        self.pages = list(zip(write.sources, write.destinations, strict=True))
        self.reported = False
        self.pace = prefill.world.rng.choice([3, 3, 0.05])

    def moves(self):
        if self.pages:
            yield self.pace, self._land
        elif self.prefill.alive and not self.reported:
            yield 3, lambda: self.report(len(self.write.sources))

    def report(self, size):
        self.reported = True
        if size is None and len(self.pages) == len(self.write.sources) > 2:
            # The write never began.
            size = 0
            self.pages = []
        self.prefill.failed |= size is None and not self.link.decode.fences
        self.prefill.sender.write_ended(self.write, size)

    def _land(self):
        world = self.prefill.world
        source, destination = self.pages.pop(world.rng.randrange(len(self.pages)))
        lost = (self.reported or not self.prefill.alive) and world.rng.random() < 0.3
        world.counts["late pages fenced"] += self.link.fenced
        if not (lost or self.link.fenced):
            content = dict(self.prefill.memory[source.group, source.page])
            self.link.decode.memory[destination.group, destination.page] = content
