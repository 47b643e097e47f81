from tests.functional.trust.conftest import guest, ovn_datapath  # noqa: F401
