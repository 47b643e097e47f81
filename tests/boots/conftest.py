from tests.nova.conftest import sealed  # noqa: F401  (one sandbox for the whole run)
