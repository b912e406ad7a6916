"""Write tasks.jsonl: requests for a small Python function, each with unit tests as its answer."""

import json
from pathlib import Path

# Each task has the function's name, what it returns, and a solution from which the tests are made.
TASKS = [
    ("above", "the items of xs that are above {}", lambda xs, n: [x for x in xs if x > n]),
    ("count_below", "how many items of xs are below {}", lambda xs, n: sum(x < n for x in xs)),
    ("first", "the first {} items of xs", lambda xs, n: xs[:n]),
    ("last", "the last {} items of xs", lambda xs, n: xs[-n:]),
    ("multiples", "the items of xs that are divisible by {}", lambda xs, n: [x for x in xs if x % n == 0]),
    ("scale", "each item of xs times {}", lambda xs, n: [x * n for x in xs]),
    ("smallest", "the {} smallest items of xs, sorted", lambda xs, n: sorted(xs)[:n]),
    ("without", "xs without any {}", lambda xs, n: [x for x in xs if x != n]),
]
INPUTS = [[], [3, 8, 2, 5], [9, 4, 7, 1, 6, 2, 8, 3, 5, 4]]

rows = [
    {
        "prompt": f"Write a Python function {name}(xs) that returns {result.format(n)}.",
        "answer": [f"assert {name}({xs}) == {solution(xs, n)}" for xs in INPUTS],
    }
    for name, result, solution in TASKS
    for n in range(2, 10)
]
Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
print(f"Wrote {len(rows)} rows to tasks.jsonl.")
