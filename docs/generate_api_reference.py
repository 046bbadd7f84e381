"""Write api-reference.md from the docstrings: python docs/generate_api_reference.py"""

import ast
import importlib
import inspect
import re
from dataclasses import is_dataclass
from pathlib import Path

from docstring_parser import DocstringStyle, parse
from docstring_parser.common import DocstringExample

import daskstack

OUTPUT_PATH = Path(__file__).with_name("api-reference.md")
HEADER = """# API reference

<!-- Do not edit. Generated from the docstrings by: python docs/generate_api_reference.py -->

Every public name, from its docstring. [Python API](python-api.md) explains how they fit together.
"""
# The types of results, which users receive but do not construct.
RESULT_TYPES = [
    "daskstack.model.summary.FitReport",
    "daskstack.model.summary.LeaderboardRow",
    "daskstack.model.summary.Verdict",
    "daskstack.evaluation.Evaluation",
    "daskstack.stacking.evaluate_outputs.MultiOutputEvaluation",
    "daskstack.planning.plan.Plan",
]
SECTION_TITLES = {"param": "parameter", "attribute": "attribute", "other_param": "parameter"}


def format_text(text):
    return (text or "").replace("``", "`")


def format_cell(text):
    return " ".join(format_text(text).split()).replace("|", "\\|")


def format_signature(name, function):
    """Omit the annotations, which are internal aliases; the docstring has the types."""
    parameters = inspect.signature(function).parameters.values()
    parameters = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{name}{inspect.Signature(parameters)}`"


def format_docstring(text):
    """Return Markdown blocks: the description, a table for each list section, and examples."""
    docstring = parse(text, DocstringStyle.NUMPYDOC)
    blocks, tables, examples = [docstring.short_description, docstring.long_description], {}, []
    for entry in docstring.meta:
        section = entry.args[0]
        if isinstance(entry, DocstringExample):
            examples += filter(None, [entry.snippet, entry.description])
        elif hasattr(entry, "type_name"):
            name = getattr(entry, "arg_name", None) or getattr(entry, "return_name", None)
            optional = ", optional" if getattr(entry, "is_optional", None) else ""
            cells = f"`{name}`" if name else "", f"{entry.type_name or ''}{optional}"
            row = " | ".join(map(format_cell, [*cells, entry.description]))
            tables.setdefault(SECTION_TITLES.get(section, section), []).append(f"| {row} |")
        else:
            blocks.append(entry.description)
    blocks = list(map(format_text, filter(None, blocks)))
    for title, rows in tables.items():
        blocks.append("\n".join([f"| {title} | type | description |", "|---|---|---|", *rows]))
    return blocks + (["\n".join(["```pycon", *examples, "```"])] if examples else [])


def list_members(cls):
    """Return the public methods and properties that daskstack defines and documents."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("daskstack."):
            members |= {name: getattr(cls, name, None) for name in vars(base) if name[0] != "_"}
    return {
        name: member
        for name, member in sorted(members.items())
        if isinstance(member, property) or inspect.isfunction(member)
        if member.__doc__ and getattr(member, "__module__", "daskstack").startswith("daskstack")
    }


def format_members(name, cls, owners):
    """`owners` maps each member that is already on the page to the class that shows it."""
    members, blocks, shared = list_members(cls), [], {}
    if not hasattr(cls, "fit"):  # a result's methods construct it
        members = {n: member for n, member in members.items() if isinstance(member, property)}
    for member_name, member in members.items():
        if (owner := owners.setdefault((member_name, member.__doc__), name)) != name:
            shared.setdefault(owner, []).append(f"`{member_name}`")
            continue
        blocks.append(f"### {name}.{member_name}")
        if not isinstance(member, property):
            blocks.append(format_signature(member_name, member))
        blocks += format_docstring(inspect.getdoc(member))
    notes = [f"As in {format_link(owner)}: {', '.join(names)}." for owner, names in shared.items()]
    return notes + blocks


def format_link(name):
    return f"[{name}](#{re.sub(r'[^a-z_]', '', name.lower())})"


def import_object(path):
    module_name, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module_name), name)


def format_mlflow_functions():
    """Yield each title and its blocks. The source is parsed, since MLflow may not be installed."""
    source = Path(daskstack.__file__).with_name("mlflow.py").read_text()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            for argument in ast.walk(node.args):
                argument.annotation = None
            signature = f"`daskstack.mlflow.{node.name}({ast.unparse(node.args)})`"
            yield f"mlflow.{node.name}", [signature, *format_docstring(ast.get_docstring(node))]


def get_sort_key(name):
    is_exception = name.endswith(("Error", "Warning"))
    return is_exception, name != "StackingRegressor", name != "StackingClassifier", name.lower()


def render_reference():
    names = sorted(daskstack.__all__, key=get_sort_key)
    paths = [*(f"daskstack.{name}" for name in names), *RESULT_TYPES]
    titles, blocks, owners = [], [], {}
    for path in paths:
        value, is_result = import_object(path), path in RESULT_TYPES
        titles.append(title := value.__name__ if is_result else path.removeprefix("daskstack."))
        # A dataclass without a docstring gets its signature as one.
        if not value.__doc__ or (is_dataclass(value) and value.__doc__.startswith(f"{title}(")):
            raise ValueError(f"{path} has no docstring.")
        blocks.append(f"## {title}")
        if not (is_result or title.endswith(("Error", "Warning"))):
            blocks.append(format_signature(path, value))
        blocks += format_docstring(inspect.getdoc(value))
        # The members of Files and of the fold rules are internal.
        if is_result or hasattr(value, "fit"):
            blocks += format_members(title, value, owners)
    for title, function_blocks in format_mlflow_functions():
        titles.append(title)
        blocks += [f"## {title}", *function_blocks]
    return "\n\n".join([HEADER.rstrip(), ", ".join(map(format_link, titles)), *blocks]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference())
