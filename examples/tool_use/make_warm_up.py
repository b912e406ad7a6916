"""Write warm_up.jsonl: conversations that show the format of a call, with tools other than the staff directory."""

import json
import random
from pathlib import Path

WORDS = {
    "city": ["Lisbon", "Denver", "Cairo", "Osaka", "Oslo", "Lima", "Dublin", "Boston"],
    "item": ["lamp", "chair", "kettle", "clock", "mirror", "pillow", "basket", "ladder"],
    "food": ["rice", "bread", "cheese", "soup", "pasta", "salad", "honey", "butter"],
    "team": ["Lions", "Eagles", "Bears", "Sharks", "Wolves", "Tigers", "Hawks", "Bulls"],
    "film": ["Alien", "Jaws", "Rocky", "Frozen", "Titanic", "Avatar", "Psycho", "Grease"],
    "river": ["Nile", "Rhine", "Thames", "Amazon", "Danube", "Seine", "Congo", "Indus"],
}
# Each tool has a name, a description, one parameter, a question that needs it, and the reply that uses its result.
TOOLS = [
    ("weather", "Get the temperature.", "city", "How warm is it in {}?", "It is {} degrees."),
    ("count_hotels", "Count the hotels.", "city", "How many hotels does {} have?", "It has {} hotels."),
    ("price", "Get a price.", "item", "What does the {} cost?", "It costs {} dollars."),
    ("check_stock", "Check the stock.", "item", "Is the {} in stock?", "We have {} left."),
    ("calories", "Count calories.", "food", "How many calories are in {}?", "There are {}."),
    ("find_aisle", "Find a shelf.", "food", "Where can I find {}?", "In aisle {}."),
    ("points", "Get the points.", "team", "How are the {} doing?", "They have {} points."),
    ("tickets", "Count free seats.", "team", "Can I still see the {}?", "There are {} seats."),
    ("runtime", "Get the length.", "film", "How long is {}?", "It takes {} minutes."),
    ("get_rating", "Read the reviews.", "film", "Is {} any good?", "Its rating is {}."),
    ("depth", "Measure the water.", "river", "How deep is the {} today?", "It is {} feet deep."),
    ("list_boats", "List the boats.", "river", "What sails on the {}?", "{} boats do."),
]
DIRECT = [
    ("Hello!", "Hello! How can I help?"),
    ("Thank you.", "You are welcome."),
    ("What colour is grass?", "It is green."),
    ("How many legs does a dog have?", "It has 4 legs."),
    ("What is the opposite of hot?", "It is cold."),
    ("Which day follows Monday?", "Tuesday does."),
    ("What is 2 + 3?", "It is 5."),
    ("Who wrote Hamlet?", "Shakespeare did."),
]

rng, rows = random.Random(0), []
for name, description, parameter, question, reply in TOOLS:
    properties = {parameter: {"type": "string", "description": f"The {parameter}."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    tools = [{"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}]
    for word in rng.sample(WORDS[parameter], 6):
        result = str(rng.randint(2, 99))
        call = {"type": "function", "function": {"name": name, "arguments": {parameter: word}}}
        messages = [
            {"role": "user", "content": question.format(word)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": name, "content": result},
            {"role": "assistant", "content": reply.format(result)},
        ]
        rows.append({"tools": tools, "messages": messages})
    for asked, answered in rng.sample(DIRECT, 2):
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        rows.append({"tools": tools, "messages": messages})

Path("warm_up.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
print(f"Wrote {len(rows)} rows to warm_up.jsonl.")
