"""The benchmark behind `tox -e bench`. docs/performance.md has its method and figures."""
