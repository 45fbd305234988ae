"""What goes wrong in a world. The faults stop in the end, so that none can hide a deadlock."""

from functools import partial

from kvrelay.kvtransfer.messages import Delivered
from kvrelay.kvtransfer.sender import FetchHandoff
from support.simulator.storage import DAMAGED


class Faults:
    def __init__(self, world, are_on):
        self.world = world
        self.rng = world.rng
        self.were_on = are_on
        self.are_on = are_on

    def strikes(self, chance):
        return self.are_on and self.rng.random() < chance

    def moves(self):
        world = self.world
        for worker in world.workers:
            if worker.frozen:
                yield 0.03, partial(setattr, worker, "frozen", False)
            elif worker.scheduler.cache.loads.is_paused:
                yield 0.1, partial(worker.handle, worker.end_purge)
            # Unfenced, a failed write holds its pages until the writer ends, so it is restarted.
            if worker.sending.needs_restart:
                yield 0.02, partial(world.kill, worker)
        if not self.are_on:
            return
        if not world.router.unsent:
            yield 0.02, self._stop
        if world.router.open:
            yield from self._faults_of_requests()
        yield from self._faults_of_writes()
        if world.beyond_pool and world.router.open:
            yield from self._faults_of_caches()
            yield from self._faults_of_brief_moments()

    def _faults_of_requests(self):
        world = self.world
        router = world.router
        rng = self.rng
        # Requests take more moves where there are tiers, and must still get somewhere.
        rate = 0.4 if world.beyond_pool else 1
        yield 0.1 * rate, lambda: router.cancel(rng.choice(list(router.open)))
        yield 0.03 * rate, lambda: router.retry(rng.choice(list(router.open)))
        yield 0.015 * rate, lambda: world.kill(rng.choice(world.workers))
        yield 0.01 * rate, lambda: self._freeze(rng.choice(world.workers))
        if world.links:
            yield 0.05 * rate, lambda: rng.choice(world.links).cut()

    def _faults_of_writes(self):
        transfers = self.world.transfers
        pending = [each for each in transfers if each.is_pending and not each.link.source.frozen]
        if not pending:
            return
        transfer = self.rng.choice(pending)
        link = transfer.link
        yield 0.05, partial(transfer.report, None)
        yield 0.03, transfer.stall
        if transfer.is_fetch or link.source.draining:
            yield 0.02, link.cut
            for worker in (link.source, link.target):
                if worker.alive:
                    yield 0.01, partial(self.world.kill, worker)
                    yield 0.01, partial(self._freeze, worker)

    def _faults_of_caches(self):
        worker = self.rng.choice(self.world.workers)
        if worker.frozen:
            return
        pace = 0.05 if worker.scheduler.loading else 0.003
        yield pace, partial(worker.handle, worker.drop_all)
        yield pace, partial(worker.handle, worker.begin_purge, self.rng.random() < 0.5)
        if any(isinstance(each, FetchHandoff) for each in worker.sender.handoffs.values()):
            yield 0.3, partial(self._evict, worker)
        if disk := worker.storage.disk:
            pace = 0.01 if disk.is_writable else 0.2
            yield pace, partial(setattr, disk, "is_writable", not disk.is_writable)
            yield 0.03, partial(self._damage, disk.folder)

    def _faults_of_brief_moments(self):
        """Chance alone would seldom hit these."""
        for worker in self.world.workers:
            if worker.scheduler.paused:
                yield 0.03, partial(self.world.kill, worker)
        for link in self.world.links:
            message = link.to_receiver[0] if link.to_receiver else None
            if isinstance(message, Delivered) and link.open_at_target and not link.target.frozen:
                yield 0.3, partial(self._outlast_deadlines, link.target, message.request_id)

    def _outlast_deadlines(self, fetcher, fetch_id):
        """A fetch's last message is so late that its pages go into quarantine first."""
        fetcher.handle(fetcher.fetcher.give_up, fetch_id)
        for _ in range(2):
            self.world.now_s += 10
            fetcher.tick(self.world.now_s)

    def _stop(self):
        self.are_on = False

    def _freeze(self, worker):
        worker.frozen = True

    def _evict(self, worker):
        """Takes every page that is available, as a long prompt would, and gives them all back."""
        pool = self.rng.choice(worker.scheduler.cache.pools)
        pool.release([pool.allocate() for _ in range(pool.available)])

    def _damage(self, folder):
        for name in list(folder.files):
            if self.rng.random() < 0.1:
                folder.files[name] = DAMAGED
            elif self.rng.random() < 0.05:
                folder.remove(name)
