"""A command's flags, help and defaults, from the Pydantic models that hold its options."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import typer
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from steerline.errors import SteerlineError
from steerline.kit.tables import read_toml

_FILE = Annotated[Path | None, typer.Option(help="TOML with these flags' names as keys.")]


class Options(BaseModel):
    """Each field is a flag, and its `description` is the flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            flag = "".join(f"--{name}: ".replace("_", "-") for name in fault["loc"][:1])
            message = fault["msg"].removeprefix("Value error, ").rstrip(".")
            raise SteerlineError(f"{flag}{message}.") from None


def panel(title: str, **shared: Any) -> Callable[..., Any]:
    """Makes fields that `--help` lists under this title. `shown` describes the default."""

    def field(default: Any, text: str, *names: str, shown: str = "", **more: Any) -> Any:
        flag: Any = {key: more.pop(key) for key in ("envvar", "metavar", "hidden") if key in more}
        flag |= {"names": list(names), "shown": shown, "rich_help_panel": title}
        return Field(default, description=text, json_schema_extra=flag, **shared | more)

    return field


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each of a command's `Options` parameters into flags, and validate what they get.

    A parameter named `config` may also come from `--config FILE`, over which the flags win.
    """
    own, models = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        if inspect.isclass(kind := parameter.annotation) and issubclass(kind, Options):
            models[name] = kind
        else:
            own.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    flags = {"config": _FILE} if "config" in models else {}
    for model in models.values():  # a subclass's own fields are listed first
        names = (name for base in model.__mro__ for name in inspect.get_annotations(base))
        flags |= {n: _flag(n, model.model_fields[n]) for n in names if n in model.model_fields}

    @wraps(command)
    def run(**given: Any) -> None:
        for name, model in models.items():
            file = given.pop(name) if name == "config" else None
            values = {key: v for key in model.model_fields if (v := given.pop(key)) is not None}
            given[name] = model.parse((_read(file, model) if file else {}) | values)
        command(**given)

    keyword = inspect.Parameter.KEYWORD_ONLY
    own += [inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in flags.items()]
    vars(run)["__signature__"] = inspect.Signature(own)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return run


def _flag(name: str, field: FieldInfo) -> Any:
    """Values reach the model as text. A list is repeatable, unless it parses one text itself."""
    extra: Any = dict(field.json_schema_extra) if isinstance(field.json_schema_extra, dict) else {}
    names, shown, default = extra.pop("names", []), extra.pop("shown", ""), field.default
    types = _types(field.annotation)
    parses = any(isinstance(entry, BeforeValidator) for entry in field.metadata)
    several = {list, dict} & {*map(get_origin, types)}
    kind: Any = list[str] if several and not parses else str
    if field.annotation in (bool, bool | None):
        kind, names = bool, [f"--{name}".replace("_", "-")] * (default is False)
    if not (
        shown
        or field.is_required()
        or field.default_factory
        or default in (None, {})
        or default is False
    ):
        shown = ",".join(map(str, default)) if isinstance(default, list) else str(default)
    choices = next((get_args(t) for t in types if get_origin(t) is Literal), ())
    usual = "N" if int in types or float in types else "PATH" if Path in types else "TEXT"
    extra.setdefault("metavar", None if kind is bool else "|".join(map(str, choices)) or usual)
    option = typer.Option(*names, help=field.description, show_default=shown or False, **extra)
    return Annotated[kind | None, option]


def _types(annotation: Any) -> list[Any]:
    """It, and all that it is made of."""
    return [annotation, *(part for inner in get_args(annotation) for part in _types(inner))]


def _read(file: Path, model: type[Options]) -> dict[str, Any]:
    """Paths in the file are relative to it."""
    values = {key.replace("-", "_"): value for key, value in read_toml(file).items()}
    for name, field in model.model_fields.items():
        if name in values and Path in (field.annotation, *get_args(field.annotation)):
            values[name] = file.parent / str(values[name])
    return values
