from tests.unit.store.conftest import config, folder, tool

__all__ = ["config", "folder", "tool"]
