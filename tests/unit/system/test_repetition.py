"""Back-off and log-once."""

import logging

from ovn_metadata.system import log_once
from ovn_metadata.system.backoff import Backoff


def test_pauses_grow_to_a_limit_and_start_over():
    backoff = Backoff(1, 5)
    assert [backoff.next_s() for _ in range(2000)][:5] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next_s() == 1


def test_a_warning_is_logged_again_only_after_its_cause_has_passed(caplog):
    once = log_once.LogOnce(logging.getLogger())
    for message in "aab":
        once.warn("kind", message)
    assert (once.forget("kind"), once.forget("kind")) == (True, False)
    once.warn("kind", "a")
    assert caplog.messages == ["a", "b", "a"]


def test_a_flood_of_one_kind_is_cut_short_and_hides_no_other(caplog):
    once = log_once.LogOnce(logging.getLogger())
    for number in range(1000):
        once.warn("flood", str(number))
    once.warn("other", "heard")
    assert caplog.messages[log_once.MOST_OF_A_KIND :] == ["heard"]
