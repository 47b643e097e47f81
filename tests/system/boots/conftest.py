from tests.system.nova.conftest import sealed  # noqa: F401  (one sandbox for the whole run)
