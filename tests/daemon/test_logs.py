import json
import logging
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from tunnel.daemon.limits import LOG_BACKLOG_LINES, LOG_VALUE_CHARACTERS
from tunnel.daemon.logs import JsonFormat, LogWriter, TextFormat

seeded = settings(derandomize=True, deadline=None, database=None)
wire_text = st.text(st.characters() | st.sampled_from('\n\r\x1b\x7f\x9b\u2028\u202e\udc80"%'))


def record(message, **fields):
    return logging.makeLogRecord(
        {"msg": message, "levelname": "WARNING", "event": "flow_refused", "fields": fields}
    )


@seeded
@given(wire_text)
def test_any_text_gives_one_printable_line(text):
    for form in (TextFormat(), JsonFormat()):
        assert form.format(record(text, node=text)).isprintable()


@seeded
@given(st.text(max_size=LOG_VALUE_CHARACTERS))
def test_json_keeps_the_text_exactly(text):
    entry = json.loads(JsonFormat().format(record(text, node=text, flows=3)))
    assert (entry["message"], entry["node"], entry["flows"]) == (text, text, 3)


def test_a_value_cannot_pass_for_another_field():
    line = TextFormat().format(record("no", node='a" source=10.0.0.1', source="[::1]:5"))
    assert line.endswith(r' warning flow_refused no node="a\" source=10.0.0.1" source=[::1]:5')


def test_a_long_value_is_cut():
    line = TextFormat().format(record("x" * 100_000, detail="y" * 100_000))
    assert len(line) < 3 * LOG_VALUE_CHARACTERS


def test_a_reader_that_stalls_costs_lines_and_blocks_nothing():
    unread, pipe = os.pipe()
    writer = LogWriter(pipe)
    for _ in range(LOG_BACKLOG_LINES + 2000):
        writer.emit(record("x" * 1000))
    assert writer.dropped > 0
    os.close(unread)
    writer.finish()
