"""Whatever happens, in whatever order: no identity is ever wrong, and the host converges."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from ovn_metadata.guest_table import Key
from tests.unit.sync.fakes import STEPS, World, port

NETWORKS = st.sampled_from(["red", "blue", "green"])
PORTS = st.sampled_from(["a", "b", "c"])
ADDRESSES = st.sampled_from(["10.0.0.1", "10.0.0.2"])
INSTANCES = st.sampled_from(["vm1", "vm2", "vm3"])
MOVES = st.lists(st.integers(0, 2), max_size=8)


class Hypervisor(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()

    def owners(self):
        """Worked out apart from the product: an address with exactly one claim."""
        claims = {}
        for network, each in self.world.cloud.ports.values():
            claims.setdefault(Key(network, each.addresses[0].ip), []).append(each)
        return {key: ports[0] for key, ports in claims.items() if len(ports) == 1}

    def go_on(self, moves):
        """Let the loop see the change, and the workers get some way with their jobs."""
        for worker in [None, *moves]:
            if worker is not None:
                self.world.workers[worker].move()
            self.world.now += 0.1
            self.world.loop.step()
            self.no_identity_is_wrong()

    @rule(name=PORTS, network=NETWORKS, ip=ADDRESSES, instance=INSTANCES, moves=MOVES)
    def bind_or_edit(self, name, network, ip, instance, moves):
        self.world.cloud.ports[name] = (network, port(name, ip, instance))
        self.go_on(moves)

    @rule(name=PORTS, moves=MOVES)
    def unbind(self, name, moves):
        self.world.cloud.ports.pop(name, None)
        self.go_on(moves)

    @rule(network=NETWORKS, step=st.sampled_from(STEPS), noticed=st.booleans(), moves=MOVES)
    def drift(self, network, step, noticed, moves):
        self.world.host.parts.get(network, set()).discard(step)
        if noticed:
            self.world.reconciler.request_resync(network)
        self.go_on(moves)

    @rule(network=NETWORKS, step=st.sampled_from(STEPS), moves=MOVES)
    def start_or_stop_failing(self, network, step, moves):
        self.world.host.failing ^= {(network, step)}
        self.go_on(moves)

    @rule(moves=MOVES)
    def lose_or_regain_the_full_view(self, moves):
        self.world.cloud.complete ^= True
        self.go_on(moves)

    @rule(moves=MOVES)
    def be_killed(self, moves):
        self.world.restart()
        self.go_on(moves)

    @rule()
    def rest(self):
        self.world.run_for(2)

    @invariant()
    def no_identity_is_wrong(self):
        owners = self.owners()
        for key, instance in self.world.served().items():
            assert instance == owners[key].instance
            assert self.world.host.neighbours[key.scope][key.address] == owners[key].macs[0]
        assert not self.world.host.broken_promises

    def teardown(self):
        world = self.world
        world.host.failing, world.cloud.complete = set(), True
        world.reconciler.request_resync()  # as the timer does, for the drift that nobody noticed
        world.run_for(20)
        self.no_identity_is_wrong()
        assert world.served() == {key: each.instance for key, each in self.owners().items()}
        assert world.host.parts == {each: set(STEPS) for each in world.cloud.attachments()}
        assert (
            world.host.published
            == world.reconciler.attachments.keys()
            == world.cloud.attachments().keys()
        )


TestHypervisor = Hypervisor.TestCase
TestHypervisor.settings = settings(
    max_examples=150, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
