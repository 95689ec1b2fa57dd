"""`tunnel bench`."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType

import click
import msgspec

from tunnel.bench import limits
from tunnel.bench.recorder import Progress
from tunnel.bench.target import BenchTarget, HttpCredentials, Load
from tunnel.cli.options import Parsed, json_option, state_option
from tunnel.config.values import parse_duration
from tunnel.errors import TunnelError, UsageError
from tunnel.printable import printable

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _number(low: float, high: float, unit: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= float(text) <= high:
                return float(text)
        except ValueError:
            pass
        raise UsageError(f"{text!r} is not a number of {unit} from {low:g} to {high:,.0f}")

    return parse


def _duration(longest: float) -> Parsed:
    def parse(text: str) -> float:
        if (seconds := parse_duration(text)) > longest:
            raise UsageError(f"{text!r} is over the limit of {longest:g} s")
        return seconds

    return Parsed(parse, "DURATION")


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.option(
    "--rate",
    type=Parsed(_number(limits.MIN_RATE, limits.MAX_RATE, "requests a second"), "N"),
    default="100",
    help="Requests a second, over all connections.",
)
@click.option("--duration", type=_duration(limits.MAX_DURATION), default="10s", help="How long.")
@click.option(
    "--connections",
    type=click.IntRange(1, limits.MAX_CONNECTIONS),
    metavar="N",
    default=16,
    help="To a URL, each carries one request at a time.",
)
@click.option(
    "--size",
    type=click.IntRange(1, limits.MAX_SIZE),
    metavar="BYTES",
    default=256,
    help="Of each echo, or each value put.",
)
@click.option(
    "--timeout",
    type=_duration(limits.MAX_TIMEOUT),
    default="5s",
    help="Silence for this long fails a request.",
)
@click.option("--bulk", is_flag=True, help="Run a snapshot-like transfer beside the requests.")
@click.option("--network", is_flag=True, help="Reach a node at its address on the cluster network.")
@click.option("--compare", metavar="TARGET", help="Then put the same load on a second target.")
@click.option(
    "--max-p99",
    type=Parsed(_number(0, limits.MAX_TIMEOUT * 1000, "milliseconds"), "MS"),
    help="Exit 1 if TARGET's p99 is over this.",
)
@click.option(
    "--max-errors",
    type=click.IntRange(0),
    metavar="N",
    default=0,
    help="Exit 1 if more requests to TARGET fail.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the percentiles in this .png, .svg or .pdf.",
)
@click.option("--cacert", type=_FILE, help="The authority that signed the URL's certificate.")
@click.option("--cert", type=_FILE, help="A client certificate for the URL.")
@click.option("--key", type=_FILE, help="That certificate's key.")
@click.option("--token-file", type=_FILE, help="A bearer token for a kubelet.")
@click.option("--insecure", is_flag=True, help="Do not check the URL's certificate.")
@state_option
@json_option
def command(
    target: str,
    rate: float,
    duration: float,
    connections: int,
    size: int,
    timeout: float,
    bulk: bool,
    network: bool,
    compare: str | None,
    max_p99: float | None,
    max_errors: int,
    plot: Path | None,
    cacert: Path | None,
    cert: Path | None,
    key: Path | None,
    token_file: Path | None,
    insecure: bool,
    state: Path | None,
    as_json: bool,
) -> int:
    """Load-test latency to a node, an etcd or a kubelet.

    TARGET is a node's name, whose agent answers by itself, or the URL of an etcd or a kubelet.
    Requests fall due at a fixed rate, and each is timed from when it was due.
    """
    from tunnel.bench import text
    from tunnel.bench.choice import enter_cluster_network, open_target
    from tunnel.bench.generator import measure
    from tunnel.bench.report import BenchReport, breaches

    load = Load(rate, duration, connections, size, timeout, bulk)
    credentials = HttpCredentials(cacert, cert, key, token_file, insecure)
    if network:
        enter_cluster_network(state)
    plotting = _plotting(plot) if plot else None
    stop = threading.Event()
    with ExitStack() as cleanup:
        targets: list[BenchTarget] = []
        for name in [target] if compare is None else [target, compare]:
            targets.append(open_target(name, load, state, credentials, network))
            cleanup.callback(targets[-1].close)
        _stop_on_signals(stop)
        reports: list[BenchReport] = []
        for each in targets:
            if not (reports and stop.is_set()):
                reports.append(measure(each, load, stop, partial(_show, each.name, load)))
                _replace_line("")
        if as_json:
            whole = msgspec.structs.replace(reports[0], compare=next(iter(reports[1:]), None))
            click.echo(msgspec.json.encode(whole))
        else:
            click.echo(text.table(reports))
        for note in (note for report in reports for note in text.notes(report)):
            click.echo(f"tunnel: {printable(note)}", err=True)
        if plotting:
            plotting.draw(reports, plot)
    if stop.is_set():
        return 128 + signal.SIGINT
    if found := breaches(reports[0], max_p99, max_errors):
        raise TunnelError("; ".join(found))
    return 0


def _plotting(path: Path) -> ModuleType:
    try:
        from tunnel.bench import plot
    except ImportError as error:
        raise UsageError("--plot needs matplotlib; run: pip install matplotlib") from error
    plot.check_destination(path)
    return plot


def _stop_on_signals(stop: threading.Event) -> None:
    """The first signal ends the run in good order, and the second ends the process."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)


def _show(name: str, load: Load, progress: Progress) -> None:
    _replace_line(
        f"{name}: {progress.finished}/{load.requests} requests, {progress.errors} errors, "
        f"slowest just now {progress.slowest_ms:.1f} ms"
    )


def _replace_line(line: str) -> None:
    # One plain line: drawing more would hold the interpreter long enough to show in the tail.
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{printable(line)}", err=True, nl=False)
