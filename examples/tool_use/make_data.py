"""Write staff.json, a made-up staff directory, and train.jsonl and test.jsonl, which ask about the people in it."""

import json
import random
from pathlib import Path

TRAIN_NAMES = """Maria Tom Aisha Kenji Olga Pedro Nina Omar Grace Ivan Lucy Ravi Emma Hugo Sara Felix Chen Alice Diego
Ruth Paul Anna Mark Julia Sam Laura Eric Rosa Adam Clara Ben Helen Carl Maya Luke Irene Oscar Zoe Simon Eva"""
TEST_NAMES = "Jonas Leila Victor Hannah Amir Sofia Peter Naomi Daniel Priya Martin Elena Jack Fatima Leo Karen"
QUESTIONS = {
    "age": ["How old is {}?", "What is {}'s age?"],
    "room": ["Where does {} sit?", "Which office is {} in?"],
    "phone": ["How can I call {}?", "What do I dial to reach {}?"],
    "joined": ["When did {} start here?", "In which year was {} hired?"],
}

rng = random.Random(0)
staff = {
    name: {
        "room": rng.randint(100, 499),
        "age": rng.randint(35, 65),
        "phone": rng.randint(500, 999),
        "joined": rng.randint(2010, 2025),
    }
    for name in TRAIN_NAMES.split() + TEST_NAMES.split()
}
Path("staff.json").write_text(json.dumps(staff))

# Training never sees the people of the test rows, so their answers can only come from the tool.
for path, names in [("train.jsonl", TRAIN_NAMES), ("test.jsonl", TEST_NAMES)]:
    rows = [
        {"prompt": rng.choice(wordings).format(name), "answer": str(staff[name][field])}
        for name in names.split()
        for field, wordings in QUESTIONS.items()
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(rows)} rows to {path}.")
