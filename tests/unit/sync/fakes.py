"""A source, a host and workers that do only what a test tells them, around the real loop."""

import collections
import random
from concurrent.futures import Executor, Future

from ovn_metadata import guest_table
from ovn_metadata.datapath.base import Provisioned
from ovn_metadata.datapath.namespace import driver
from ovn_metadata.errors import HostError
from ovn_metadata.model import Address, Port
from ovn_metadata.source.base import View
from ovn_metadata.source.ovn.networks import Localport, Network, without_disputes
from ovn_metadata.sync.loop import Loop
from ovn_metadata.sync.reconciler import Reconciler

STEPS = ("namespace", "neighbours", "port", "haproxy")
LOCALPORT = Localport("localport", "fa:16:3e:ff:ff:ff", (), None)


def port(name, ip, instance=None):
    mac = f"fa:16:3e:00:00:{ord(name[-1]):02x}"
    return Port(name, instance or f"vm-{name}", "project", "", (mac,), (Address(ip, mac),))


class Cloud:
    """The truth, and the source that reports it."""

    def __init__(self):
        self.ports = {}  # by name: network and port
        self.complete = True
        self._told = {}

    def attachments(self):
        claimed = collections.defaultdict(list)
        for _, (network, port) in sorted(self.ports.items()):
            claimed[network].append(port)
        return {
            network: Network(network, without_disputes(ports), LOCALPORT)
            for network, ports in claimed.items()
        }

    def forget_what_was_told(self):
        self._told = {}

    def poll(self):
        before, self._told = self._told, self.attachments()
        changed = {
            each: self._told.get(each)
            for each in sorted({*before, *self._told})
            if before.get(each) != self._told.get(each)
        }
        return View(changed, complete=self.complete)


class Host:
    """A datapath whose every step can fail, and which checks the order that the loop promises."""

    batch_size = 2

    def __init__(self):
        self.parts = {}  # by network: the steps that are done
        self.neighbours = {}  # by network: MAC by IP
        self.failing = set()  # of network and step
        self.calls = []
        self.published = set()
        self.broken_promises = []
        self.table, self._layouts = None, {}

    def _step(self, network, step):
        if (network, step) in self.failing:
            raise HostError(f"{step} fails")

    def _set_neighbours(self, network, neighbours):
        for key, guest in self.table.guests().items():
            changes = self.neighbours.get(network, {}).get(key.address, neighbours.get(key.address))
            if (
                key.scope == network
                and not guest.refusal
                and changes != neighbours.get(key.address)
            ):
                self.broken_promises.append(f"{key} changed MAC while {guest} was in the table")
        self.neighbours[network] = neighbours

    def resync(self):
        return set(self.parts)

    def provision(self, attachments):
        self.calls += [("provision", attachment.id) for attachment in attachments]
        return {attachment.id: self._provision(attachment) for attachment in attachments}

    def _provision(self, attachment):
        changes = []
        layout = self._layouts[attachment.id] = driver.plan(
            attachment, self._layouts.get(attachment.id)
        )
        try:
            for step in STEPS:
                self._step(attachment.id, step)
                if step == "neighbours":
                    self._set_neighbours(
                        attachment.id, {ip: owner.mac for ip, owner in layout.owners.items()}
                    )
                if step not in self.parts.setdefault(attachment.id, set()):
                    self.parts[attachment.id].add(step)
                    changes.append(step)
        except HostError as error:
            return error
        return Provisioned(layout.entries, changes)

    def ready(self, attachments):
        return {
            attachment for attachment in attachments if self.parts.get(attachment) == set(STEPS)
        }

    def remove(self, *attachments):
        for attachment in attachments:
            self._remove(attachment)

    def _remove(self, attachment):
        self.calls.append(("remove", attachment))
        if attachment in self.published:
            self.broken_promises.append(f"{attachment} was removed while it was published")
        self._set_neighbours(attachment, {})
        for step in reversed(STEPS):
            self._step(attachment, step)
            self.parts.get(attachment, set()).discard(step)
        self.parts.pop(attachment, None)

    def publish(self, served, undecided):
        self.published = set(served) | (
            self.published if undecided is None else self.published & undecided
        )

    def is_published(self, attachment):
        return attachment in self.published


class Worker(Executor):
    """A job runs in two moves, so that a test can put changes before and after its effect."""

    def __init__(self):
        self.moves = []

    def submit(self, work):
        future = Future()

        def run():
            try:
                result = work()
                self.moves.append(lambda: future.set_result(result))
            except HostError as error:
                self.moves.append(lambda error=error: future.set_exception(error))

        self.moves.append(run)
        return future

    def move(self):
        if self.moves:
            self.moves.pop(0)()


class World:
    def __init__(self):
        self.now = 0.0
        self.cloud, self.host = Cloud(), Host()
        self.restart()

    def restart(self):
        """Lose all that the agent had in memory, and the jobs that it had begun."""
        self.cloud.forget_what_was_told()
        self.workers = []
        self.loop = Loop(guest_table.Writer(), lambda: self.now)
        self.table = self.host.table = guest_table.Reader(self.loop.table.descriptors)
        self.reconciler = Reconciler(
            "fake",
            self.cloud,
            self.host,
            self.loop.table,
            self.loop.wake,
            publisher=self.host,
            new_worker=self._new_worker,
        )
        self.loop.reconcilers.append(self.reconciler)

    def _new_worker(self):
        self.workers.append(Worker())
        return self.workers[-1]

    def run_for(self, seconds, workers=None):
        end, order = self.now + seconds, random.Random(0)
        while self.now < end:
            pause_s = self.loop.step()
            if busy := [worker for worker in workers or self.workers if worker.moves]:
                order.choice(busy).move()
            else:
                self.now += max(pause_s, 0.001)

    def served(self):
        return {
            key: guest.instance for key, guest in self.table.guests().items() if not guest.refusal
        }
