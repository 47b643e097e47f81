from tests.functional.rigs.namespace import NamespaceRig


class FlowRig(NamespaceRig):
    datapath = "flow"


RIGS = {"flow": FlowRig}
