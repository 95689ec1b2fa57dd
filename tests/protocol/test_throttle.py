"""The throttle on a simulated line of 20 Mbit/s and 40 ms, with a queue of up to 300 ms."""

from statistics import median

import pytest

from tests.protocol.bottleneck import Line, Path, cubic
from tunnel.limits import KIB


def p99(queues):
    return queues[len(queues) * 99 // 100]


def start(line, paths):
    transfers = []
    for path in paths:
        transfers.append(path.transfer())
        line.run(0.4)
    return transfers


@pytest.mark.parametrize(
    "far_end",
    [{}, {"stamps": False}, {"drift": 500e-6}, {"drift": -500e-6}],
    ids=["usual", "released", "fast clock", "slow clock"],
)
def test_one_transfer_fills_the_line_and_not_its_queue(far_end):
    line = Line()
    transfer = Path(line, **far_end).transfer()
    line.run(3)
    queues, [share] = line.measure(12, transfer)
    assert share > 0.9 and p99(queues) < 0.01


@pytest.mark.parametrize("paths", [1, 8])
def test_eight_transfers_share_the_line_fairly_with_a_short_queue(paths):
    line = Line()
    transfers = start(line, [Path(line) for _ in range(paths)] * (8 // paths))
    line.run(3)
    queues, shares = line.measure(12, *transfers)
    assert p99(queues) < 0.015
    assert sum(shares) > 0.9 and min(shares) > 0.8 * max(shares)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("unlike", [{"rtt": 0.1}, {"jitter": 0.003}], ids=["long", "jitter"])
def test_eight_busy_hosts_share_a_line_fairly(unlike, seed):
    line = Line(seed=seed, **unlike)
    transfers = start(line, [Path(line, pause=0.003) for _ in range(8)])
    line.run(5)
    queues, shares = line.measure(10, *transfers)
    assert median(queues) < 0.015
    assert sum(shares) > 0.9 and min(shares) > 0.6 * max(shares)


@pytest.mark.parametrize("paths", [1, 4])
@pytest.mark.parametrize("mbit", [5, 20, 50])
def test_the_queue_stays_short_where_acknowledgements_share_it(mbit, paths):
    line = Line(mbit)
    line.down = line.up  # as on Wi-Fi, or at a relay
    transfers = [Path(line).transfer() for _ in range(paths)]
    line.run(5)
    queues, shares = line.measure(5, *transfers)
    assert sum(shares) > 0.85 and p99(queues) < 0.04


def test_a_long_line_settles_after_slow_start():
    line = Line(rtt=0.2, seed=1)
    transfer = Path(line).transfer()
    line.run(5)
    queues, [share] = line.measure(5, transfer)
    assert share > 0.9 and p99(queues) < 0.03


@pytest.mark.parametrize("cubic_first", [True, False])
@pytest.mark.parametrize(("way", "least"), [("up", 0.35), ("down", 0.8)])
def test_a_transfer_keeps_its_share_beside_a_loss_based_tcp(way, least, cubic_first):
    line = Line()
    rival = cubic(line, getattr(line, way)) if cubic_first else None
    line.run(5 * cubic_first)
    transfer = Path(line).transfer()
    line.run(5 * (not cubic_first))
    rival = rival or cubic(line, getattr(line, way))
    line.run(10)
    _, [share, rivals] = line.measure(60, transfer, rival)  # a dozen of cubic's cycles
    assert share > least and rivals > 0.25


@pytest.mark.parametrize("same_end", ["here", "there"])
def test_paths_of_one_process_stop_competing_once_the_loss_based_tcp_has_gone(same_end):
    line = Line()
    transfers = start(line, [Path(line, **{same_end: 77.0}) for _ in range(4)])
    rival = cubic(line, line.up)
    line.run(10)
    rival.stop()
    assert any(p99(line.measure(8)[0]) < 0.015 for _ in range(12)), "not within six pauses"
    queues, shares = line.measure(5, *transfers)
    assert p99(queues) < 0.015 and sum(shares) > 0.9


def test_a_transfer_recovers_when_the_round_trip_rises():
    line = Line()
    transfer = Path(line).transfer()
    line.run(4)
    line.rtt = 0.1
    line.run(5)
    assert line.measure(5, transfer)[1] > [0.7]
    line.run(15)
    queues, [share] = line.measure(5, transfer)
    assert share > 0.9 and p99(queues) < 0.02


def test_jitter_is_not_taken_for_a_queue():
    line = Line(jitter=0.01)
    transfer = Path(line).transfer()
    line.run(3)
    queues, [share] = line.measure(15, transfer)
    assert share > 0.7 and p99(queues) < 0.025


@pytest.mark.parametrize("seed", range(3))
def test_a_line_whose_delay_leaps_does_not_starve_a_transfer(seed):
    line = Line(seed=seed)

    def leap():  # as when a pipe mends one loss after another
        line.jitter = line.random.choice([0.1, 0.3])
        line.at(line.now + 0.2, leap)

    leap()
    transfer = Path(line).transfer()
    line.run(10)
    _, [share] = line.measure(20, transfer)
    assert share * line.rate > 1e6 / 8


def test_one_false_sample_does_not_starve_a_transfer():
    line = Line()
    transfer = Path(line).transfer()
    line.run(3)
    line.rtt = 0.02
    line.run(0.01)
    line.rtt = 0.04
    line.run(4)
    assert line.measure(15, transfer)[1] > [0.8]


def test_a_quiet_flow_never_waits_for_the_heavy_ones():
    line = Line()
    path = Path(line)
    start(line, [path] * 4)
    beats = path.transfer(0)
    for _ in range(50):
        assert path.throttle.is_full
        beats.write(256)
        assert beats.left == 0
        line.run(0.1)


def test_a_flow_that_sends_less_than_its_path_takes_becomes_quiet_again():
    line = Line()
    transfer = Path(line).transfer(200 * KIB)
    assert transfer.sender.outbound.is_heavy
    for _ in range(100):
        line.run(0.1)
        transfer.write(24_000)
    assert not transfer.sender.outbound.is_heavy


def test_a_flow_whose_frames_are_lost_does_not_hold_up_the_others():
    line = Line()
    cut, other = start(line, [Path(line)] * 2)
    line.run(2)
    cut.is_cut = True
    line.run(2)
    assert line.measure(2, other)[1] > [0.9]
