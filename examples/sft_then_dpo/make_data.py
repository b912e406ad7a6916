"""Write demonstrations.jsonl for SFT and pairs.jsonl for DPO, from the same support tickets."""

import json
import random
from pathlib import Path

PRODUCTS = ["laptop", "printer", "phone", "router", "camera", "monitor", "keyboard", "speaker", "tablet", "watch"]
TICKETS = {
    "billing": ["I was charged twice for my {}.", "The invoice for my {} is wrong.", "I want a refund for my {}."],
    "shipping": ["My {} has not arrived.", "My {} went to the wrong address.", "When will my {} be delivered?"],
    "repairs": ["My {} does not turn on.", "My {} makes a strange noise.", "I dropped my {} and it cracked."],
}

rng, demonstrations, pairs = random.Random(0), [], []
for team, tickets in TICKETS.items():
    for ticket in tickets:
        for product in PRODUCTS:
            prompt = f"Route this ticket: {ticket.format(product)}"
            wrong = rng.choice([other for other in TICKETS if other != team])
            demonstrations.append({"prompt": prompt, "response": f"Team: {team}"})
            pairs.append({"prompt": prompt, "chosen": f"Team: {team}", "rejected": f"Team: {wrong}"})

for path, rows in [("demonstrations.jsonl", demonstrations), ("pairs.jsonl", pairs)]:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(rows)} rows to {path}.")
