"""Masking the secrets in settings."""

import logging

import pytest
from harness import settings_of

import windlass
from framework.masking import MASK, masked, remember_secrets
from trainer.monitor.display import Display
from trainer.overrides import masked_override
from trainer.startup.compose import compose, restored
from trainer.startup.hydra_output import masked_printing


@pytest.fixture(autouse=True)
def no_secret_is_remembered(monkeypatch):
    monkeypatch.setattr("framework.masking._known", set())


@pytest.mark.parametrize(
    "kwargs",
    [
        *({name: "Zq9xK"} for name in ("api_key", "key", "judgeToken", "OPENAI_API_KEY", "openaikey", "client_secret")),
        *({name: ["Zq9xK"]} for name in ("tokens", "judge_tokens", "pass", "db_pass", "cred", "keystring")),
        *(
            {"extra": text}
            for text in (
                '{"max_tokens":5,"api_key": "a \\" Zq9xK", "tokens": ["a", "Zq9xK"], "pass": 90210}',
                '{"body": "{\\"token\\": \\"Zq9xK\\"}"}',
                "x-api-key: Zq9xK",
                "Accept: text\nAuthorization: Token Zq9xK",
                "AccountName=me;AccountKey=a/Zq9xK==;Pwd=Zq9xK",
                "judge --api-key Zq9xK --token='a Zq9xK'",
                "https://Zq9xK@host/x",
                f"https://Zq9xK{'a' * 20}:x-oauth-basic@host/x",
                "postgres://me:Zq9xK/a@Zq9xK@host/db",
            )
        ),
        {"pairs": [["Authorization", "Token Zq9xK"]]},
        {"pairs": [{"name": "Authorization", "value": "Zq9xK"}]},
        {"args": ["-v", "--api-key", "Zq9xK"]},
        {"password": 90210},
        {"api_keys": ["Zq9xK", "Zq9xK"]},
        {"judges": [{"url": "http://judge", "token": "Zq9xK"}]},
        {"headers": {"Authorization": "Basic Zq9xK", "x-api-key": "Zq9xK", "X-Other": "Bearer Zq9xK1234"}},
        {"credentials": {"user": "Zq9xK"}},
        {"url": "https://me:Zq9xK@judge/v1"},
        {"url": "https://judge/v1?a=1&access_token=Zq9xK"},
        {"anything": "sk-Zq9xK" + "a" * 20},
    ],
)
def test_a_secret_is_masked_wherever_users_name_the_settings(kwargs):
    tree = {"reward": {"kwargs": kwargs, "functions": {"judge": {"kwargs": kwargs}}}, "rollout": {"vllm": kwargs}}
    found = masked(tree)
    assert "Zq9xK" not in str(found) and "90210" not in str(found) and str(found).count(MASK) >= 3
    assert masked(found) == found and MASK not in str(tree)


def test_ordinary_settings_are_not():
    kwargs = {"answer_key": "gold", "max_tokens": 9, "eos_token": "</s>", "token_budget": 5, "api_key": None}
    kwargs |= {"tokens": 500, "stop_tokens": ["</s>"], "tokenizer": "gpt2", "keywords": ["so"], "pass": 1}
    kwargs |= {"extra": '{"max_new_tokens": 512, "use_auth": true}', "args": ["-v", "--num-tokens", "512"]}
    kwargs |= {"urls": ["http://auth:8000/@cf/model", "ssh://git@host/x"], "rubric": "Answer key: {answer}"}
    tree = settings_of("reward.functions.secret_word.function=gsm8k").model_dump(mode="json")
    tree["reward"]["kwargs"] = kwargs | {"url": "http://judge:8000/v1", "token": "${oc.env:TOKEN}"}
    tree["model"]["chat_template_kwargs"] = {"tool_token": "<tool>"}
    assert masked(tree) == tree


@pytest.mark.parametrize("value", ["a", "a,b", "'a b'", "[a,b]", "a{b"])
def test_an_override_is_masked_in_any_form(value):
    for key in ("++reward.kwargs.token", "+custom_reward_function.reward_kwargs.api_key"):
        assert masked_override(f"{key}={value}") == f"{key}={MASK}"
    assert masked_override(f"reward.kwargs.other={value}") == f"reward.kwargs.other={value}"


def test_a_part_of_the_config_is_printed_masked(capsys):
    with masked_printing(is_yaml=True, package="reward.kwargs"):
        print("# @package reward.kwargs\ntoken: abc")
    assert capsys.readouterr().out == f"# @package reward.kwargs\ntoken: '{MASK}'\n"


def test_messages_lose_their_secrets_and_escape_characters(tmp_path, capsys, caplog):
    remember_secrets({"kwargs": {"headers": {"Authorization": "Bearer Zq9xK/1"}}})
    with pytest.raises(KeyError), Display().open() as display:
        display.also_write(tmp_path / "log.txt")
        logging.getLogger("windlass").warning("401 for %s at ?k=Zq9xK%%2F1 \x1b[2J", "Zq9xK/1")
        raise KeyError("Zq9xK/1")
    for text in (capsys.readouterr().out, caplog.text, (tmp_path / "log.txt").read_text()):
        assert f"401 for {MASK} at ?k={MASK} \\x1b[2J" in text and "Zq9xK" not in text
    with pytest.raises(windlass.InputError, match=r"cannot parse 'reward.kwargs.token=\*\*\*masked"):
        windlass.train(["reward.kwargs.token=Zq9{xK2"])


def test_a_mask_is_never_taken_for_the_secret():
    stored = masked(settings_of("reward.kwargs={api_key:Zq9xK,n:1}").model_dump(mode="json"))
    assert restored(stored, []).reward.kwargs == {"n": 1}
    with pytest.raises(windlass.InputError, match=r"reward\.kwargs\.api_key: .* Give the real value"):
        compose([f"reward.kwargs.api_key={MASK}"])


def test_the_secrets_of_mcp_servers_are_masked():
    tools = ["mcp:https://host/mcp?api_key=Zq9xKa", "mcp:server --token Zq9xKa", "tokens.py:key"]
    assert masked(tools, "agent.tools") == [entry.replace("Zq9xKa", MASK) for entry in tools]
    for entry in ("mcp:https://host/api/s/{}/mcp", "mcp:env GITHUB_PAT={} server"):
        assert masked(entry.format("ghp_" + "Zq9xKa" * 6), "agent.tools") == entry.format(MASK)
