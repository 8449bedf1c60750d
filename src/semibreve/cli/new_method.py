"""`semibreve new-method`."""

import argparse
import keyword
import re
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.core.paths import BUNDLED
from semibreve.core.plugins import find_plugin_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the method's module name, such as my_method")


def main(arguments: argparse.Namespace) -> None:
    name = arguments.name
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", name) or keyword.iskeyword(name):
        raise SemibreveError(
            f"name must be a lower-case Python identifier that starts with a letter and has at most 60 characters, "
            f"such as my_method, not {name!r}."
        )
    if existing_path := find_plugin_files("methods").get(name):
        raise SemibreveError(f"The method {name!r} already exists in {existing_path}. Choose another name.")
    class_name = name.title().replace("_", "")
    # The class must not shadow a keyword or a name that the template imports.
    if class_name in {"Batch", "Method", "Share", "Task", "Tensor", "Weight", "None", "True", "False"}:
        class_name += "Learner"
    path = Path("methods", f"{name}.py")
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write((BUNDLED / "methods" / "_template.py").read_text("utf-8").replace("NewMethod", class_name))
    print(f"Wrote {path}. Edit it, run `semibreve check {name}`, and add its name to a suite.")
