"""A reward for replies that are one JSON object with the right fields, and nothing else."""

import json


def score(solution_str, extra_info, **_):
    expected = {"name": extra_info["name"], "city": extra_info["city"]}
    try:
        reply = json.loads(solution_str)
    except ValueError:
        reply = None
    is_object = isinstance(reply, dict)
    is_right = reply == expected
    # Partial credit tells the better of two wrong replies from the worse, so the model learns before it is ever right.
    fields = sum(f'"{key}": "{value}"' in solution_str for key, value in expected.items()) / len(expected)
    total = 1.0 if is_right else 0.25 * is_object + 0.5 * fields
    return {"score": total, "acc": float(is_right), "valid_json": float(is_object)}
