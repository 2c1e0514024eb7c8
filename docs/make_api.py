"""Writes api.md from the package's signatures and docstrings. Run `python docs/make_api.py` after changing one."""

import inspect
from pathlib import Path

import torch_poc as tp

HEAD = """# API reference

Each public name, with the first line of its docstring. `help()` has the rest, and the other pages explain them.
`tp.AUTOTUNE` is -1; `cardinality()` may give `tp.INFINITE` (-1) or `tp.UNKNOWN` (-2).
"""
GROUPS = {
    "Sources": ("range", "from_tensor", "from_sequence", "from_generator", "zip", "choose_", "sample_"),
    "Files": ("list_files", "read_", "write_", "image_folder"),
    "Graphs, devices, ranks and profiles": ("",),
}


def row(name: str, value: object) -> str:
    if inspect.isfunction(value):
        signature = inspect.signature(value)
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        name += str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return f"| `{name}` | {inspect.getdoc(value).splitlines()[0]} |"


def section(title: str, members: dict[str, object]) -> str:
    return "\n".join(
        [f"\n## {title}\n", "| Name | What it does |", "|---|---|", *map(row, members, members.values()), ""]
    )


def methods(cls: type) -> dict[str, object]:
    own = [base for base in cls.__mro__ if base.__module__.startswith("torch_poc")]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    return {name: value for name in names if isinstance(value := getattr(cls, name), property) or callable(value)}


def page() -> str:
    public = {name: getattr(tp, name) for name in tp.__all__}
    functions, text = {name: value for name, value in public.items() if inspect.isfunction(value)}, HEAD
    for title, prefixes in GROUPS.items():
        text += section(title, {name: functions.pop(name) for name in list(functions) if name.startswith(prefixes)})
    for cls in (tp.Dataset, tp.Iterator, tp.DataLoader):
        text += section(f"Methods of {cls.__name__}", methods(cls))
    return text + section(
        "Classes and errors", {name: value for name, value in public.items() if inspect.isclass(value)}
    )


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
