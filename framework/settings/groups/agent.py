"""The settings of agents: tools, environments and programs."""

from typing import Annotated, Literal

from pydantic import Field

from framework.settings.types import Count, Group, NonNegative, Seconds, Text, Texts, setting

CallFormat = Literal["auto", "hermes", "qwen3_coder", "llama3", "glm", "gpt-oss", "gemma4"]


class SandboxSettings(Group):
    """The limits on one call of the built-in tool `python`."""

    timeout_s: Seconds = setting(10.0, "The seconds that the code may run. The model is told when it is cut off.")
    memory_mib: Count = setting(1024, "The memory that the code may use, in MiB.")
    processes: Count = setting(64, "The processes and threads that the code may have at once.")
    output_kib: Count = setting(64, "The output that is kept, in KiB.")


class AgentSettings(Group):
    """Episodes of several turns. With none of tools, environment and program, an episode is one response."""

    tools: Texts = setting(
        [],
        "The tools that the model may call: functions as file.py:name or package.module:name, the built-in python, "
        "MCP servers as mcp:URL or mcp:COMMAND, and verl's tool files as verl:FILE.",
    )
    environment: Text | None = setting(
        None, "A class of TRL's or Gymnasium's kind, as file.py:name or package.module:name. Each episode gets its own."
    )
    program: Text | None = setting(
        None,
        "Your own agent, as file.py:name or package.module:name. It is a function of row, base_url, api_key and "
        "model, and calls chat completions at that URL.",
    )
    max_turns: Count | None = setting(
        None,
        "The most turns that the model takes in an episode. The tool calls of the last turn are not run. With null, "
        "only the limits on tokens and time apply.",
    )
    limit_penalty: NonNegative = setting(
        0.0,
        "What is subtracted from the score of an episode that ends at the limit on turns or tokens. Set it if rewards "
        "can be negative, or running into a limit may be the best that the model can do.",
    )
    max_calls_per_turn: Count | None = setting(
        None, "The most tool calls that are run in one turn. Further calls get an error message."
    )
    max_result_tokens: Count | None = setting(None, "A tool's result is shortened to this many tokens.")
    max_result_characters: Count | None = setting(None, "A tool's result is shortened to this many characters.")
    result_keeps: Literal["ends", "start", "end"] = setting("ends", "Which part of a shortened result is kept.")
    call_format: CallFormat = setting(
        "auto", "How the model writes tool calls. auto takes the format from the tokenizer and its chat template."
    )
    default_loop: Literal["tool_agent", "single_turn_agent"] = setting(
        "tool_agent", "Whether a row without verl's column agent_name gets the tools."
    )
    call_timeout_s: Seconds = setting(60.0, "The seconds that one call of a tool or an environment may take.")
    timeout_s: Seconds = setting(3600.0, "The seconds that a whole episode may take, sampling included.")
    retries: Annotated[int, Field(strict=True, ge=0, le=20)] = setting(
        0,
        "How many more times to play an episode from its start after it hung or crashed. reward.on_error decides "
        "what happens after that.",
    )
    concurrency: Count = setting(1024, "The most episodes that run at once.")
    processes: Count = setting(
        256,
        "The most processes that run your code on one node. A function holds one for a call, and an environment or "
        "a program holds one for its episode.",
    )
    start_method: Literal["fork", "spawn"] = setting(
        "fork",
        "fork imports your code once and copies that process. spawn imports it in each process, for code that starts "
        "threads or uses an accelerator while it is imported.",
    )
    spread: bool = setting(False, "Run your code on all nodes of the run, instead of on the driver's alone.")
    listen_host: Text = setting(
        "127.0.0.1", "The address on which programs reach the model. With agent.spread, other nodes have to reach it."
    )
    max_request_mib: Count = setting(16, "The largest request that a program may send, in MiB.")
    sandbox: SandboxSettings

    @property
    def is_on(self) -> bool:
        return bool(self.tools or self.environment or self.program)
