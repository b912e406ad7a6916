"""Write train.jsonl and test.jsonl: customers' messages, each with the name and the city that it mentions."""

import json
import random
from pathlib import Path

NAMES = "Maria Tom Aisha Kenji Olga Pedro Nina Omar Grace Ivan Lucy Ravi Emma Hugo Sara Felix Chen Alice Diego Ruth"
CITIES = "Lisbon Denver Cairo Osaka Oslo Lima Dublin Mumbai Boston Prague Nairobi Seoul Madrid Toronto Vienna Perth"
MESSAGES = [
    "Hi, this is {name}. Please send my parcel to {city}.",
    "{name} here. I have moved to {city}.",
    "Do you deliver to {city}? Thanks, {name}",
    "My order never reached {city}. Regards, {name}",
    "I am {name} and I need a repair in {city}.",
    "Your shop in {city} was closed today. My name is {name}.",
]


def write(path: str, rows: int, names: list[str], cities: list[str]) -> None:
    combinations = [(message, name, city) for message in MESSAGES for name in names for city in cities]
    lines = []
    for message, name, city in random.Random(0).sample(combinations, rows):
        prompt = f'Extract "name" and "city" as JSON.\n\nMessage: {message.format(name=name, city=city)}'
        lines.append(json.dumps({"prompt": prompt, "name": name, "city": city}) + "\n")
    Path(path).write_text("".join(lines))
    print(f"Wrote {rows} rows to {path}.")


if __name__ == "__main__":
    names, cities = NAMES.split(), CITIES.split()
    # The test rows have names and cities that training never sees.
    write("train.jsonl", 200, names[:14], cities[:11])
    write("test.jsonl", 40, names[14:], cities[11:])
