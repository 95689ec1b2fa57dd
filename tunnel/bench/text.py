"""Reports as a table, and the notes that say how far to trust them."""

from collections.abc import Iterator, Sequence

import msgspec

from tunnel.bench.limits import LATE_SHARE
from tunnel.bench.report import BenchReport
from tunnel.printable import printable

_PERCENTILES = ("p50", "p90", "p99", "p99.9", "max")


def table(reports: Sequence[BenchReport]) -> str:
    """A column for each report, and with two of them a third for the ratio of their latencies."""
    columns = [_cells(report) for report in reports]
    if len(reports) == 2 and reports[0].latency_ms and reports[1].latency_ms:
        first, second = (msgspec.to_builtins(report.latency_ms) for report in reports)
        ratios = {name: f"{first[name] / second[name]:.2f}" for name in _PERCENTILES}
        columns.append({"target": "ratio", **ratios})
    labels = list(dict.fromkeys(label for column in columns for label in column))
    columns.insert(0, {label: label for label in labels})
    widths = [max(map(len, column.values())) for column in columns]
    lines = [
        "   ".join(
            column.get(label, "").ljust(width)
            for column, width in zip(columns, widths, strict=True)
        ).rstrip()
        for label in labels
    ]
    causes = [
        f"{count} failed at {report.target}: {cause}"
        for report in reports
        for cause, count in report.error_causes.items()
    ]
    return "\n".join(map(printable, [*lines, *([""] if causes else []), *causes]))


def _cells(report: BenchReport) -> dict[str, str]:
    cells = {
        "target": f"{report.target} ({report.kind})",
        "requests": f"{report.requests} at {report.rate:g}/s",
        "errors": str(report.errors),
    }
    latency = msgspec.to_builtins(report.latency_ms)
    cells |= {name: f"{latency[name]:.2f} ms" if latency else "-" for name in _PERCENTILES}
    if len(report.operations) > 1:
        for name, each in report.operations.items():
            cells[f"{name} p50, p99"] = f"{each.p50:.2f}, {each.p99:.2f} ms"
    if report.bulk:
        cells["bulk"] = f"{report.bulk.mbit_per_s:.1f} Mbit/s, {report.bulk.errors} errors"
    supports = report.supports
    unsupported = "none: requests failed" if report.errors else "none: too slow for etcd"
    cells["etcd heartbeat"] = f"{supports.heartbeat_interval_ms} ms" if supports else unsupported
    cells["etcd election"] = f"{supports.election_timeout_ms} ms" if supports else unsupported
    return cells


def notes(report: BenchReport) -> Iterator[str]:
    generator = report.generator
    if generator.fell_behind:
        yield (
            f"the generator fell behind: {generator.late_requests} requests started late, by up to "
            f"{generator.worst_lag_ms:.0f} ms, at {generator.core_share:.0%} of a core. That time "
            "is in the latencies; lower --rate, or use a quieter host"
        )
    if generator.queued_requests > LATE_SHARE * report.requests:
        yield (
            f"{generator.queued_requests} requests to {report.target} waited for a free "
            "connection. That time is in the latencies; unless the target stalled, "
            "raise --connections or lower --rate"
        )
