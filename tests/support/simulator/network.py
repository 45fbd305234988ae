"""Links, which carry messages, and transfers, which carry pages."""

from collections import deque

from support.simulator.memory import without_drops


def _is_awake(worker):
    return worker.alive and not worker.frozen


class Link:
    """In order until it breaks. Then a tail of messages is lost, and each end finds out late."""

    def __init__(self, source, target):
        self.source = source  # This worker sends KV to the other.
        self.target = target
        self.world = source.world
        self.to_receiver = deque()
        self.to_sender = deque()
        self.accepted = self.distrusted = self.fenced = False
        self.epoch = None
        self.broken = not target.alive
        self.pace = self.world.rng.choice([3, 3, 3, 0.5])

    @property
    def open_at_target(self):
        return self.target.alive and self.target.receiving.links.get(self.source.name) is self

    @property
    def open_at_source(self):
        return self.source.alive and self.source.sending.links.get(self.target.name) is self

    def cut(self):
        self.broken = True
        for _ in range(self.world.rng.randint(0, len(self.to_receiver))):
            self.to_receiver.pop()

    def moves(self):
        if self.accepted and not (self.to_receiver or self.to_sender or self.broken):
            if self.distrusted and _is_awake(self.target):
                yield 1, self.close_at_target
            return
        if _is_awake(self.target):
            yield from self._moves_of_target()
        if self.open_at_source and not self.source.frozen:
            if self.broken:
                yield 1, self._close_at_source
            elif self.to_sender:
                yield 3, self._pass_to_sender

    def _moves_of_target(self):
        if not self.accepted and not self.broken:
            yield 3, self._accept
        if not self.open_at_target:
            return
        if self.to_receiver:
            yield self.pace, self._pass_to_receiver
        if self.distrusted or (self.broken and not self.to_receiver):
            yield 1, self.close_at_target

    def _pass_to_receiver(self):
        self.target.handle(
            self.target.receiver.receive, self.source.name, self.to_receiver.popleft()
        )

    def _pass_to_sender(self):
        self.source.handle(self.source.sender.receive, self.target.name, self.to_sender.popleft())

    def _accept(self):
        links = self.target.receiving.links
        if last := links.get(self.source.name):
            last.close_at_target()
        self.accepted = True
        links[self.source.name] = self
        self.epoch = self.target.receiver.link_opened(
            self.source.name, has_same_arithmetic=self.source.arithmetic == self.target.arithmetic
        )

    def close_at_target(self):
        self.broken = True
        self.world.ended_links.append(self)
        del self.target.receiving.links[self.source.name]
        self.target.handle(self.target.receiver.link_lost, self.source.name)

    def _close_at_source(self):
        del self.source.sending.links[self.target.name]
        self.source.handle(self.source.sender.link_lost, self.target.name)
        if self.target.alive:
            self.source.sending.connect(self.target)

    def moves_after_end(self):
        """The receiver fences the link's window, or learns that the writer has exited."""
        if not _is_awake(self.target):
            return
        may_write = self.source.alive or any(each.link is self for each in self.world.transfers)
        if self.fenced or not may_write:
            yield 0.3, self._cut_off
        elif self.target.fences:
            yield 1, self._fence

    def _fence(self):
        self.fenced = True

    def _cut_off(self):
        self.world.ended_links.remove(self)
        self.target.handle(self.target.receiver.cut_off, self.epoch)


class Transfer:
    """One write. Its pages land one at a time, whatever has been reported."""

    def __init__(self, write, link, is_fetch):
        self.write = write
        self.link = link
        self.is_fetch = is_fetch
        self.pages = list(zip(write.sources, write.destinations, strict=True))
        self.reported = False
        self.is_stalled = False
        self.reads_the_pool = True  # A fence at the holder ends this.
        self.pace = link.world.rng.choice([3, 3, 0.05])

    @property
    def is_pending(self):
        """Says whether the sender has yet to be told of its end."""
        return self.link.source.alive and not self.reported

    def pages_in_reach(self, worker):
        """After a failure the sources may be reused, because no commit can follow."""
        if worker is self.link.source and not self.reported and self.reads_the_pool:
            return self.write.sources
        if worker is self.link.target and not self.link.fenced:
            return [destination for _, destination in self.pages]
        return ()

    def moves(self):
        if self.link.source.frozen:
            return
        can_be_fenced = self.is_fetch and self.link.source.fences and self.reads_the_pool
        if self.is_stalled and self.is_pending and can_be_fenced:
            yield 3, self._fence_piece
        if self.pages:
            yield self.pace, self._land
        elif self.is_pending:
            yield 3, lambda: self.report(len(self.write.sources))

    def stall(self):
        self.is_stalled = True
        self.link.source.handle(self.link.source.sender.write_stalled, self.write)

    def _fence_piece(self):
        self.reads_the_pool = False
        self.link.source.handle(self.link.source.sender.piece_fenced, self.write)

    def report(self, size):
        source = self.link.source
        self.reported = True
        if size is None and len(self.pages) == len(self.write.sources) > 2:
            # The write never began.
            size = 0
            self.pages = []
        source.sending.needs_restart |= size is None and not self.link.target.fences
        source.handle(source.sender.write_ended, self.write, size)

    def _land(self):
        link = self.link
        world = link.world
        source, destination = self.pages.pop(world.rng.randrange(len(self.pages)))
        lost = not self.is_pending and world.rng.random() < 0.3
        quarantined = link.target.scheduler.cache.pools[destination.group].quarantined
        pages = "fetched pages" if self.is_fetch else "pages"
        if link.fenced:
            world.counts[f"late {pages} fenced"] += 1
        elif lost:
            world.counts[f"{pages} lost"] += 1
        elif not self.reads_the_pool:
            world.counts["pages read behind a fence"] += 1
            link.target.memory[destination.group, destination.page] = {}
        else:
            world.counts[f"late {pages} in quarantine"] += destination.page in quarantined
            content = without_drops(link.source.memory[source.group, source.page])
            link.target.memory[destination.group, destination.page] = content
