"""When a connection is probed, and when its silence counts against it."""

from math import inf

from pytest import approx

from tunnel.limits import GIVE_UP_AFTER, IN_USE_FOR, KEEP_ALIVE, MIN_PATIENCE, QUIET
from tunnel.protocol.liveness import MEASURE_EVERY, Liveness


def exchange(liveness, now, rtt):
    liveness.probed(1, now)
    liveness.sent_at = now
    liveness.heard_at = now + rtt
    liveness.answered(1, now + rtt)


def measured(*rtts):
    """A connection that has answered a probe each second, the last one at time 0."""
    liveness = Liveness(-len(rtts), rtts[0])
    for number, rtt in enumerate(rtts, 1):
        exchange(liveness, number - len(rtts), rtt)
    return liveness


def test_an_idle_connection_is_probed_only_to_keep_it_alive():
    assert measured(0.02).probe_due_at(1, KEEP_ALIVE) == approx(0.02 + KEEP_ALIVE)


def test_one_that_the_other_end_keeps_alive_is_still_measured_now_and_then():
    liveness = measured(0.02)
    liveness.heard_at = 100 * KEEP_ALIVE
    assert liveness.probe_due_at(liveness.heard_at, KEEP_ALIVE) == 6 * KEEP_ALIVE


def test_a_connection_in_use_is_probed_after_a_short_silence_in_either_direction():
    for heard_at, sent_at in ((0.5, 0.6), (0.6, 0.5)):
        liveness = measured(0.02)
        liveness.used_at, liveness.heard_at, liveness.sent_at = 0.6, heard_at, sent_at
        assert liveness.probe_due_at(0.6, KEEP_ALIVE) == approx(0.5 + QUIET)
        assert liveness.probe_due_at(0.7 + IN_USE_FOR, KEEP_ALIVE) == approx(heard_at + KEEP_ALIVE)


def test_a_busy_connection_is_still_measured():
    liveness = measured(0.02)
    liveness.used_at = liveness.heard_at = liveness.sent_at = 0.99
    assert liveness.probe_due_at(0.99, KEEP_ALIVE) == MEASURE_EVERY


def test_silence_is_suspect_only_after_a_probe_and_until_anything_is_heard():
    liveness = measured(0.02)
    assert not liveness.is_suspect(1000)
    liveness.probed(2, 1000)
    assert not liveness.is_suspect(1000 + 0.9 * MIN_PATIENCE)
    liveness.probed(3, 1000 + 0.9 * MIN_PATIENCE)  # asking again wins no time
    assert liveness.is_suspect(1000 + 1.1 * MIN_PATIENCE)
    liveness.heard_at = 1001
    assert not liveness.is_suspect(2000)
    assert liveness.asked_at == inf


def test_patience_covers_a_long_or_unsteady_round_trip():
    assert measured(*[0.02] * 20).patience == MIN_PATIENCE
    assert measured(*[0.6] * 20).patience > 0.6
    assert measured(*[0.02, 0.12] * 10).patience > 2 * 0.12


def test_an_answer_that_waited_out_a_blackout_hardly_counts():
    liveness = measured(*[0.02] * 20)
    exchange(liveness, 1, 25)
    assert liveness.rtt == approx(0.02)
    assert liveness.patience < 3 * MIN_PATIENCE


def test_probes_of_an_idle_and_silent_connection_back_off():
    liveness, times = measured(0.02), [10.0]
    while times[-1] < 10 + GIVE_UP_AFTER:
        liveness.probed(len(times), times[-1])
        times.append(liveness.probe_due_at(times[-1], KEEP_ALIVE))
    assert times[1] == approx(10 + QUIET)
    assert len(times) < 30


def test_one_that_talks_but_answers_no_probe_is_deaf():
    liveness = measured(0.02)
    liveness.probed(7, 1)
    liveness.heard_at = late = 2 + GIVE_UP_AFTER
    liveness.answered(8, late)  # a guess
    assert liveness.is_deaf(late)
    liveness.answered(7, late)
    assert not liveness.is_deaf(late)


def test_a_slow_handshake_does_not_make_it_patient_for_long():
    liveness = Liveness(0, 0.5)
    exchange(liveness, 0, 0.02)
    assert liveness.patience < 2 * MIN_PATIENCE
