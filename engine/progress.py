"""A count that rises whenever this process finishes a piece of work, which tells a slow worker from a stuck one."""

_count = 0


def note_progress() -> None:
    """Call this after each pass, decoding round or weight. It never waits for the device."""
    global _count
    _count += 1


def progress_count() -> int:
    return _count
