from pathlib import Path

# What the other tests check does not depend on a macvtap link's mode, so one mode is enough.
IN_EVERY_MODE = {"test_identity.py", "test_limits.py", "test_restart.py"}
FURTHER_MODES = {"macvtap-vepa", "macvtap-private", "macvtap-passthru"}


def pytest_collection_modifyitems(items):
    def is_needless(item):
        rig = item.callspec.params.get("rig") if hasattr(item, "callspec") else None
        is_here = item.path.parent == Path(__file__).parent
        return is_here and rig in FURTHER_MODES and item.path.name not in IN_EVERY_MODE

    items[:] = [item for item in items if not is_needless(item)]
