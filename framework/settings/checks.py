"""Checking a composed tree of settings: each value, and then the values against each other."""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from pydantic import ValidationError

from framework.algorithms.needs import ADVANTAGE_NEEDS, Need, needs_of, unneeded_settings, users_functions
from framework.errors import InputError, suggest
from framework.roles import ROLES
from framework.settings.agent_checks import agent_conflicts, with_episodes
from framework.settings.hints import named_keys, unknown_key
from framework.settings.schema import (
    LOSSES,
    RESERVED_REWARD_NAMES,
    ClusterSettings,
    Settings,
    setting_keys,
)

_URL = re.compile(r"[A-Za-z][\w+.-]*://[^\n{]*")  # a chat template that begins with a link has braces
_OWN = "file.py:name or package.module:name"
_ON_STORAGE = "Mount the storage as a file system, or copy the files, and give the path."
_LABEL = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_NAME = re.compile(rf"([A-Za-z0-9.-]+/)?{_LABEL}", re.ASCII)
_LABEL_CONDITION = re.compile(rf"!?({_LABEL}|in\({_LABEL}(, ?{_LABEL})*\))", re.ASCII)


def parse_settings(tree: Any, command: str | None = None) -> Settings:
    """Check a composed tree of plain values for what the command needs. One error lists everything that is wrong."""
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain(error))) from None
    settings = with_episodes(settings, command)
    conflicts = list(_cluster_conflicts(settings.cluster))
    if command != "doctor":
        conflicts[:0] = [*_input_conflicts(settings, command), *_algorithm_conflicts(settings, command)]
        conflicts += [*_rollout_conflicts(settings), *agent_conflicts(settings, command)]
    if command != "export":  # its settings are those that a checkpoint stored
        conflicts[:0] = _urls(settings)
    if conflicts:
        raise InputError("\n".join(conflicts))
    return settings


def _explain(error: ValidationError) -> Iterator[str]:
    keys = set(setting_keys())
    complaints: dict[str, list[str]] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            yield unknown_key(key)
            continue
        # pydantic appends list indices and the names of a union's members.
        while key and key not in keys and key not in named_keys(key):
            key = key.rpartition(".")[0]
        subject = key if problem["type"] == "missing" else f"{key}={problem['input']!r}"
        message = problem["msg"][0].lower() + problem["msg"][1:]
        if problem["type"] == "string_type":  # it is not converted back to text, since 2026_12_25 would become 20261225
            message += (
                " (text that looks like a number needs quotes, and in a shell two pairs of quotes: \"key='1.50'\")"
            )
        complaints.setdefault(subject, []).append(message)
    for subject, messages in complaints.items():
        yield f"{subject}: {', or '.join(messages)}."


def refuse_url(key: str, value: str, advice: str = _ON_STORAGE) -> None:
    """Raise if `value` is a URL. Taken as a path, s3://bucket/run would be a local folder called `s3:`."""
    if _URL.fullmatch(value):
        scheme = value.partition("://")[0]  # the rest may hold a password
        raise InputError(f"{key} is a URL, and Windlass does not read or write {scheme}://. {advice}")


def _urls(settings: Settings) -> Iterator[str]:
    models = ("model.path", "model.lora.path", "critic.model.path", "reference.model.path", "reward.model.path")
    code: tuple[str, ...] = ("data.transform", "algorithm.advantage", "algorithm.loss", "run.callbacks")
    code += ("agent.environment", "agent.program")
    advice = {
        "run.dir": "Give a folder on a file system that all nodes share, and copy the results from there.",
        **dict.fromkeys(models, f"{_ON_STORAGE} A model on the Hub is written OWNER/NAME."),
        **dict.fromkeys(("data.train_files", "data.val_files"), f"{_ON_STORAGE} The Hub's data is hub:OWNER/NAME."),
        **dict.fromkeys(("run.resume_from", "data.cache_dir", "model.chat_template", *code), _ON_STORAGE),
    }
    advice["agent.tools"] = "An MCP server is written mcp:URL."
    given = {key: attrgetter(key)(settings) or () for key in advice}
    given |= {settings.reward.key_of(name): term.function for name, term in settings.reward.terms.items()}
    for key, values in given.items():
        try:
            for value in [values] if isinstance(values, str) else values:
                refuse_url(key, value, advice.get(key, _ON_STORAGE))
        except InputError as error:
            yield str(error)


def _input_conflicts(settings: Settings, command: str | None) -> Iterator[str]:
    data, lora = settings.data, settings.model.lora
    if settings.model.path is None:
        yield "model.path is not set. Give a Hub name or a folder, or try recipe=quickstart."
    if command == "eval" and not (data.val_files or (data.train_files and data.val_share)):
        yield "There is nothing to evaluate on. Set data.val_files, or data.train_files with data.val_share."
    if command not in ("eval", "plan") and not data.train_files:
        yield "data.train_files is not set. Give a file, a folder, a pattern or hub:OWNER/NAME."
    if data.val_files and data.val_share:
        yield "data.val_files and data.val_share both give the validation rows. Set one."
    for name in ("val_every", "keep_best"):
        if getattr(settings.run, name) and not data.has_validation:
            yield f"run.{name} is set, but neither data.val_files nor data.val_share is."
    if command == "eval" and settings.run.resume_from:
        yield "run.resume_from is for training. To evaluate a checkpoint, export it first."
    if data.columns.prompt and data.columns.messages:
        yield "data.columns.prompt and data.columns.messages both name the prompt. Set one."
    if data.weights and data.train_files and len(data.weights) != len(data.train_files):
        yield (
            f"data.weights has {len(data.weights)} number(s) and data.train_files has {len(data.train_files)} "
            "entries. Give one for each entry; a folder or a pattern is one entry."
        )
    if data.max_rows and data.max_rows < len(data.weights):
        yield f"data.max_rows={data.max_rows} leaves no row for some of the entries that data.weights mixes. Raise it."
    if data.max_val_rows and not data.has_validation:
        yield "data.max_val_rows is set, but neither data.val_files nor data.val_share is."
    for group in ("model.lora", "critic.model", "reference.model", "reward.model"):
        if (own := attrgetter(group)(settings)).revision is not None and own.path is None:
            yield f"{group}.revision is for a Hub name, and {group}.path is not set."
    if (lora.alpha or lora.target_modules) and not lora.is_on:
        yield "model.lora has settings, but is off. Set model.lora.rank, such as to 16."
    if lora.target_modules and lora.path:
        yield "model.lora.path brings its own targets. Leave model.lora.target_modules out."


def _algorithm_conflicts(settings: Settings, command: str | None) -> Iterator[str]:
    algorithm = settings.algorithm
    if algorithm.advantage not in ADVANTAGE_NEEDS and ":" not in algorithm.advantage:
        choices = f"{', '.join(ADVANTAGE_NEEDS)} or {_OWN}.{suggest(algorithm.advantage, ADVANTAGE_NEEDS)}"
        yield f"algorithm.advantage={algorithm.advantage!r}: it takes {choices}"
    if algorithm.loss not in LOSSES[algorithm.objective] and not (algorithm.is_online and ":" in algorithm.loss):
        choices = " or ".join([*LOSSES[algorithm.objective], *[_OWN] * algorithm.is_online])
        yield f"algorithm.loss={algorithm.loss!r}: this recipe takes {choices}."
    if algorithm.label_smoothing and algorithm.loss not in ("sigmoid", "bradley_terry"):
        yield f"algorithm.label_smoothing does not apply to algorithm.loss={algorithm.loss}."
    if not users_functions(algorithm):  # otherwise `find_algorithm` checks this, once it has loaded them
        yield from unneeded_settings(settings, needs_of(algorithm))
    if not algorithm.is_online:
        online_only = {
            "reward.function": settings.reward.function,
            "reward.functions": settings.reward.functions,
            "algorithm.refill_rounds": algorithm.refill_rounds,
            "reward.model.path": settings.reward.model.path,
            "algorithm.kl_loss_coef": algorithm.kl_loss_coef,
            "algorithm.kl_reward_coef": algorithm.kl_reward_coef,
            "algorithm.entropy_coef": algorithm.entropy_coef,
            "actor.rows_per_update": settings.actor.rows_per_update,
            "actor.epochs_per_step": settings.actor.epochs_per_step > 1,
        }
        for key in (key for key, is_set in online_only.items() if is_set):
            yield f"{key} is for the online recipes. A step of {algorithm.objective} is one update on its rows."
    elif command not in ("inspect", "eval"):
        yield from _online_conflicts(settings)
    if algorithm.kl_target is not None and algorithm.kl_reward_coef == 0:
        yield "algorithm.kl_target adapts algorithm.kl_reward_coef, which is 0. Raise it, or set the target to null."


def _online_conflicts(settings: Settings) -> Iterator[str]:
    algorithm, reward, rollout = settings.algorithm, settings.reward, settings.rollout
    compares = "group" in ADVANTAGE_NEEDS.get(algorithm.advantage, ())
    if rollout.samples_per_prompt == 1 and (compares or algorithm.refill_rounds):
        what = algorithm.advantage if compares else "algorithm.refill_rounds"
        yield f"rollout.samples_per_prompt=1: {what} compares the samples of a prompt, so it needs at least 2."
    if algorithm.loss == "gspo" and algorithm.loss_aggregation != "seq-mean-token-mean":
        yield "algorithm.loss=gspo is defined with algorithm.loss_aggregation=seq-mean-token-mean. See recipe=gspo."
    if reward.overlong_tokens > rollout.max_new_tokens:
        yield f"reward.overlong_tokens={reward.overlong_tokens} is over rollout.max_new_tokens."
    if reward.kwargs and reward.function is None:
        yield "reward.kwargs is for reward.function, which is not set."
    for name in sorted(RESERVED_REWARD_NAMES.intersection(reward.functions)):
        yield f"reward.functions.{name}: that name is taken in the logs. Choose another."


def _rollout_conflicts(settings: Settings) -> Iterator[str]:
    rollout = settings.rollout
    if rollout.backend == "native" and rollout.needing_vllm:
        yield f"{rollout.needing_vllm} is for vLLM, and rollout.backend is native."
    # Checking settings never runs a user's code, so a user's algorithm is taken to need every model.
    needs = (
        frozenset[Need]({"reference", "values"})
        if users_functions(settings.algorithm)
        else needs_of(settings.algorithm)
    )
    roles = {name for name, role in ROLES.items() if role.trains_with(settings, needs)}
    pools = [set(pool.roles) & roles for pool in settings.cluster.pools.values()]
    if rollout.max_staleness and {"rollout"} not in pools:
        yield (
            "rollout.max_staleness=1 samples while the actor trains, so it needs an online recipe and a pool for the "
            "rollout alone, such as cluster.pools.sampling.roles=rollout."
        )


def _cluster_conflicts(cluster: ClusterSettings) -> Iterator[str]:
    is_spread = cluster.nodes > 1 or (cluster.devices_per_node or 1) > 1 or cluster.pools or cluster.address
    if cluster.launcher == "inline" and is_spread:
        yield "cluster.launcher=inline is one local process. For several devices, pools or an address, use ray."
    if (cluster.min_nodes or 0) > cluster.nodes:
        yield f"cluster.min_nodes={cluster.min_nodes} is more than cluster.nodes={cluster.nodes}."
    if "main" in cluster.pools:
        yield "cluster.pools.main: that is the actor's pool, which cluster.nodes and cluster.devices_per_node describe."
    for key, selector in cluster.label_selectors.items():
        for name, condition in selector.items():
            if not (_LABEL_NAME.fullmatch(name) and _LABEL_CONDITION.fullmatch(condition)):
                yield f"{key} has {name}: {condition}. It takes a label's name with VALUE, !VALUE, in(A,B) or !in(A,B)."
    placed = [role for pool in cluster.pools.values() for role in set(pool.roles)]
    for role in sorted({role for role in placed if placed.count(role) > 1}):
        yield f"cluster.pools: {role} is in more than one pool."
