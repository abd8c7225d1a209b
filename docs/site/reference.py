"""Writes the Python reference from the docstrings. `make reference` stores it in `docs`.

The page is Markdown, so that it can be read in the repository as well as on the site. Each line
`::: name` of `reference.md.in` becomes that name's entry.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
TEMPLATE = Path(__file__).with_name("reference.md.in").read_text("utf-8")
ENTRY = re.compile(r"^::: (\S+)$", re.MULTILINE)
SHARED_OPTIONS = {
    "Trainer.fit_async": ["Trainer.fit"],
    "Trainer.step": ["Trainer.fit"],
    "Trainer.step_many": ["Trainer.fit"],
    "Trainer.evaluate": ["Trainer.fit"],
    "fit_net": ["Trainer.fit"],
    "fit_many": ["Trainer", "Trainer.fit"],
    "fit_table": ["Trainer", "Trainer.fit"],
    "evaluate": ["fit_table"],
    "learner": ["Trainer"],
    "MLPRegressor": ["fit_table", "Trainer", "Trainer.fit"],
    "MLPRegressor.partial_fit": ["MLPRegressor.fit"],
    "MLPRegressor.predict": ["MLPRegressor.fit"],
    "MLPClassifier": ["MLPRegressor", "fit_table", "Trainer", "Trainer.fit"],
    "MLPClassifier.fit": ["MLPRegressor.fit"],
    "MLPClassifier.partial_fit": ["MLPClassifier.fit", "MLPRegressor.fit"],
    "MLPClassifier.predict": ["MLPRegressor.fit"],
    "MLPClassifier.predict_proba": ["MLPRegressor.fit"],
}
"""Where to find the options that a docstring leaves out. Any other that is left out is an error."""
PUBLIC_CONSTRUCTORS = {"Net", "Dense", "Trainer", "MLPRegressor", "MLPClassifier"}

PACKAGE = griffe.load("mlpfit", search_paths=[ROOT / "src"], docstring_parser="google")
Definition = griffe.Object | griffe.Alias


def members(cls: Definition) -> list[Definition]:
    return [own for name, own in cls.members.items() if name == "__call__" or name[0] != "_"]


def public_definitions() -> dict[str, Definition]:
    """Functions, classes and methods, by names such as `Trainer.fit`."""
    found = {}
    for path in ENTRY.findall(TEMPLATE):
        top = PACKAGE[path.removeprefix("mlpfit.")]
        found[top.name] = top
        found |= {f"{top.name}.{own.name}": own for own in members(top) if own.is_function}
    return found


def type_aliases(definitions: Iterable[Definition]) -> dict[str, Definition]:
    """The package's words for types, such as `DataLike`, that these are annotated with."""
    annotations = []
    for own in definitions:
        annotations += [parameter.annotation for parameter in own.parameters]
        annotations += [own.returns] if own.is_function else []
        annotations += [member.annotation for member in members(own) if member.is_attribute]
    paths = {
        word.canonical_path
        for annotation in annotations
        if isinstance(annotation, griffe.Expr)
        for word in annotation.iterate(flat=True)
        if isinstance(word, griffe.ExprName) and word.canonical_path.startswith("mlpfit.")
    }
    named = [PACKAGE[path.removeprefix("mlpfit.")] for path in paths]
    return {own.name: own for own in named if own.is_attribute}


PUBLIC = public_definitions()
ALIASES = type_aliases(PUBLIC.values())


def heading(name: str) -> str:
    return f"class {name}" if PUBLIC[name].is_class else name


def link(name: str, text: str) -> str:
    return f"[{text}](#{heading(name).lower().replace('.', '').replace(' ', '-')})"


def prose(text: str) -> str:
    """Names are linked, except for plain words such as `init`, which may mean something else."""

    def linked(found: re.Match[str]) -> str:
        name = found[1].removeprefix("mlpfit.")
        is_word = found[1].isalpha() and found[1].islower()
        return link(name, found[0]) if name in PUBLIC and not is_word else found[0]

    return re.sub(r"`([\w.]+)`", linked, text)


def type_of(annotation: object) -> str:
    def linked(found: re.Match[str]) -> str:
        if found[0] in PUBLIC:
            return link(found[0], found[0])
        return f"[{found[0]}](#types)" if found[0] in ALIASES else found[0]

    text = str(annotation).replace("mlpfit.", "").replace(" | ", " or ")
    return re.sub(r"[A-Z]\w+", linked, re.sub(r"[][*]", r"\\\g<0>", text))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in lines)


def section(definition: Definition, kind: str) -> list:
    """The items under a heading of the docstring, such as its parameters."""
    if definition.docstring is None:
        raise ValueError(f"{definition.path} has no docstring.")
    parts = [part.value for part in definition.docstring.parsed if part.kind.value == kind]
    return parts if kind == "text" else [item for part in parts for item in part]


def descriptions(name: str) -> dict[str, str]:
    return {own.name.lstrip("*"): own.description for own in section(PUBLIC[name], "parameters")}


def description(name: str, parameter: str) -> str:
    if parameter in descriptions(name):
        return prose(descriptions(name)[parameter])
    for owner in SHARED_OPTIONS.get(name, ()):
        if parameter in descriptions(owner):
            return f"As in {link(owner, f'`{owner}`')}."
    raise ValueError(f"No docstring describes {parameter} of {name}.")


def spelt(parameter: griffe.Parameter) -> str:
    kind = griffe.ParameterKind
    return {kind.var_positional: "*", kind.var_keyword: "**"}.get(
        parameter.kind, ""
    ) + parameter.name


def default_of(parameter: griffe.Parameter) -> str:
    if spelt(parameter).startswith("*"):
        return ""
    return "required" if parameter.default is None else f"`{parameter.default}`"


def call(path: str, parameters: Sequence[griffe.Parameter]) -> str:
    """Such as `fit(x, y, *, ...)`. The table has the options that go by keyword."""
    ordered = [own for own in parameters if own.kind is not griffe.ParameterKind.keyword_only]
    words = [spelt(own) for own in ordered] + ["*, ..."] * (len(ordered) < len(parameters))
    return f"`{path}({', '.join(words)})`"


def attributes(cls: Definition) -> list[Sequence[str]]:
    rows = [(own.name, own.annotation, own.description) for own in section(cls, "attributes")]
    described = {name for name, _, _ in rows}
    for own in members(cls):
        is_argument = cls.name in PUBLIC_CONSTRUCTORS and own.name in cls.parameters
        if own.is_attribute and own.name not in described and (own.docstring or not is_argument):
            rows.append((own.name, own.annotation, " ".join(section(own, "text"))))
    return [(f"`{name}`", type_of(annotation), prose(text)) for name, annotation, text in rows]


def paragraphs(name: str, path: str) -> Iterator[str]:
    own = PUBLIC[name]
    yield ("#### " if "." in name else "### ") + heading(name).replace("__", r"\_\_")
    parameters = []
    if own.is_function or name in PUBLIC_CONSTRUCTORS:
        parameters = [each for each in own.parameters if each.name not in ("self", "cls")]
        gives = f" → {type_of(own.returns)}" if own.is_function and own.returns != "None" else ""
        yield call(path, parameters) + gives
    yield from map(prose, section(own, "text"))
    if parameters:
        rows = [
            (f"`{spelt(p)}`", type_of(p.annotation), default_of(p), description(name, p.name))
            for p in parameters
        ]
        yield table(["Argument", "Type", "Default", "Description"], rows)
    for result in section(own, "returns"):
        yield f"**Returns:** {prose(result.description)}"
    for error in section(own, "raises"):
        yield f"**Raises** {type_of(error.annotation)}: {prose(error.description)}"
    for _, example in section(own, "examples"):
        yield f"```pycon\n{example}\n```"
    if own.is_class and attributes(own):
        yield table(["Attribute", "Type", "Description"], attributes(own))


def entry(found: re.Match[str]) -> str:
    """That of a function, or of a class with its methods."""
    top = found[1].rpartition(".")[2]
    methods = {name: name for name in PUBLIC if name.startswith(f"{top}.")}
    paths = {top: found[1], **methods}
    return "\n\n".join(text for name, path in paths.items() for text in paragraphs(name, path))


def reference() -> str:
    page = ENTRY.sub(entry, TEMPLATE)
    used = sorted(set(re.findall(r"\[(\w+)\]\(#types\)", page)))
    rows = [(name, prose(" ".join(section(ALIASES[name], "text")))) for name in used]
    return f"{page}\n{table(['Type', 'Meaning'], rows)}\n"


if __name__ == "__main__":
    (ROOT / "docs" / "reference.md").write_text(reference(), "utf-8")
