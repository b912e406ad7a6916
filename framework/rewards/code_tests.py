"""A row's tests for the reward `code`, read from the forms that data sets have. Nothing here runs any of them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

_RUNNER_CALL = re.compile(r"(?m)^([ \t]*)(?:sys\.exit\()?(?:unittest|pytest)\.main\(.*$")
_RUN_CLASS = """
import unittest as _unittest
if issubclass({0}, _unittest.TestCase):
    assert _unittest.defaultTestLoader.loadTestsFromTestCase({0}).run(_unittest.TestResult()).wasSuccessful()
else:
    [getattr({0}(), name)() for name in dir({0}) if name.startswith("test")]"""


class UnitTest(NamedTuple):
    """Code that runs after the solution, and passes if it reaches its end."""

    source: str


class StdinTest(NamedTuple):
    stdin: str
    expected: str


class CallTest(NamedTuple):
    function: str
    arguments: list[Any]
    accepted: list[Any]  # the results that pass


Test = UnitTest | StdinTest | CallTest


def read_tests(answer: Any, columns: Mapping[str, Any]) -> list[Test]:
    """Return the tests in a row's answer, or raise a ValueError that says why they are unusable."""
    given, columns = _decoded(answer), {str(key).lower(): value for key, value in columns.items()}
    if isinstance(given, Mapping):
        columns = {**columns, **{key: value for key, value in given.items() if value is not None}}
        if given.get("inputs") is not None:
            inputs, outputs = given["inputs"], given.get("outputs")
            if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
                raise ValueError("its tests' inputs and outputs are not two lists of the same length.")
            given = [{"input": one, "output": other} for one, other in zip(inputs, outputs, strict=True)]
        else:
            given = given.get("test") or given.get("test_list") or [given]
    tests: list[Test] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str):
            tests += _unit_tests(item, columns)
        elif isinstance(item, Mapping) and {"input", "output"} <= item.keys():
            tests.append(_pair(item, columns))
        else:
            raise ValueError(
                f"the row's answer has {item!r:.80}, which is neither a unit test nor an input with its output. "
                "Set data.columns.answer to the column of the tests."
            )
    if not tests:
        raise ValueError("the row has no tests, so any code would pass.")
    return tests


def _decoded(value: Any) -> Any:
    """Return the list or mapping that a text spells as JSON or Python, or else the value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(_parsed(value.strip()).body[0].value)  # type: ignore[attr-defined]
        except (ValueError, TypeError, AttributeError):
            raise ValueError(f"its tests begin like JSON, but cannot be read as JSON: {error}.") from None


def _name(columns: Mapping[str, Any], key: str) -> str | None:
    name = str(columns.get(key) or "").strip() or None
    if name is not None and not name.isidentifier():
        raise ValueError(f"its {key}, {name!r:.80}, is not the name of a function.")
    return name


def _pair(item: Mapping[str, Any], columns: Mapping[str, Any]) -> Test:
    given, expected = item["input"], item["output"]
    if (function := _name(item, "fn_name") or _name(columns, "fn_name")) is None:
        if item.get("testtype") == "functional":
            raise ValueError("its tests call a function, but no fn_name says which.")
        return StdinTest(_lines(given), _lines(expected))
    if isinstance(given, str):  # LiveCodeBench has one argument on each line, and all values as JSON
        try:
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
        except ValueError:
            raise ValueError(f"the arguments {given!r:.80} are not a list, or one JSON value on each line.") from None
        with suppress(ValueError, TypeError):
            expected = json.loads(expected)
        accepted = [expected]
    else:  # APPS wraps most results in a list
        accepted = [expected, *(expected if isinstance(expected, list) and len(expected) == 1 else [])]
    try:
        return CallTest(function, *json.loads(json.dumps([given if isinstance(given, list) else [given], accepted])))
    except TypeError as error:
        raise ValueError(f"a test of {function} has a value that JSON cannot hold: {error}.") from None


def _lines(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"a test has {value!r:.80} as its input or output, which is no text. Is fn_name missing?")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as those of invalid escapes
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"its test {source!r:.80} is not Python: {error}.") from None


def _unit_tests(text: str, columns: Mapping[str, Any]) -> list[UnitTest]:
    """Return a test for each assert of a text that has nothing else, and otherwise the whole text as one test."""
    parts = [_decoded(columns.get(key)) or [] for key in ("test_imports", "test_setup_code")]  # MBPP's columns
    setup = "".join(_lines(part) + "\n" for part in parts)
    _parsed(setup)
    body = _parsed(text := _RUNNER_CALL.sub(r"\1pass", text.strip())).body
    if body and all(isinstance(statement, ast.Assert) for statement in body):
        return [UnitTest(setup + ast.unparse(statement)) for statement in body]
    used = {
        node.id
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and node.id != getattr(statement, "name", None)
    }
    calls, checks_something = [], False
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and statement.name not in used:
            if (call := _call_of(statement, columns)) is None:
                continue
            calls.append(call)
        checks_something = checks_something or any(map(_is_assertion, ast.walk(statement)))
    if not checks_something:
        raise ValueError(
            f"its test {text!r:.80} runs no assert, so any code would pass. "
            "Set data.columns.answer to the column of the tests."
        )
    return [UnitTest("\n".join([setup + text, *calls]))]


def _call_of(
    definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, columns: Mapping[str, Any]
) -> str | None:
    """Return the code that runs a test which its text only defines, or None if the definition is not a test."""
    name = definition.name
    if isinstance(definition, ast.ClassDef):
        has_tests = any(getattr(member, "name", "").startswith("test") for member in definition.body)
        return _RUN_CLASS.format(name) if has_tests else None
    if name != "check" and not name.startswith("test"):
        return None
    parameters = len(definition.args.args) - len(definition.args.defaults)
    if isinstance(definition, ast.AsyncFunctionDef) or parameters > (name == "check"):
        raise ValueError(f"its test {name} is async or takes arguments, and tests are run without pytest.")
    if not parameters:
        return f"{name}()"
    if (entry_point := _name(columns, "entry_point")) is None:
        raise ValueError("its tests define check(candidate), but the row has no entry_point to call it with.")
    return f"check({entry_point})"


def _is_assertion(node: ast.AST) -> bool:
    name = getattr(node, "attr", None) or getattr(node, "id", "")
    return isinstance(node, ast.Assert | ast.Raise) or name.startswith(("assert", "raises"))
