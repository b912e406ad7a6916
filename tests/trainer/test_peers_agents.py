"""Agents that were written for verl and for TRL train here as they are."""

import shlex

import datasets
import pytest
import tiny
from agent_model import call, save_agent_model

import windlass

pytestmark = pytest.mark.slow

VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op


class GuessChecker(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.secrets = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.secrets[instance_id] = kwargs["create_kwargs"]["secret"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        fields = kwargs["agent_data"].extra_fields
        fields["guesses"] = fields.get("guesses", 0) + 1
        is_right = parameters["guess"] == self.secrets[instance_id]
        text = ("right" if is_right else "wrong") + "-" * 300
        return ToolResponse(text=text), self.config["prize"] * is_right, {}

    async def release(self, instance_id, **kwargs):
        del self.secrets[instance_id]
"""
VERL_TOOL_YAML = """
tools:
  - class_name: my_tools.guessing.GuessChecker
    config:
      type: native
      prize: 0.5
    tool_schema:
      type: function
      function:
        name: check
        description: Check a guess.
        parameters:
          type: object
          properties:
            guess:
              type: integer
          required: [guess]
"""
VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    rewards = extra_info["tool_rewards"]
    return {"score": sum(rewards), "guesses": extra_info.get("guesses", 0), "num_turns": extra_info["num_turns"]}
"""
VERL_COMMAND = """
    algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=train.parquet data.return_raw_chat=True
    data.train_batch_size=3 data.max_prompt_length=1024 data.max_response_length=1024 data.filter_overlong_prompts=True
    actor_rollout_ref.model.path=model actor_rollout_ref.actor.ppo_mini_batch_size=3 actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.name=sglang actor_rollout_ref.rollout.mode=async
    actor_rollout_ref.rollout.multi_turn.enable=True actor_rollout_ref.rollout.multi_turn.format=hermes
    actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=5 actor_rollout_ref.rollout.multi_turn.max_user_turns=2
    custom_reward_function.path=reward.py trainer.rollout_data_dir=rollouts trainer.val_before_train=False
    trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.total_training_steps=1
"""


def first_step(run):
    metrics = next(line for line in tiny.read_rows(run / "metrics.jsonl") if "actor/grad_norm" in line)
    return metrics, tiny.read_rows(run / "rollouts" / "step_1.jsonl")


def test_a_verl_command_with_a_tool_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_agent_model(tmp_path / "model", [call("check", guess=1), call("check", guess=2)])
    (tmp_path / "my_tools").mkdir()
    files = {"my_tools/guessing.py": VERL_TOOL, "tools.yaml": VERL_TOOL_YAML, "reward.py": VERL_REWARD}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    rows = [
        {
            "data_source": "guessing",
            "agent_name": agent_name,
            "prompt": [{"role": "user", "content": f"Guess {secret}."}],
            "reward_model": {"style": "rule", "ground_truth": str(secret)},
            "extra_info": {"need_tools_kwargs": True, "tools_kwargs": {"check": {"create_kwargs": {"secret": secret}}}},
        }
        for secret, agent_name in enumerate(["single_turn_agent", "tool_agent", "tool_agent"])
    ]
    datasets.Dataset.from_list(rows).to_parquet("train.parquet")

    metrics, episodes = first_step(windlass.train([*shlex.split(VERL_COMMAND), "cluster.launcher=inline"]))

    single = [episode for episode in episodes if "Guess 0." in episode["prompt"]]
    assert len(single) == 8 and all(episode["score"] == 0 and all(episode["trained"]) for episode in single)
    with_tools = [episode for episode in episodes if episode not in single]
    for episode in with_tools:
        messages, secret = episode["messages"], int(episode["messages"][0]["content"][-2])
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        # Only the first call of a turn runs, and none of the last turn.
        guesses = [messages[number]["tool_calls"][0]["function"]["arguments"]["guess"] for number in turns[:-1]]
        for number, guess in zip(turns, guesses, strict=False):
            word = "right" if guess == secret else "wrong"
            assert messages[number + 1]["content"] == word + "-" * 123 + "...(truncated)..." + "-" * 128
        assert episode["score"] == 0.5 * guesses.count(secret)
        assert (episode["reward"]["guesses"], episode["reward"]["num_turns"]) == (len(guesses), 2 * len(turns))
    assert {episode["turns"] for episode in with_tools} == {1, 2, 3}
    assert {episode["reward"]["num_turns"] for episode in single} == {2}
    assert (metrics["num_turns/min"], metrics["num_turns/max"]) == (2, 6)
    assert metrics["num_turns/mean"] == pytest.approx(metrics["reward/num_turns/mean"])
    assert metrics["actor/grad_norm"] > 0


def test_a_trl_environment_with_a_reward_that_reads_it(tmp_path):
    class Tank:
        def reset(self, capacity, **kwargs) -> str:
            self.capacity, self.level = capacity, 0
            return f" It holds {capacity}."

        def pour(self, litres: int) -> int:
            """
            Pour water into the tank.

            Args:
                litres: How much to pour.

            Returns:
                The new level.
            """
            if self.level + litres > self.capacity:
                raise ValueError("It would overflow.")
            self.level += litres
            return self.level

        def get_reward(self) -> float:
            return float(self.level == self.capacity)

    def fullness(completions, environments, **kwargs):
        assert all(messages[0]["role"] == messages[-1]["role"] == "assistant" for messages in completions)
        return [environment.level / environment.capacity for environment in environments]

    model = save_agent_model(tmp_path / "model", [call("pour", litres=1), call("pour", litres=2)])
    prompt = [{"role": "user", "content": "Fill the tank."}]
    settings = {"model.path": str(model), "rollout.samples_per_prompt": 8, "rollout.max_new_tokens": 512}
    settings |= {"agent.max_turns": 4, "data.rows_per_step": 2, "cluster.launcher": "inline"}
    settings |= {"run.dir": str(tmp_path / "run"), "run.steps": 1, "run.dump_rollouts": True}
    data = datasets.Dataset.from_dict({"prompt": [prompt] * 2, "capacity": [2, 4]})

    metrics, episodes = first_step(windlass.train(settings, data=data, reward=fullness, environment=Tank))

    results = []
    for episode in episodes:
        capacity = int(episode["messages"][0]["content"].removeprefix("Fill the tank. It holds ")[0])
        results += (own := [message["content"] for message in episode["messages"] if message["role"] == "tool"])
        level = max((int(text) for text in own if text.isdecimal()), default=0)
        assert episode["score"] == level / capacity + (level == capacity)
    assert len(episodes) == 16 and {0, 2} < {episode["score"] for episode in episodes}
    assert any("It would overflow." in text for text in results) and metrics["actor/grad_norm"] > 0
