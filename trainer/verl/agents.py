"""The translation of verl's keys for tools and multi-turn rollouts."""

from trainer.verl.rules import Get, Ours, one_of

_FORMATS = {name: name for name in ("hermes", "qwen3_coder", "glm", "gpt-oss", "gemma4")} | {
    "qwen": "hermes",
    "llama3_json": "llama3",
}
_KEPT_PARTS = {"middle": "ends", "left": "end", "right": "start"}  # verl names the part that is cut off
_LOOPS = {name: name for name in ("single_turn_agent", "tool_agent")}
ONLY_NAMED_ROWS = (
    "As in verl, only rows whose agent_name is tool_agent get the tools. To give them to rows without that column, add "
    "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent."
)


def _files(get: Get) -> list[str]:
    return [file for kind in ("tool_config", "function_tool") if (file := get(f"ROLLOUT.multi_turn.{kind}_path"))]


def _applies(get: Get, key: str) -> bool:
    """Return whether a key counts. verl's default for it applies only to tools that verl's keys give."""
    return bool(_files(get)) or (get("agent.is_on") and get.is_given(key))


def tools(get: Get) -> Ours:
    return {"agent.tools": [f"verl:{file}" for file in files]} if (files := _files(get)) else {}


def default_loop(get: Get) -> Ours:
    key, advice = "ROLLOUT.agent.default_agent_loop", "Give a loop of your own as agent.program or agent.environment."
    loop = one_of(get, key, _LOOPS, advice)
    return {"agent.default_loop": loop} if _applies(get, key) else {}


def turns(get: Get) -> Ours:
    """Take the tighter of verl's two limits. After the last of N user turns, the model takes turn N + 1."""
    own, others = get("ROLLOUT.multi_turn.max_assistant_turns"), get("ROLLOUT.multi_turn.max_user_turns")
    limits = [limit for limit in (own, others and others + 1) if limit]
    return {"agent.max_turns": min(limits)} if limits and (_files(get) or get("agent.is_on")) else {}


def calls_per_turn(get: Get) -> Ours:
    most = get(key := "ROLLOUT.multi_turn.max_parallel_calls")
    return {"agent.max_calls_per_turn": most} if _applies(get, key) else {}


def result_length(get: Get) -> Ours:
    most = get(key := "ROLLOUT.multi_turn.max_tool_response_length")
    return {"agent.max_result_characters": most} if _applies(get, key) else {}


def kept_part(get: Get) -> Ours:
    part = one_of(get, key := "ROLLOUT.multi_turn.tool_response_truncate_side", _KEPT_PARTS)
    return {"agent.result_keeps": part} if _applies(get, key) else {}


def call_format(get: Get) -> Ours:
    get(key := "ROLLOUT.multi_turn.format")
    if not _applies(get, key) or get("agent.call_format"):
        return {}
    advice = (
        "agent.call_format=auto reads others if the tokenizer has a response template. "
        "Otherwise, parse the calls yourself in agent.program or agent.environment."
    )
    return {"agent.call_format": one_of(get, key, _FORMATS, advice)}


AGENT_RULES = (tools, default_loop, turns, calls_per_turn, result_length, kept_part, call_format)
