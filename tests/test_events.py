"""A flood of one event neither fills the log nor hides another."""

import logging

import pytest

from tunnel.events import BURST, REMEMBERED, Events


@pytest.mark.parametrize(("level", "rate"), [("info", 100), ("warn", 5)])
def test_lines_are_bounded_and_every_event_is_counted(caplog, level, rate):
    caplog.set_level(logging.INFO, "tunnel")
    events = Events(lambda: step / 1000)
    for step in range(10_000):
        getattr(events, level)("flood", f"number {step}")
    assert len(caplog.records) == pytest.approx(BURST + 10 * rate, abs=2)
    assert caplog.records[-1].fields["lines_left_out"] > 0
    assert events.counts["flood", ""] == 10_000


def test_a_flood_pushes_out_only_its_own_kind(caplog):
    events = Events(lambda: 0)
    events.warn("store_unavailable", "the store is down")
    for number in range(1000):
        events.warn("source_refused", f"refused {number}", reason="forbidden")
    events.warn("source_refused", "another reason", reason="other")
    messages = [problem.message for problem in events.problems]
    assert len(messages) == REMEMBERED
    assert messages[0] == "the store is down"
    assert messages[-2:] == ["refused 999", "another reason"]
    assert caplog.messages[-1] == "another reason"
