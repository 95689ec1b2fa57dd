"""The open loop, against a stand-in for the responder that can be made to misbehave."""

import contextlib
import socket
import threading
import time

import msgspec
import pytest

from tunnel.bench.generator import measure
from tunnel.bench.node import NodeTarget
from tunnel.bench.report import breaches
from tunnel.bench.target import Load
from tunnel.bench.text import notes
from tunnel.errors import TunnelError

SIZE = 8
LOAD = Load(rate=200, duration=0.5, connections=2, size=SIZE, timeout=30, bulk=False)


class Responder:
    """`answer(number, request)` gives each reply; None hangs up."""

    def __init__(self, answer=lambda _, request: request):
        self.answer = answer
        self.seen = 0
        self.refusing = False
        self.lock = threading.Lock()

    def open_flow(self):
        if self.refusing:
            raise TunnelError("node is offline")
        ours, theirs = socket.socketpair()
        threading.Thread(target=self.serve, args=(theirs,), daemon=True).start()
        return ours

    def serve(self, sock):
        with sock, contextlib.suppress(OSError):
            sock.sendall(sock.recv(1))
            while request := sock.recv(SIZE, socket.MSG_WAITALL):
                with self.lock:
                    self.seen += 1
                    reply = self.answer(self.seen, request)
                if reply is None:
                    return
                sock.sendall(reply)


def run(responder, stop=None, show=lambda _: None, **changes):
    load = msgspec.structs.replace(LOAD, **changes)
    target = NodeTarget("node", responder.open_flow, load)
    return measure(target, load, stop or threading.Event(), show)


def test_it_makes_rate_times_duration_requests_and_spreads_them_over_the_duration():
    responder, started = Responder(), time.monotonic()
    report = run(responder)
    assert (report.requests, report.errors, responder.seen) == (100, 0, 100)
    assert time.monotonic() - started >= 0.495


def test_a_pause_shows_in_every_request_that_fell_due_during_it():
    def pause_at_first(number, request):
        time.sleep(1 if number == 1 else 0)
        return request

    progress = []
    report = run(Responder(pause_at_first), show=progress.append, duration=1)
    # A closed loop would see one slow request for each connection, and a median near zero.
    assert report.latency_ms.max >= 999
    assert report.latency_ms.p50 >= 490
    assert report.supports.election_timeout_ms >= 2000
    assert progress


@pytest.mark.parametrize(
    ("fault", "cause"), [(None, "connection|pipe"), (bytes(SIZE), "the echo differs")]
)
def test_a_broken_flow_is_counted_and_dialled_again(fault, cause):
    responder = Responder(lambda number, request: fault if number == 3 else request)
    report = run(responder, connections=1, rate=50, duration=1)
    assert report.requests == 50
    assert 0 < report.errors == sum(report.error_causes.values()) < 48
    assert any(word in each for each in report.error_causes for word in cause.split("|"))
    assert report.supports is None
    assert breaches(report, None, max_errors=0)
    assert not breaches(report, None, max_errors=report.errors)


def test_requests_to_a_node_that_has_gone_are_all_counted():
    def go_away(number, request):
        responder.refusing = number > 10
        return None if responder.refusing else request

    responder = Responder(go_away)
    report = run(responder, connections=1)
    assert (report.requests, report.errors) == (100, 90)


def test_a_target_that_falls_silent_times_out_and_never_passes():
    report = run(Responder(lambda *_: b""), timeout=1, duration=0.1)
    assert (report.requests, report.errors, report.latency_ms) == (20, 20, None)
    assert "timed out" in report.error_causes
    assert breaches(report, None, max_errors=1000)


def test_a_rate_that_it_cannot_keep_is_admitted():
    report = run(Responder(), rate=5_000_000, duration=0.004)
    assert report.requests == 20_000
    assert report.generator.fell_behind or report.generator.queued_requests > 10_000
    assert any("--rate" in note for note in notes(report))


def test_stopping_reports_the_part_that_ran():
    stop = threading.Event()

    def stop_at_tenth(number, request):
        if number == 10:
            stop.set()
        return request

    responder = Responder(stop_at_tenth)
    report = run(responder, stop, duration=600)
    assert 10 <= report.requests == responder.seen < 10_000
