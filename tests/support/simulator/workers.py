"""The workers: an engine, and the real machines that move its KV."""

from kvrelay.engine.batch import NO_TOKEN, StepResults
from kvrelay.engine.queue_policy import QueuePolicy, ShortestPromptFirst
from kvrelay.kvtransfer.receiver import Receiver
from kvrelay.kvtransfer.sender import Sender
from support.simulator.engine import Engine
from support.simulator.network import Link, Transfer
from support.stepping import each_output


class Decode(Engine):
    def __init__(self, world, name):
        super().__init__(world, QueuePolicy())
        self.name = name
        self.receiver = Receiver(self.scheduler, self, drain_timeout_s=5)
        self.links = {}
        self.open = set()
        self.alive = True
        self.fences = world.rng.random() < 0.5

    def complete(self, batch, results):
        for output in each_output(self.scheduler.complete(batch, results)):
            self.deliver(output)

    def pages_of_transfers(self):
        return [ref for handoff in self.receiver.handoffs.values() for ref in handoff.granted]

    def send(self, writer, message):
        if link := self.links.get(writer):
            link.to_sender.append(message)

    def deliver(self, output):
        if output.finish:
            self.open.remove(output.request_id)
        self.world.on_output(output)

    def abandon(self, request_id):
        self.open.remove(request_id)
        self.world.reports.append(lambda: self.world.retry(request_id))

    def quarantined(self, writer, epoch):
        if self.fences and (link := self.links.get(writer)) and link.epoch == epoch:
            link.distrusted = True

    def cancel(self, request_id):
        if request_id in self.open:
            self.open.remove(request_id)
            self.scheduler.cancel(request_id)
            self.receiver.cancel(request_id)


class Prefill(Engine):
    def __init__(self, world, name):
        super().__init__(world, ShortestPromptFirst())
        self.name = name
        self.alive = True
        self.failed = False
        self.sender = Sender(self.scheduler, self)
        self.links = {}

    def complete(self, batch, results):
        not_finite = self.world.faults and self.world.rng.random() < 0.04
        if not_finite:
            results = StepResults([NO_TOKEN] * batch.num_rows)
        outputs = each_output(self.scheduler.complete(batch, results))
        assert not outputs, "the sender takes every output"

    def pages_of_transfers(self):
        open_transfers = [t for t in self.world.transfers if t.prefill is self and not t.reported]
        return [ref for transfer in open_transfers for ref in transfer.write.sources]

    def connect(self, target):
        if target not in self.links:
            self.links[target] = Link(self, self.world.every_decoder[target])
            self.world.links.append(self.links[target])

    def send(self, target, message):
        if (link := self.links.get(target)) and not link.broken:
            link.to_receiver.append(message)

    def write(self, write):
        self.world.transfers.append(Transfer(self, write, self.links[write.target]))

    def done(self, request_id, committed):
        self.world.on_done(request_id, committed)
