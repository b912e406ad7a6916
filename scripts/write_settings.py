"""Write config/config.yaml's defaults and docs/settings.md from the definitions in framework/settings/groups."""

import re
from pathlib import Path

import yaml

from framework.settings.reference import default_tree, entries

ROOT = Path(__file__).resolve().parents[1]
CONFIG, PAGE = ROOT / "config" / "config.yaml", ROOT / "docs" / "settings.md"

_INTRODUCTION = """# Settings

Give a setting as `key=value` on the command line, in a YAML file with `--config FILE`, or in the mapping that
`windlass.train` takes. `windlass --help rollout` prints one group of this page. The defaults are those before a
[recipe](../config/recipe) changes them; add `--cfg job` to a command to see what it would use.

`scripts/write_settings.py` writes this page from [the settings' definitions](../framework/settings/groups).
"""


def config_text() -> str:
    """Return config.yaml with the current defaults between the defaults list and Hydra's own settings."""
    text = CONFIG.read_text()
    head, tail = text[: text.index("\nmodel:\n")], text[text.index("\nhydra:\n") :]
    groups = (yaml.safe_dump({name: group}, sort_keys=False) for name, group in default_tree().items())
    return "\n".join([head, *groups]) + tail


def page_text() -> str:
    lines = [_INTRODUCTION.rstrip()]
    for key, meaning, default, takes in entries():
        meaning = re.sub(r"(?<!\S)(\{.*\}|hub:\S+\]|\[\S+\]|\$\w+|[a-z]+\.[\w.]+\w(:\w+)?)", r"`\1`", meaning)
        if "." not in key:
            lines += ["", f"## {key}", "", meaning, "", "| Setting | Default | Takes | Meaning |", "|---|---|---|---|"]
        elif default is None:
            lines.append(f"| **`{key}`** | | | {meaning} |")
        else:
            lines.append(f"| `{key}` | `{default}` | {takes} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    CONFIG.write_text(config_text())
    PAGE.write_text(page_text())
