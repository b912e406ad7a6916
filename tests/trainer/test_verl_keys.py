"""Commands in verl's words."""

import csv
import re
import shlex

import pytest
import tiny
import yaml
from harness import ROOT, run_trainer

import windlass
from framework.errors import InputError
from trainer.startup.compose import compose
from trainer.startup.flags import parse_flags
from trainer.verl.translate import translate

pytestmark = pytest.mark.slow

AHEAD = "rollout.max_staleness=1 cluster.pools.sampling.roles=rollout"
PATHS = ["actor_rollout_ref.model.path=model", "data.train_files=train.parquet", "data.val_files=test.parquet"]
GRPO = shlex.split("""
    algorithm.adv_estimator=grpo data.train_batch_size=4 data.max_prompt_length=300 data.max_response_length=8
    data.filter_overlong_prompts=True data.truncation='error' actor_rollout_ref.actor.optim.lr=1e-3
    actor_rollout_ref.model.use_remove_padding=True actor_rollout_ref.actor.ppo_mini_batch_size=2
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2 actor_rollout_ref.actor.use_kl_loss=True
    actor_rollout_ref.actor.kl_loss_coef=0.001 actor_rollout_ref.actor.kl_loss_type=low_var_kl
    actor_rollout_ref.actor.entropy_coeff=0 actor_rollout_ref.model.enable_gradient_checkpointing=True
    actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.gpu_memory_utilization=0.6
    actor_rollout_ref.rollout.n=3 algorithm.use_kl_in_reward=False trainer.critic_warmup=0 'trainer.logger=["console"]'
    trainer.project_name=p trainer.experiment_name=e trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.save_freq=1
    trainer.test_freq=5 trainer.total_epochs=15 trainer.total_training_steps=3
""")
TOOLS = "R.multi_turn.tool_config_path=t.yaml"
AS_IN_VERL = """
    agent.tools=[verl:t.yaml] agent.max_calls_per_turn=1 agent.max_result_characters=256 agent.call_format=hermes
    agent.default_loop=single_turn_agent
"""
PPO = [*GRPO, "algorithm.adv_estimator=gae", "critic.optim.lr=1e-3", "critic.model.use_remove_padding=True"]
PPO += ["actor_rollout_ref.rollout.n=1", "trainer.critic_warmup=2", "algorithm.use_kl_in_reward=True"]
# Each example value in the two tables that is refused. All others are translated, or have no effect.
REFUSED = r"""(?x)
    algorithm.adv_estimator=(?!grpo$|gae$|remax$).* | .*loss_mode=sapo | distillation.enabled=True
  | .*correction.(bypass_mode=true | rollout_is_batch_normalize=true | rollout_rs='.* | use_policy_gradient=true)
  | algorithm.use_pf_ppo=True | data.(custom_cls|sampler)\..* | .*over_sample_rate=0.1 | .*sandbox_fusion.url=.*
  | reward.reward_manager.name=gdpo | .*interaction_config_path=\..* | .*reward_model.enable=True
"""


def spelled_out(text):
    groups = {"A": "actor", "R": "rollout", "M": "model"}
    return shlex.split(re.sub(r"\b([ARM])\.", lambda match: f"actor_rollout_ref.{groups[match[1]]}.", text))


def rows_of(name):
    """The small sample in the repository, and the full table if it lies beside the repository."""
    files = [ROOT / "tests" / "support" / "verl_tables" / name, *(ROOT.parent / "shared" / "verl").glob(name)]
    lines = [file.read_text().splitlines() for file in files]
    return [row for table in lines for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)]


@pytest.mark.parametrize(("table", "recipe"), [("keys.tsv", []), ("sft-keys.tsv", ["recipe=sft"])])
def test_every_key_of_the_tables_has_its_fate(table, recipe):
    """With each example value, or else the default. A reward model that is enabled is refused without a path."""
    for row in rows_of(table):
        anchor = [*recipe, "trainer.nnodes=1"]
        anchor += ["algorithm.adv_estimator=grpo"] * (row["key"] == "actor_rollout_ref.model.lora_rank")
        default = re.sub(r" \(v.*", "", row["default"]) if re.match(r"[\w.-]+( \(v.*)?$", row["default"]) else "null"
        for value in (row["examples"] or default).split(" | "):
            value = f"'{value}'" if re.search(r"^[~(]|^uv ", value) else value
            text = f"{row['key']}={value}"
            if re.fullmatch(REFUSED, text):
                with pytest.raises(InputError, match=r"lacks|has only|needs"):
                    translate([*anchor, row["prefix_seen"] + text])
                continue
            found = translate([*anchor, row["prefix_seen"] + text])
            assert all(override.partition("=")[0] != row["key"] or override == text for override in found.overrides)
            if row["key"] in found.without_effect:
                assert found.overrides == translate(anchor).overrides, text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "A.optim.lr=3e-6 A.grad_clip=0.5 A.optim.warmup_style=cosine",
            "actor.lr=3e-6 actor.max_grad_norm=0.5 actor.lr_schedule=cosine",
        ),
        ("A.optim.lr_warmup_steps=10 A.ppo_epochs=2", "actor.warmup_steps=10 actor.epochs_per_step=2"),
        ("A.clip_ratio=0.3", ""),
        (
            "A.clip_ratio=0.3 A.clip_ratio_low=null A.clip_ratio_high=0.28",
            "algorithm.clip_low=0.3 algorithm.clip_high=0.28",
        ),
        ("A.kl_loss_coef=0.1 algorithm.kl_ctrl.kl_coef=0.1", ""),
        ("A.use_kl_loss=True A.kl_loss_type=mse+", "algorithm.kl_loss_coef=0.001 algorithm.kl_loss_estimator=k2+"),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive",
            "algorithm.kl_reward_coef=0.001 algorithm.kl_target=0.1",
        ),
        (
            "algorithm.adv_estimator=grpo algorithm.norm_adv_by_std_in_grpo=False R.n=4 critic.model.path=x",
            "algorithm.advantage=dr_grpo rollout.samples_per_prompt=4",
        ),
        ("A.policy_loss.loss_mode=gspo", "algorithm.loss=gspo algorithm.loss_aggregation=seq-mean-token-mean"),
        ("trainer.critic_warmup=5 ++algorithm.lam=0.9", "algorithm.critic_only_steps=4 algorithm.lam=0.9"),
        ("R.val_kwargs.temperature=0.7", ""),
        ("R.val_kwargs.temperature=0.7 R.val_kwargs.do_sample=True", "val.temperature=0.7"),
        (
            "R.n=2 +algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=5",
            "rollout.samples_per_prompt=2 algorithm.refill_rounds=4",
        ),
        (
            "reward_model.reward_manager=dapo reward_model.overlong_buffer={enable:true,len:64,penalty_factor:0.5}",
            "reward.overlong_tokens=64 reward.overlong_penalty=0.5",
        ),
        (
            "custom_reward_function.path=my.py +custom_reward_function.reward_kwargs.a=\"'1, 2'\"",
            "reward.function=my.py:compute_score reward.kwargs.a=\"'1, 2'\"",
        ),
        ("reward_model.enable=True reward_model.model.path=rm", "reward.model.path=rm"),
        (
            "M.lora_rank=8 M.target_modules=[q_proj]",
            "model.lora.rank=8 model.lora.alpha=16 model.lora.target_modules=[q_proj] critic.model.lora_rank=8",
        ),
        ("+data.apply_chat_template_kwargs.enable_thinking=False", "model.chat_template_kwargs.enable_thinking=false"),
        ("trainer.project_name=p trainer.default_local_dir=/x/${trainer.project_name}", "run.dir=/x/p"),
        (
            "data.truncation=left algorithm.rollout_correction.rollout_is=token",
            "data.long_prompts=truncate algorithm.correction=token",
        ),
        ("A.checkpoint.save_contents=[model,hf_model] trainer.save_freq=5", "run.save_every=5 run.export_every=5"),
        ("A.checkpoint.save_contents=[model,extra] trainer.save_freq=5", "run.save_every=5"),
        ("A.checkpoint.save_contents=[hf_model] data.train_max_samples=-1 data.val_max_samples=null", ""),
        ("data.train_max_samples=100 data.val_max_samples=10", "data.max_rows=100 data.max_val_rows=10"),
        ("+M.override_config.max_position_embeddings=32768", "model.max_position_embeddings=32768"),
        ("R.response_length=64", "rollout.max_new_tokens=64"),
        ("trainer.default_local_dir=/x/${trainer.project_name}", "run.dir=/x/verl_examples"),
        (AHEAD, f"{AHEAD} algorithm.correction=auto"),
        (f"{TOOLS} R.multi_turn.enable=True R.mode=async data.return_raw_chat=True", AS_IN_VERL),
        (
            f"{TOOLS} R.multi_turn.function_tool_path=f.py R.agent.default_agent_loop=tool_agent",
            f"{AS_IN_VERL} agent.tools=[verl:t.yaml,verl:f.py] agent.default_loop=tool_agent",
        ),
        (
            f"{TOOLS} R.multi_turn={{max_parallel_calls:null,max_tool_response_length:9,format:llama3_json}}",
            f"{AS_IN_VERL} agent.max_calls_per_turn=null agent.max_result_characters=9 agent.call_format=llama3",
        ),
        (f"{TOOLS} R.multi_turn.tool_response_truncate_side=left", f"{AS_IN_VERL} agent.result_keeps=end"),
        (f"{TOOLS} R.multi_turn.tool_response_truncate_side=right", f"{AS_IN_VERL} agent.result_keeps=start"),
        (f"{TOOLS} R.multi_turn.format=kimi agent.call_format=auto", f"{AS_IN_VERL} agent.call_format=auto"),
        (
            f"{TOOLS} R.multi_turn.max_assistant_turns=3 R.multi_turn.max_user_turns=3",
            f"{AS_IN_VERL} agent.max_turns=3",
        ),
        (
            f"{TOOLS} R.multi_turn.max_assistant_turns=5 R.multi_turn.max_user_turns=1",
            f"{AS_IN_VERL} agent.max_turns=2",
        ),
        (f"{TOOLS} R.multi_turn.max_assistant_turns=0 R.multi_turn.max_user_turns=0", AS_IN_VERL),
        ("R.multi_turn={enable:true,max_assistant_turns:5,max_parallel_calls:4,format:kimi}", ""),
        (
            "agent.tools=[python] R.multi_turn.max_user_turns=4 R.multi_turn.max_parallel_calls=1",
            "agent.tools=[python] agent.max_turns=5 agent.max_calls_per_turn=1",
        ),
        ("actor.lr=0.5 A.optim.lr=0.1", "actor.lr=0.5"),
    ],
)
def test_what_keys_become(theirs, ours):
    theirs = spelled_out(theirs)
    if "critic.model.lora_rank=8" in (ours := shlex.split(ours)):
        theirs.append(ours.pop())
    assert compose([*PATHS, *theirs]) == compose([*translate(PATHS).overrides, *ours])


def test_what_is_left_out_has_verls_defaults_unless_a_recipe_is_named(capsys):
    theirs = compose([*PATHS, "actor_rollout_ref.rollout.name=sglang", "actor_rollout_ref.ref.strategy=fsdp2"])
    assert (theirs.algorithm.advantage, theirs.data.rows_per_step, theirs.actor.rows_per_update) == ("gae", 1024, 256)
    assert (theirs.run.epochs, theirs.run.keep_checkpoints, theirs.run.dir) == (
        30,
        None,
        "checkpoints/verl_examples/gsm8k",
    )
    notes = capsys.readouterr().err
    assert (
        "has verl's defaults" in notes
        and notes.count("actor_rollout_ref.rollout.name, actor_rollout_ref.ref.strategy") == 1
    )
    assert compose(["recipe=dapo", *PATHS]) == compose(["recipe=dapo", "model.path=model", *PATHS[1:]])
    assert "defaults" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "theirs", "ours"),
    [
        ("dapo", "reward_model.reward_manager=dapo", []),
        ("dapo", "actor_rollout_ref.actor.clip_ratio_high=0.2", ["algorithm.clip_high=0.2"]),
        ("dr_grpo", "actor_rollout_ref.actor.policy_loss.loss_mode=cispo", ["algorithm.loss=cispo"]),
        ("grpo", "algorithm.norm_adv_by_std_in_grpo=False", ["algorithm.advantage=dr_grpo"]),
        ("grpo", "actor_rollout_ref.model.lora_rank=8", ["model.lora.rank=8", "model.lora.alpha=16"]),
        ("grpo", "actor_rollout_ref.rollout.multi_turn.tool_config_path=t.yaml", AS_IN_VERL.split()),
        ("ppo", "trainer.critic_warmup=3", ["algorithm.critic_only_steps=2"]),
    ],
)
def test_under_a_recipe_a_key_changes_only_what_it_means(recipe, theirs, ours):
    common = [f"recipe={recipe}", "model.path=model", *PATHS[1:]]
    assert compose([*common, theirs]) == compose([*common, *ours])


def test_a_command_is_told_when_only_some_rows_get_its_tools():
    for added, is_told in [("", True), ("R.agent.default_agent_loop=tool_agent", False)]:
        found = translate(spelled_out(f"{TOOLS} R.multi_turn.max_user_turns=2 R.agent.num_workers=4 {added}"))
        assert any("only rows whose agent_name" in note for note in found.notes) == is_told
        assert found.without_effect == ["actor_rollout_ref.rollout.agent.num_workers"]


def test_a_config_file_that_extends_verls_stock_one_is_read(tmp_path):
    tree = {"hydra": {"searchpath": ["file://verl/trainer/config"]}, "defaults": ["ppo_trainer", "_self_"]}
    tree["actor_rollout_ref"] = {"rollout": {"n": 2, "multi_turn": {"enable": True, "max_assistant_turns": 5}}}
    command = [f"--config-path={tmp_path}", "--config-name=mine", *PATHS, *spelled_out(f"{TOOLS} R.n=4")]
    with pytest.raises(InputError, match="there is no file"):
        parse_flags(command)
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
    flags = parse_flags(command)
    settings = compose(flags.overrides)
    assert (settings.agent.max_turns, settings.rollout.samples_per_prompt, flags.of_hydra) == (5, 4, {})
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree | {"defaults": ["ppo_trainer", "more", "_self_"]}))
    with pytest.raises(InputError, match="only if their defaults are"):
        parse_flags(command)


def test_a_run_of_verls_is_not_started_again_unnoticed(tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("10")
    command = [*PATHS, f"trainer.default_local_dir={tmp_path}"]
    with pytest.raises(InputError, match="holds a run of verl's"):
        compose(command)
    assert re.fullmatch(rf"{tmp_path}/[\d_-]+", compose([*command, "trainer.resume_mode=disable"]).run.dir)


def test_the_sft_trainers_keys():
    older = ["model.partial_pretrain=model", "data.prompt_key=extra_info", "data.prompt_dict_keys=[question]"]
    settings = compose(["recipe=sft", PATHS[1], *older, "model.lora_rank=4", "engine=fsdp", "trainer.test_freq=9"])
    assert (settings.model.path, settings.data.columns.prompt) == ("model", "extra_info.question")
    assert (settings.actor.lr, settings.run.epochs, settings.model.lora.alpha) == (1e-5, 4, 16)
    common = ["recipe=sft", "model.path=model", PATHS[1]]
    settings = compose([*common, "data.enable_thinking_key=enable_thinking"])
    assert (settings.actor.lr, settings.data.columns.enable_thinking) == (1e-3, None)
    theirs = ["data.multiturn.enable_thinking_key=thinks", "checkpoint.save_contents=[hf_model]", "trainer.save_freq=3"]
    settings = compose([*common, *theirs])
    assert (settings.data.columns.enable_thinking, settings.run.export_every) == ("thinks", 3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("actor_rollout_ref.actor.optim.lrr=1", "Did you mean actor_rollout_ref.actor.optim.lr"),
        ("+actor_rollout_ref.actor.fsdp_config.param_ofload=True", "not a setting"),
        ("data.image_key=images", "lacks images"),
        ("+actor_rollout_ref.model.override_config.rope_theta=5", "lacks changes to the model's config"),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=sapo", "actor_rollout_ref.actor.policy_loss.loss_mode=sapo: "),
        ("actor_rollout_ref.model.lora_rank=8", "critic has the actor's LoRA rank"),
        ("optim.lr=1e-4", "Add recipe=sft"),
        ("trainer.save_freq=often", "wrong type in trainer.save_freq"),
        ("actor_rollout_ref.rollout.n=2,4", "To sweep"),
        ("actor_rollout_ref.actor.use_kl_loss=flase", "it takes True or False"),
        ("trainer.val_only=True", "`eval`"),
        ("R.agent.default_agent_loop=react", "a loop of your own as agent.program"),
        ("R.agent.agent_loop_config_path=loops.yaml", "a loop of your own as agent.program"),
        ("+R.agent.agent_loop_manager_class=my.Manager", "a loop of your own as agent.program"),
        ("R.agent.custom_async_server.path=my.py", "a loop of your own as agent.program"),
        ("R.multi_turn.interaction_config_path=user.yaml", "reset and step as agent.environment"),
        (f"{TOOLS} R.multi_turn.format=kimi", "parse the calls yourself in agent.program"),
        (f"{TOOLS} R.multi_turn.tool_response_truncate_side=top", "has only middle, left, right"),
        (f"{TOOLS} R.multi_turn.max_user_turns=many", "wrong type"),
        ("R.multi_turn.max_asistant_turns=2", "Did you mean actor_rollout_ref.rollout.multi_turn.max_assistant_turns"),
    ],
)
def test_what_is_refused(text, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        compose([*PATHS, *spelled_out(text)])


def test_cfg_job_prints_our_settings_and_touches_nothing(tmp_path):
    result = run_trainer(
        *PATHS, "--config-path=config", *GRPO, "--config-name", "ppo_trainer.yaml", "--cfg", "job", cwd=tmp_path
    )
    assert yaml.safe_load(result.stdout)["rollout"]["samples_per_prompt"] == 3, result.stderr
    assert compose(shlex.split(result.stderr.partition("In Windlass's words: ")[2])) == compose([*PATHS, *GRPO])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("command", [GRPO, PPO], ids=["grpo", "ppo"])
def test_a_command_in_verls_words_trains_on_verls_file(command, model, public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, folder = public_data / "formats" / "verl_math500.parquet", model(max_position_embeddings=512)
    paths = [f"actor_rollout_ref.model.path={folder}", f"data.train_files={file}", f"data.val_files=['{file}']"]
    run = windlass.train([*paths, *command, "data.max_prompt_length=80", "cluster.launcher=inline"])
    lines = tiny.read_rows(tmp_path / "checkpoints" / "p" / "e" / "metrics.jsonl")
    assert "val-core/simplerl/math500/acc/mean@1" in lines[0] and len(list(run.glob("checkpoints/*"))) == 3
    assert ["actor/kl_loss" in line for line in lines[1:]] == [command is GRPO, True, True]
