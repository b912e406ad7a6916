"""The tool, and a reward for the reply that ends an episode."""

import json
import re
from pathlib import Path

STAFF = json.loads(Path(__file__).with_name("staff.json").read_text())


def lookup(person: str) -> str:
    """Look up a colleague.

    Args:
        person: The person.
    """
    if person not in STAFF:
        raise ValueError("No such person.")  # the model reads this as the call's result
    return json.dumps(STAFF[person])


def correct(completions: list[list[dict]], answer: list[str], **_) -> list[float]:
    """Score 1 if the model's last message has the right number and no other, so copying the whole record scores 0."""
    replies = (messages[-1]["content"] if messages[-1]["role"] == "assistant" else "" for messages in completions)
    return [float(re.findall(r"\d+", reply) == [right]) for reply, right in zip(replies, answer, strict=True)]
