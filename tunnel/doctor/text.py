"""The findings as lines for a terminal."""

from collections import Counter
from collections.abc import Sequence

import click

from tunnel.doctor.finding import Finding, Grade
from tunnel.printable import printable

_COLOURS = {Grade.OK: "green", Grade.SKIP: None, Grade.WARN: "yellow", Grade.FAIL: "red"}


def render(findings: Sequence[Finding]) -> str:
    width = max(len(each.check) for each in findings)
    lines = []
    for each in findings:
        label = each.grade.upper() if each.fix else each.grade
        grade = click.style(f"{label:<4}", fg=_COLOURS[each.grade])
        text = f"{each.subject}: {each.message}" if each.subject else each.message
        lines.append(f"{grade}  {each.check:<{width}}  {printable(text)}")
        if each.fix:
            lines.append(f"{'':<{width + 6}}  fix: {printable(each.fix)}")
    counts = Counter(each.grade for each in findings)
    summary = (
        f"{counts[Grade.FAIL]} failed, {counts[Grade.WARN]} warned, "
        f"{counts[Grade.OK]} passed, {counts[Grade.SKIP]} skipped"
    )
    return "\n".join([*lines, "", summary])
