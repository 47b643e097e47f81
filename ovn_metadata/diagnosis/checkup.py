"""Checks a configuration against this host: its options, files, programs and connections."""

from __future__ import annotations

from collections.abc import Iterator

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight
from ovn_metadata.config import ini, reading, spelling
from ovn_metadata.diagnosis import requirements, trial
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error


def check(flags: list[str], *, connect: bool) -> Iterator[Verdict]:
    """Read the files that `flags` select, and check all they say."""
    logs.register_options(conf := cfg.ConfigOpts())
    try:
        paths = ini.paths(reading.parse(conf, flags))
        for mistake in spelling.review(ini.assignments(conf)):
            verdict = remark if mistake.is_harmless else fault
            yield verdict("spelling", mistake.detail, mistake.advice)
        config = reading.build(conf)
        preflight.check_options(config)
        logs.check_options(conf)
    except Error as error:
        yield fault("options", str(error))
        return
    if paths:
        yield ok("options", f"read {', '.join(paths)}")
    else:
        yield remark("options", "found no config file, so all are defaults", "give --config-file")
    if config.has_remote_backend and not config.shared_secret:
        yield remark("secret", "metadata_proxy_shared_secret is empty, so anybody can sign")
    yield requirements.kernel(config)
    yield requirements.haproxy()
    unready = False
    for name, step in preflight.checks(config).items():
        try:
            step(config)
            yield ok(name, "usable")
        except Error as error:
            unready = True
            yield fault(name, str(error))
    yield from trial.run(config, conf, connect=connect and not unready)
