"""Validation of data against a schema or a constructor's signature, with readable errors."""

import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import ErrorDetails, to_jsonable_python

from edgekit._utils.paths import parse_user_path
from edgekit.errors import EdgekitError, suggest_name
from edgekit.registry import Registry

Fraction = Annotated[float, Field(ge=0, le=1)]

STRICT_SCHEMA_CONFIG = ConfigDict(
    extra="forbid",
    frozen=True,
    allow_inf_nan=False,
    coerce_numbers_to_str=True,
    protected_namespaces=(),
)
_MAX_REPORTED_ERRORS = 5


class BaseConfig(BaseModel):
    """An immutable schema that rejects unknown keys and non-finite numbers."""

    model_config = STRICT_SCHEMA_CONFIG

    def to_dict(self) -> dict[str, Any]:
        """Return all fields, including defaults, as dicts, lists, strings and numbers."""
        return self.model_dump(mode="json")


class ComponentConfig(BaseConfig):
    """The name of a registered class. Further keys are the arguments of its constructor."""

    model_config = ConfigDict(extra="allow")

    name: str

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return self.model_extra or {}

    def build(self, registry: Registry, **provided_arguments: Any) -> Any:
        """Instantiate the class that `registry` has under `name`. See `construct`."""
        return construct(
            registry.load(self.name),
            self.options,
            f"The {registry.component_name} {self.name!r}",
            provided_arguments,
            tuple(type(self).model_fields),
        )

    def describe(self) -> str:
        """Return "name(option=value, ...)"."""
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}({options})"


def validate[Schema: BaseModel](
    schema: type[Schema], data: Any, origin: str, sibling_keys: tuple[str, ...] = ()
) -> Schema:
    """Validate `data` and return it as an instance of `schema`.

    Args:
        schema: A pydantic model.
        data: Plain data.
        origin: The prefix of the error message, such as a file name.
        sibling_keys: Further keys to suggest for a misspelled one.

    Raises:
        EdgekitError: If `data` is invalid. The message names up to five keys.
    """
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        messages = {
            details["loc"]: _format_error(details, schema, sibling_keys)
            for details in error.errors()
        }
        summary = " ".join(list(messages.values())[:_MAX_REPORTED_ERRORS])
        raise EdgekitError(f"{origin}: {summary}") from None


def construct(
    factory: Callable[..., Any],
    options: Mapping[str, Any],
    origin: str,
    provided_arguments: Mapping[str, Any],
    sibling_keys: tuple[str, ...] = (),
) -> Any:
    """Instantiate a class with options that are validated against its type annotations.

    Args:
        factory: The class.
        options: The user's arguments. Those annotated as `Path` go through `parse_user_path`.
        origin: The prefix of the error message.
        provided_arguments: edgekit's arguments. Each is passed only if the constructor has a
            parameter of that name.
        sibling_keys: Further keys to suggest for a misspelled one.

    Raises:
        EdgekitError: If an option is unknown, missing or invalid.
    """
    annotations = get_type_hints(factory.__init__, include_extras=True)
    parameters = {
        parameter.name: parameter
        for parameter in list(inspect.signature(factory.__init__).parameters.values())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    fields: dict[str, Any] = {
        name: (
            Annotated[annotations.get(name, Any), AfterValidator(_expand_if_path)],
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for name, parameter in parameters.items()
        if name not in provided_arguments
    }
    config = STRICT_SCHEMA_CONFIG | ConfigDict(arbitrary_types_allowed=True)
    schema = create_model("Options", __config__=config, **fields)
    # A value that equals its default is not validated. Checkpoints state every default, and a
    # default need not match its annotation, as in `limit: int = None`.
    defaults = {name: to_plain_data(default) for name, (_, default) in fields.items()}
    changed_options = {
        name: value
        for name, value in options.items()
        if repr(value) != repr(defaults.get(name, ...))
    }
    accepted = {name: value for name, value in provided_arguments.items() if name in parameters}
    return factory(**dict(validate(schema, changed_options, origin, sibling_keys)), **accepted)


def to_plain_data(value: Any) -> Any:
    """Return `value` after a JSON round trip, or `NotImplemented` if it is not serializable."""
    try:
        return json.loads(json.dumps(to_jsonable_python(value), allow_nan=False))
    except ValueError:
        return NotImplemented


def _expand_if_path(value: Any) -> Any:
    return parse_user_path(value) if isinstance(value, Path) else value


def _format_error(
    details: ErrorDetails, schema: type[BaseModel], sibling_keys: tuple[str, ...]
) -> str:
    path = list(map(str, details["loc"]))
    key = ".".join(path)
    if details["type"] == "extra_forbidden":
        valid_keys = [*_find_nested_schema(schema, path[:-1]).model_fields, *sibling_keys]
        return f"Unknown key {key!r}. {suggest_name(path[-1], valid_keys)}"
    if details["type"] == "missing":
        return f"{key!r} is required."
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}" if key else str(details["ctx"]["error"])
    expected = "Input should be a mapping" if details["type"] == "model_type" else details["msg"]
    return f"{key or 'The value'} is {details['input']!r:.80}. {expected}."


def _find_nested_schema(schema: type[BaseModel], path: list[str]) -> type[BaseModel]:
    """Return the schema at `path`, descending through optional sections and tuples."""
    for key in path:
        if field := schema.model_fields.get(key):
            for annotation in (field.annotation, *get_args(field.annotation)):
                if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
                    schema = annotation
    return schema
