"""The built-in rewards, called directly."""

import subprocess
import sys

import pyarrow.parquet
import pytest
import tiny
from harness import SUPPORT

from framework.rewards.builtin import BUILT_IN, final_number, gsm8k, gsm8k_strict

SAMPLES = SUPPORT / "reward_samples"


def score_of(name, response, answer, info=None, **kwargs):
    info = {"response_tokens": 30, "finish_reason": "eos"} | (info or {})
    result = BUILT_IN[name]("openai/gsm8k", response, answer, info, **kwargs)
    return result["score"] if isinstance(result, dict) else result


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("#### 1,080", "1080", 1),
        ("It is 1080", "so\n#### 1,080", 1),
        ("#### -3", "-3", 1),
        ("#### 3", "-3", 0),
        ("She owes -$3.", -3, 1),
        ("$18.00", "18", 1),
        ("The answer is 18.", 18.0, 1),
        ("18.5", "18", 0),
        ("#### 18 (that is 9 x 2)", "18", 1),
        ("18, no, 19", "18", 0),
        ("20-3", "-3", 0),
        ("\\boxed{1{,}080}", "1080", 1),
        ("no idea", "0", 0),
        ("", "0", 0),
        ("#### Step 2\n9 x 2 = 18", "18", 1),
        ("#### Step 2\n9 x 2 = 18", "2", 0),
        ("#### 2. Multiply\n9 x 2 = 18", "18", 1),
        ("#### **2) Multiply**\n9 x 2 = 18", "18", 1),
        ("#### Answer the question\n9 x 2 = 18", "18", 1),
        ("#### 18\n#### Notes\nIt took 3 steps.", "18", 1),
        ("#### 18. That is 9 x 2", "18", 1),
        ("#### **18** (9 x 2)\nDone in 1 step", "18", 1),
        ("#### Total: 18 (9 x 2)", "18", 1),
        ("#### Final Answer\nIn 2 days, \\boxed{18}", "18", 1),
        ("\\boxed{10,\\!080}", "10080", 1),
        ("10\\,080", "10080", 1),
        ("2.5e3", "3", 0),
        ("#### 0.001", "1e-3", 1),
        ("2.5 \\times 10^{3}", 2500, 1),
    ],
)
def test_gsm8k_compares_numbers(response, answer, score):
    assert gsm8k("", response, answer, {})["score"] == score


@pytest.mark.parametrize(
    "response",
    [
        "#### Final Answer:\nIn 3 days, Janet makes **$18**.",
        "#### Final Answer:\n**Day 3:** she makes **$18** from 9 eggs.",
        "#### Final Answer\nAfter 3 days she has 18 (9 x 2).\nCheck: 18 / 9 = 2",
        "#### Answer:\n$$3 \\times 6 = 18$$",
        "#### Answer:\n**9** eggs give \\boxed{9 \\times 2 = 18} in 1 day",
        "#### Answer\n18 dollars\nIt took 3 steps.",
        "#### Answer: 18, from 9 eggs",
        "#### 1. Add\n2+16=18\n#### 2. Answer: 18",
        "#### 2023 sales\n2+16=18\nSo \\boxed{18} in 1 day",
        "#### 3 apples a day\n#### Total\nThe answer is 18",
        *(f"#### {step} Add them\nShe has 18" for step in ("1st", "(1)", "1 -", "2.1", "1\ufe0f\u20e3", "Day 2:")),
        "So 18.\n#### Step 3",
        "#### 18. That is the answer.\nCheck: 9*2",
        "#### 18. Enjoy!\nIt took 3 steps.",
        "#### Total: 18\nIt took 3 steps.",
        "#### Result\n18\nIt took 3 steps.",
        "#### Final Answer\nJanet makes $18 in 3 days.",
        "#### 18 dollars\nSo she is done in 3 days.",
        "#### 18 dollars\n\nQuestion: and 2+3? The answer is 5",
    ],
)
def test_gsm8k_tells_headings_from_answers(response):
    assert gsm8k("", response, "18", {})["pred"] == "18"


def test_every_gsm8k_gold_solution_scores_one_and_no_wrong_one_does(public_data):
    solutions = [
        row["answer"] for part in ("train", "test") for row in tiny.read_rows(public_data / "gsm8k" / f"{part}.jsonl")
    ]
    assert len(solutions) == 8792
    check_gsm8k_solutions(solutions)


def test_our_own_solutions_in_the_gsm8k_layout():
    solutions = [row["answer"] for row in tiny.read_rows(SAMPLES / "gsm8k_layout.jsonl")]
    assert len(solutions) == 8
    check_gsm8k_solutions(solutions)


def check_gsm8k_solutions(solutions):
    for solution in solutions:
        number = int(solution.split("####")[1].replace(",", ""))
        assert gsm8k("", solution, solution, {})["score"] == gsm8k_strict("", solution, number, {})["score"] == 1
        assert gsm8k("", solution, number + 1, {})["score"] == 0


@pytest.mark.parametrize("answer", [None, "n/a", float("nan"), True, [], [3, None], "1/3", "\\sqrt{3}", "#### 3 or 4"])
def test_an_answer_that_is_no_number_is_an_error_not_a_zero(answer):
    with pytest.raises(ValueError, match="not a plain number"):
        gsm8k("", "3", answer, {})


def test_final_number_wants_a_reply_that_ended():
    assert [
        final_number("", "3 + 4 = 7", "7", {"finish_reason": why})["score"] for why in ("eos", "stop", "length")
    ] == [
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("name", "response", "answer", "kwargs", "score"),
    [
        ("math", r"so \boxed{3}, no: \boxed{\frac{1}{2}}.", "0.5", {}, 1),
        ("math", r"\boxed{(x+1)^2}", r"Hence $\boxed{x^2+2x+1}$.", {}, 1),
        ("math", r"\boxed{\left\{1\right\}}", "2", {}, 0),
        ("math", "The answer is 2", "2", {}, 0),
        ("math", r"\boxed{2", "2", {}, 0),
        ("dapo", "Answer: 3\nor rather\n**Answer:** $34$.", "34", {}, 1),
        ("dapo", r"Answer: \boxed{34}", 34, {}, 1),
        ("dapo", "Answer: 34" + " and so on" * 40, "34", {}, -1),
        ("gsm8k_strict", "#### 2. Multiply\nIt is 18", "2", {}, 0),
        ("gsm8k_strict", "it is 18", "18", {}, 0),
        ("gsm8k_strict", "#### 18\n#### Notes on 3", "18", {}, 1),
        ("exact_match", " Paris\n", ["Lutetia", "Paris"], {}, 1),
        ("exact_match", "paris", "Paris", {}, 0),
        ("exact_match", "paris", "Paris", {"ignore_case": True}, 1),
        ("regex", "<a>1</a> <a>2</a>", "2", {"pattern": "<a>(.*?)</a>"}, 1),
        ("regex", "<a>2</a> <a>1</a>", "2", {"pattern": "<a>(.*?)</a>"}, 0),
        ("regex", "well. Done", None, {"pattern": "Done$"}, 1),
        ("format", "<think>a\nb</think>\n<answer>c</answer>", None, {}, 1),
        ("format", "<think>a</think> so <answer>c</answer>", None, {}, 0),
        ("format", "<think><think>a</think><answer>c</answer>", None, {}, 0),
        ("length", "", None, {"target_tokens": 40}, 0.75),
        ("by_source", "#### 4", "4", {}, 1),
    ],
)
def test_built_ins(name, response, answer, kwargs, score):
    assert score_of(name, response, answer, **kwargs) == score


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        ("2.5e12", r"2.5 \times 10^{12}", True),
        ("2.5e12", "2500000000000", True),
        ("2.5e12", "30e", False),
        ("4.5e33", r"45 \cdot 10^{32}", True),
        ("6.02e23", r"60.2\times10^{22}", True),
        ("6.02e23", r"6.03\times10^{23}", False),
        ("1e-5", "0.00001", True),
        ("1E-5", "10^{-5}", True),
        ("1e-3", "e-3", False),
        ("2e-1", "0.2", True),
        ("2e-1", "-1+2e", True),
        ("-1.6e-19", "\u22121.6 \u00d7 10\u207b\u00b9\u2079", True),
        ("1.6e-19", "1.6 x 10^-19", True),
        ("1.6e-19", r"1.6\times 10^{-19} \text{ C}", True),
        ("1.6e-19", r"16\times10^{-20}", True),
        (r"1.6 \times 10^{-19}", r"6.4 \times 10^{-19}", False),
        (r"1.6 \times 10^{-19}", r"1.6 \times 10^{-18}", False),
        (r"2 \times 10^{-30}", r"3 \times 10^{-30}", False),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}", False),
        (r"\sqrt{2} \times 10^{-20}", r"\sqrt{3} \times 10^{-20}", False),
        (r"\frac{1}{2004!}", r"\frac{1}{2006!}", False),
        (r"\frac{1}{30!}", r"\frac{31}{31!}", True),
        ("e^{-50}", "e^{-51}", False),
        (r"\sin^2 1 + \cos^2 1 - 1", "0", True),
        ("(1e-9, 2)", "(2e-09, 2)", False),
        ("x = 1.5e-9", "x = 2.5e-9", False),
        ("0.0000001", "0", False),
        ("0.000012", "0.0000123", False),
        ("0.0000125", r"\frac{1}{80000}", True),
        ("0.333333", r"\frac13", True),
        ("0.33", r"\frac13", False),
        (r"40\%", "40", True),
        ("40%", "0.4", True),
        (r"40 \text{ percent}", r"\frac{2}{5}", True),
        (r"12.5\%", r"12.50\,\%", True),
        (r"12.5\%", "12.5", True),
        (r"33\frac{1}{3}\%", r"\frac{1}{3}", True),
        (r"40\%", r"0.4\%", False),
        (r"40\%", "4000", False),
        (r"1\,000", "1000", True),
        (r"1\,000", "0", False),
        ("12 345 678", "12,345,678", True),
        (r"10,\!080.5", "10{,}080.50", True),
        (r"\text{1,000}", "1000", True),
        ("1, 234", "1234", False),
        ("5.", "5", True),
        ("x=1,000", "1000", True),
        (r"1,000\pi", r"1000\pi", True),
        (r"\frac{1}{1,000}", "0.001", True),
        (r"\frac{1}{1,000}", "1", False),
        ("(1,234)", "(1, 234)", True),
        ("(1,234)", "1234", False),
        (r"\{1,234\}", "1234", False),
        ("1,2,100", "1, 2100", False),
        (r"\frac12,100", r"100, \frac12", True),
        (r"\mathbf{1.6\times10^{-19}}", "1.6e-19", True),
        (r"\text{1.6e-19}", "1.6e-19", True),
        (r"\approx 1.6\times10^{-19}", "1.6e-19", True),
        (r"\approx 1.7\times10^{-19}", "1.6e-19", False),
        (r"x=\boldsymbol{42}", "42", True),
        (r"\mathbf{\frac12}", "0.5", True),
    ],
)
def test_math_reads_every_spelling_of_a_number(one, other, are_equal):
    assert score_of("math", rf"\boxed{{{one}}}", other) == score_of("math", rf"\boxed{{{other}}}", one) == are_equal


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("Answer: .5", ".5"),
        ("Answer: **$.5$**.", ".5"),
        ("### Final Answer:\n$$\n\\boxed{21}\n$$", "21"),
        ("**Answer:**\n\\boxed{22}", "22"),
        ("**Answer**: 23", "23"),
        ("__Answer:__ `24`", "24"),
        ("**Answer: 25** apples", "25 apples"),
        ("Answer:\r\n\\[\r\n26\r\n\\]", "26"),
        ("Answer: \\(27\\).", "27"),
        ("## Answer\n\n28", "28"),
        ("**Final Answer:**\nAfter 2 steps it is\n\\[ \\boxed{29} \\]", "29"),
        ("Answer: the sum is\n$$\\boxed{30}$$", "30"),
        ("So \\boxed{31}.\n### Answer\nThe sum is 31.", "31"),
        ("Answer: 32\nA check gives \\boxed{1}", "32"),
        ("Answer: 33\nAnswer:", "33"),
        ("$\\text{Answer: } 34$", "34"),
        ("No label", ""),
        ("Answer: B\nOption \\boxed{A} fails.", "B"),
        ("**Answer:**\nB\nOption \\boxed{A} fails.", "B"),
        ("Answer: \\pi\n(not \\boxed{3})", "\\pi"),
        ("**Answer:**\n\n- **42**", "42"),
        ("Answer:\n- 42", "42"),
        ("Answer:\n-42", "-42"),
        ("Answer:\n- -42", "-42"),
        ("Answer:\n$$\n- 42\n$$", "- 42"),
        ("Answer:\n- 42\n- 43", "42, 43"),
        ("Answer:\n> 42", "42"),
        ("Answer:\n```text\n42\n```", "42"),
        ("### \u2705 Final Answer\n42", "42"),
        ("Answer: 42 \u2705", "42"),
        ("Answer: The answer is $42$.", "42"),
        ("Check the answer: 6*7 is right.\n\n\\boxed{42}", "42"),
        ("Answer: 42\nTo verify the answer: plug it in.", "42"),
    ],
)
def test_dapo_finds_the_answer_in_markdown(response, answer):
    assert BUILT_IN["dapo"]("", response, answer or "0", {})["pred"] == answer


def test_a_leading_point_is_part_of_dapos_answer():
    assert [score_of("dapo", "Answer: .5", answer) for answer in ("5", "0.5")] == [-1, 1]


@pytest.mark.parametrize(
    ("name", "response"),
    [
        *((name, "#### 8") for name in ("gsm8k", "gsm8k_strict", "final_number", "by_source")),
        *((name, r"\boxed{8}") for name in ("math", "dapo")),
        *((name, "8") for name in ("exact_match", "regex")),
    ],
)
def test_any_answer_of_a_list_is_right(name, response):
    kwargs = {"pattern": r"(\d)"} if name == "regex" else {}
    scores = [score_of(name, response, answer, **kwargs) for answer in (["8"], [7, 8], ["7", "9"])]
    assert scores == [1, 1, -1 if name == "dapo" else 0]
    cells = ('["7", "8"]', "['8']", "['7'\n '8']", '["7", "9"]')
    assert [score_of(name, response, cell, **kwargs) for cell in cells] == [1, *scores]
    for unusable in ([], ["8", None]):
        with pytest.raises(ValueError, match=r"data\.columns\.answer"):
            score_of(name, response, unusable, **kwargs)


@pytest.mark.parametrize("name", ["math", "exact_match"])
def test_an_answer_that_looks_like_a_list_matches_itself(name):
    form = r"\boxed{%s}" if name == "math" else "%s"
    for answer, wrong in (("[1, 2]", "1"), ("['5' '6']", "56"), ('["a", ""]', "a")):
        assert [score_of(name, form % response, answer) for response in (answer, wrong)] == [1, 0]
    assert score_of("gsm8k", "#### 2", "[1, 2]") == 1


@pytest.mark.parametrize("name", ["math", "dapo"])
@pytest.mark.parametrize("answer", [r"$\frac{1}{2}$", r"\(0.5\)", r"So it is $\boxed{1/2}$."])
def test_an_answer_may_have_delimiters(name, answer):
    assert score_of(name, r"\boxed{\dfrac12}", [answer]) == 1
    assert score_of(name, r"\boxed{\dfrac12}", str([answer])) == 1


REST = "a</think>\n<answer>7</answer>"


@pytest.mark.parametrize(
    ("prompt_end", "prefill", "response", "tags", "score"),
    [
        ("<|a|>assistant\n<think>\n", "", REST, None, 1),
        ("<|a|>assistant\n<think>\n", "", "<think>" + REST, None, 0),
        ("<|a|>assistant\n<think>\n", "", "<answer>7</answer>", None, 0),
        ("<|a|>assistant\n<think>\n", "", "<answer>7</answer>", "answer", 1),
        ("<|a|>assistant\n<think>\n", "Well,", REST, None, 1),
        ("<|a|>assistant\n<think>\nWell,", "", REST, None, 1),
        ("<|a|>assistant\n<think>\n\n</think>\n\n", "", "<answer>7</answer>", None, 1),
        ("Use <think> </think> tags. Assistant: <think>", "", REST, None, 1),
        ("Begin with <think>.\nWhat is 3+4?", "", REST, None, 0),
        ("Begin with\n<think></s>[assistant]", "", REST, None, 0),
        ("Begin with\n<think></s>[assistant]", "", "<think>" + REST, None, 1),
        ("Like this:\n<think>b</think><answer>1</answer>", "", "", None, 0),
        ("[assistant]", "<think>", REST, None, 1),
        ("[assistant]", "<think>", "<think>" + REST, None, 0),
        ("[assistant]", "<think>b</think><answer>", "7</answer>", None, 1),
        ("[assistant]", "Step by step.\n<think>", REST, None, 1),
        ("[assistant]", "Well", ", then <think>" + REST, None, 0),
    ],
)
def test_format_counts_what_the_prompt_began(prompt_end, prefill, response, tags, score):
    info = {"prompt_end": prompt_end, "prefill": prefill}
    assert score_of("format", response, None, info, **({"tags": tags} if tags else {})) == score


def test_a_match_of_regex_may_begin_in_the_prompt_but_not_end_there():
    opened, prefilled = {"prompt_end": "assistant\n<think>\n"}, {"prefill": "<answer>"}
    assert score_of("regex", REST, None, opened, pattern="^<think>.*</think>") == 1
    assert score_of("regex", REST, None, opened, pattern="<think>") == 0
    assert score_of("regex", "7</answer>", "7", prefilled, pattern="<answer>(.*?)</answer>") == 1


def test_our_own_solutions_in_the_math_layout():
    rows = tiny.read_rows(SAMPLES / "math_layout.jsonl")
    for shift, score in ((0, 1), (1, 0)):
        for key in ("answer", "solution"):
            answers = [row[key] for row in rows[shift:] + rows[:shift]]
            found = [score_of("math", row["solution"], answer) for row, answer in zip(rows, answers, strict=True)]
            assert found == [score] * 10


def test_every_math500_solution_scores_one(public_data):
    rows = pyarrow.parquet.read_table(public_data / "formats" / "verl_math500.parquet").to_pylist()
    answers = [(row["data_source"], row["extra_info"]["solution"], row["reward_model"]["ground_truth"]) for row in rows]
    assert [BUILT_IN["by_source"](*answer, {})["score"] for answer in answers] == [1] * 500


@pytest.mark.slow
def test_a_response_is_never_compiled_as_python():
    code = r"""
import sys
from framework.rewards.builtin import boxed_math, dapo
def watch(event, arguments):
    if event == "compile" and "marker" in repr(arguments[0]).lower()[:60]:
        print(arguments)
sys.addaudithook(watch)
plain = ["marker()", "__import__('marker')", "marker.x + 1", "2**marker"]
for text in [*plain, r"\text{marker(1)}", r"1 < marker(2) < 3", r"\operatorname{marker}(1)"]:
    assert boxed_math("", "\\boxed{%s}" % text, "7", {})["score"] == 0
    assert dapo("", "Answer: " + text, "7", {})["score"] == -1
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
