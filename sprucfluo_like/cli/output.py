"""Users' text on a terminal."""


def printable(text: str) -> str:
    """File names and records must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
