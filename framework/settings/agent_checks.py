"""Checking the agent's settings against the others."""

from collections.abc import Iterator

from framework.settings.schema import AgentSettings, Settings

_EPISODES = "generated:episodes"
_LOOPBACK = ("127.", "localhost", "::1")
# Each of these settings has an effect only together with one of those that follow it.
_USED_WITH = {
    ("max_calls_per_turn", "max_result_tokens", "max_result_characters", "result_keeps"): ("tools", "environment"),
    ("default_loop",): ("tools",),
    ("listen_host", "max_request_mib"): ("program",),
    ("max_turns", "limit_penalty", "call_format", "retries", "spread"): ("tools", "environment", "program"),
}


def with_episodes(settings: Settings, command: str | None) -> Settings:
    """Give an environment that has no data empty rows, from whose seeds it makes its own tasks."""
    data = settings.data
    if not settings.agent.environment or data.train_files or (command == "eval" and data.val_files):
        return settings
    files = {"val_files": (f"{_EPISODES}-held-out",)} if command == "eval" else {"train_files": (_EPISODES,)}
    return settings.model_copy(update={"data": data.model_copy(update=files)})


def agent_conflicts(settings: Settings, command: str | None) -> Iterator[str]:
    agent = settings.agent
    for names, needed in _USED_WITH.items():
        changed = [name for name in names if getattr(agent, name) != AgentSettings.model_fields[name].default]
        if changed and not any(getattr(agent, name) for name in needed):
            yield f"agent.{changed[0]} has no effect without agent.{' or agent.'.join(needed)}."
    if not agent.is_on:
        return
    if not settings.algorithm.is_online:
        yield f"The agent's settings are for the online recipes. {settings.algorithm.objective} runs no episodes."
    if agent.program and (agent.tools or agent.environment):
        yield "agent.program brings its own tools and loop. Leave agent.tools and agent.environment out."
    if agent.program and settings.data.system_prompt:
        yield "agent.program writes its own messages, so data.system_prompt would have no effect."
    if agent.program and settings.reward.overlong_tokens:
        yield "reward.overlong_tokens needs a limit on a whole episode, and a program has one only on each call."
    if agent.program and agent.spread and agent.listen_host.startswith(_LOOPBACK):
        yield "With agent.spread, programs on other nodes have to reach the driver. Set agent.listen_host=0.0.0.0."
    if settings.data.long_prompts == "truncate":
        yield "data.long_prompts=truncate would cut the tools and instructions from an agent's prompt. Use drop."
    if settings.data.train_files == (_EPISODES,) and command != "eval":
        if settings.data.val_share:
            yield f"data.val_share cannot divide empty rows. Set data.val_files={_EPISODES}-held-out instead."
        if not settings.run.steps and command is None:
            yield "An environment without data.train_files has no epochs. Set run.steps."
