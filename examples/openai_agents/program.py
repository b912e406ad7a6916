"""An agent written with the OpenAI Agents SDK. It imports nothing from Windlass."""

import json
import re
from pathlib import Path

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

STAFF = json.loads(Path(__file__).with_name("staff.json").read_text())

set_tracing_disabled(True)  # otherwise the SDK uploads a trace of each run to OpenAI


@function_tool
def lookup(person: str) -> str:
    """Look up a colleague."""
    return json.dumps(STAFF[person]) if person in STAFF else "No such person."


async def run(row: dict, base_url: str, api_key: str, model: str) -> float:
    """Answer the row's question, and return 1 if the reply has the right number and no other."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent(name="Reception", tools=[lookup], model=OpenAIChatCompletionsModel(model, client))
        try:
            result = await Runner.run(agent, row["prompt"], max_turns=2)
        except (MaxTurnsExceeded, ModelBehaviorError):
            return 0.0  # these are the model's mistakes, while an error that escapes is a failure without a score
    return float(re.findall(r"\d+", result.final_output) == [row["answer"]])
