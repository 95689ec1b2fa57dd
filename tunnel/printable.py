"""Keeps text from users and the wire from acting on a terminal or forging a line."""


def printable(text: str) -> str:
    """`text` with every control, line-breaking or direction-changing character spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
