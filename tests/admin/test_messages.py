import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunnel.admin import messages
from tunnel.admin.messages import GetStatus, OpenFlow
from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Target
from tunnel.protocol.reasons import Reason, Refused

KNOWN = (GetStatus, OpenFlow)
VALID = messages.encode_request(OpenFlow(Target("a", "kubelet")))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["target", "node", "service"]), inner)
    ),
    max_leaves=5,
)
shaped = st.fixed_dictionaries(
    {"command": st.sampled_from(["GetStatus", "OpenFlow"]) | values, "arguments": values}
).map(lambda request: json.dumps(request).encode())
damaged = st.builds(
    lambda at, junk: VALID[:at] + junk + VALID[at + 1 :],
    st.integers(0, len(VALID)),
    st.binary(max_size=3),
)


@seeded
@given(st.binary() | shaped | damaged)
def test_any_bytes_give_a_known_request_or_a_usage_error(line):
    with suppress(UsageError):
        assert isinstance(messages.decode_request(line, KNOWN), KNOWN)


@seeded
@given(st.text(), st.text())
def test_a_request_is_one_line_and_reads_back_the_same(node, service):
    request = OpenFlow(Target(node, service))
    line = messages.encode_request(request)
    assert line.count(b"\n") == 1
    assert messages.decode_request(line, KNOWN) == request


def test_deep_nesting_is_a_usage_error():
    with pytest.raises(UsageError):
        messages.decode_request(b'{"command":"GetStatus","arguments":' + b"[" * 60_000, KNOWN)


@pytest.mark.parametrize(
    "error", [TunnelError("failed"), UsageError("wrong"), Refused(Reason.RESET, "cut")]
)
def test_an_error_arrives_as_the_kind_that_was_raised(error):
    with pytest.raises(TunnelError) as raised:
        messages.decode_reply(messages.encode_failure(error), int)
    assert type(raised.value) is type(error)
    assert (str(raised.value), vars(raised.value)) == (str(error), vars(error))
