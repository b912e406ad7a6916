"""Prompts as token ids, and the checks that come before any worker starts."""

import random
import shutil
from dataclasses import replace

import pytest
import tiny
import tokenizers
import transformers
from harness import offline_run, tiny_run

from framework.errors import InputError
from framework.sampling import Completion, Request, response_text
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs

USER = {"role": "user", "content": "hi"}


@pytest.fixture
def inputs(model, tmp_path):
    def read(prompts, *overrides, folder=None):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
        return read_inputs(compose(tiny_run(folder or model(), rows, *overrides)))

    return read


def texts(found):
    return [found.tokenizer.decode(prompt.ids) for prompt in found.train]


def test_text_and_messages_get_the_template_and_one_start_token(inputs):
    assert texts(inputs(["hi", [USER]])) == ["<s>[user]hi</s>[assistant]"] * 2


def test_plain_text_gets_one_start_token_and_no_end_token(inputs, tmp_path):
    folder = tiny.save_model(tmp_path / "model", tokens=tiny.tokenizer(template=None, adds="<s>:0 $A:0 </s>:0"))
    assert texts(inputs(["hi", "<s>hi"], folder=folder)) == ["<s>hi"] * 2


def test_messages_without_a_template_say_how_to_give_one(inputs):
    with pytest.raises(InputError, match=r"row 2: .*model\.chat_template="):
        inputs(["hi", [USER]], "model.chat_template=none")


def test_a_template_file_its_arguments_and_a_system_prompt(inputs, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}.{% endfor %}{{ 'x' if not think }}")
    overrides = [f"model.chat_template={tmp_path}/t.jinja", "data.system_prompt=ours"]
    prompts = ["hi", [{"role": "system", "content": "theirs"}, USER]]
    assert texts(inputs(prompts, *overrides, "model.chat_template_kwargs.think=false")) == ["ours.hi.x", "theirs.hi.x"]
    assert texts(inputs(prompts, *overrides, "+model.chat_template_kwargs.think=true")) == ["ours.hi.", "theirs.hi."]


def test_a_template_that_raises_names_the_row(inputs, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match=r"row 1: .*roles must alternate"):
        inputs(["hi"], f"model.chat_template={tmp_path}/t.jinja")


@pytest.mark.parametrize("prompt", ["hi", [USER]])
def test_a_template_that_drops_the_prompt_is_refused(inputs, prompt):
    with pytest.raises(InputError, match="leaves out message 1"):
        inputs([prompt], "model.chat_template='{{ bos_token }}{{ prompt }}'")


def test_an_argument_that_the_template_does_not_know_gets_a_warning(inputs, caplog):
    inputs(["hi"], "model.chat_template_kwargs.enable_thinkng=false")
    assert "does not mention enable_thinkng" in caplog.text


def test_end_tokens_come_from_config_generation_config_and_tokenizer(inputs, tmp_path):
    folder = tiny.save_model(tmp_path / "model", eos_token_id=5)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[6, 7])
    assert inputs(["hi"], folder=folder).end_ids == {tiny.EOS, 5, 6, 7}


def test_long_prompts_are_named_and_the_user_chooses(inputs, caplog):
    prompts, overrides = ["abc", "abcdefgh"], ["model.chat_template=none", "data.max_prompt_tokens=4"]
    with pytest.raises(InputError, match=r"1 of 2 prompts are over 4 tokens.*row 2 \(9 tokens\).*drop or truncate"):
        inputs(prompts, *overrides)
    assert texts(inputs(prompts, *overrides, "data.long_prompts=drop")) == ["<s>abc"]
    assert texts(inputs(prompts, *overrides, "data.long_prompts=truncate")) == ["<s>abc", "<s>fgh"]
    assert caplog.text.count("row 2 (9 tokens)") == 2


def test_little_of_a_huge_row_is_tokenised_to_refuse_drop_or_cut_it(inputs, model, tmp_path, monkeypatch):
    sizes, encode = [], transformers.PreTrainedTokenizerFast._encode_plus

    def counted(tokenizer, text, **options):
        sizes.append(len("".join(text)))
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "_encode_plus", counted)
    huge = "".join(random.Random(0).choices("abc ", k=2**10)) * 2**11
    with pytest.raises(InputError, match=r"1 of 2 prompts are over 40 tokens.*row 2 \(at least \d+ tokens"):
        inputs(["a", huge], "data.max_prompt_tokens=40")
    assert len(inputs(["a", huge], "data.max_prompt_tokens=40", "data.long_prompts=drop").train) == 1
    cut = inputs([huge], "data.max_prompt_tokens=40", "data.long_prompts=truncate")
    assert texts(cut) == [f"<s>{huge[-27:]}</s>[assistant]"]
    file = tiny.write_rows(tmp_path / "sft.jsonl", [{"prompt": "a", "response": huge}])
    ((example,),) = read_inputs(compose(offline_run("sft", model(), file, "data.max_tokens=40"))).train
    assert cut.tokenizer.decode(example.responses[0]) == huge[:20]
    assert 2**16 <= max(sizes) < 2**17


@pytest.mark.parametrize("family", ["llama", "gpt2", "mpt", "phi3"])
def test_prompt_and_response_have_to_fit_the_context(inputs, model, family):
    overrides = ["model.chat_template=none", "rollout.max_new_tokens=120"]
    assert len(inputs(["a" * 7], *overrides, folder=model(family)).train) == 1
    with pytest.raises(InputError, match=r"context of 128 tokens.*row 1"):
        inputs(["a" * 8], *overrides, folder=model(family))


def test_a_critic_with_another_vocabulary_is_refused(inputs, model, tmp_path):
    other = tiny.save_model(tmp_path / "critic", tokens=tiny.tokenizer(alphabet=tiny.ALPHABET[::-1]))
    with pytest.raises(InputError, match="another vocabulary"):
        inputs(["hi"], "recipe=ppo", f"critic.model.path={other}")
    assert inputs(["hi"], "recipe=ppo", f"critic.model.path={model('gpt2')}").critic.folder == model("gpt2")


def test_a_row_that_a_built_in_reward_cannot_score_is_found_at_the_start(inputs):
    with pytest.raises(InputError, match=r"row 1: reward\.function=gsm8k cannot score"):
        inputs(["hi"], "reward.function=gsm8k")


@pytest.mark.parametrize(
    ("missing", "complaint"),
    [("config.json", "no config.json"), ("*.safetensors", "no weights"), ("tokenizer*", "tokenizer")],
)
def test_an_incomplete_model_folder(inputs, model, tmp_path, missing, complaint):
    folder = shutil.copytree(model(), tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(InputError, match=f"model.path=.*{complaint}"):
        inputs(["hi"], folder=folder)


def test_a_models_own_code_is_not_run_unless_asked_for(inputs, tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        inputs(["hi"], folder=folder)
    assert not (tmp_path / "ran").exists()


def test_a_continuation_keeps_its_leading_space():
    tokenizer = tiny.tokenizer(alphabet="ab▁")
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Metaspace()
    a, b, space = tokenizer.convert_tokens_to_ids(list("ab▁"))
    assert response_text(tokenizer, Request([a], 0, None, True), Completion([space, b], [], "length")) == " b"


def test_a_node_with_another_model_at_the_same_path_is_found_out(inputs, tmp_path):
    source = inputs(["hi"], folder=tiny.save_model(tmp_path / "model")).policy
    assert source.on_this_node() == source
    tiny.save_model(tmp_path / "model", seed=1)
    with pytest.raises(InputError, match="holds other files"):
        source.on_this_node()


def test_a_node_that_is_denied_a_gated_model_is_told_where_the_token_belongs(inputs, tmp_path, monkeypatch):
    def denied(*_, **__):
        raise PermissionError("401: the repository is gated")

    source = replace(inputs(["hi"]).policy, name="owner/gated", folder=tmp_path / "absent", revision="0" * 40)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", denied)
    with pytest.raises(InputError, match=r"each node's Ray with HF_TOKEN.*401"):
        source.on_this_node()
