"""Users' text on a terminal or a page."""


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters, other than those to `keep`, so that they steer nothing."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
