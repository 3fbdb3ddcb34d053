"""The encoding of a data set's labels: what the values in its label files mean."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Literal, Self, cast

from edgekit.config.class_names import normalize_class_name
from edgekit.errors import EdgekitError, format_bullet_list, suggest_name

LabelValue = int | str
"""A pixel value, a color such as "#ff0000", or a class name."""
type ClassNames = Mapping[LabelValue, str] | tuple[str | tuple[LabelValue, str], ...]
"""The class name of each label value, or a list of the names that the annotations use."""
type Kind = Literal["binary", "votes", "classes", "instances"]

MAX_ANNOTATORS = 16
MAX_CLASSES = 999


class AmbiguousEncodingError(EdgekitError):
    """The label files have several possible interpretations, and a setting must select one."""

    @classmethod
    def from_choices(cls, problem: str, choices: Mapping[str, str]) -> Self:
        """Create the error.

        Args:
            problem: Sentences that name a file and describe the ambiguity.
            choices: The interpretation that each `KEY=VALUE` setting selects.
        """
        width, example = max(map(len, choices)), next(iter(choices))
        lines = format_bullet_list(
            f"{setting:{width}}  {meaning}" for setting, meaning in choices.items()
        )
        return cls(
            f"{problem} Choose how the labels are read:{lines}\n"
            f"Set it as data.encoding.{example}, or for `edgekit eval` as --encoding {example}."
        )


@dataclass(frozen=True)
class Encoding:
    """The interpretation of label values. `LabelReader.surveyed` infers the unset fields."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    kind: Kind | None = None
    classes: tuple[LabelValue, ...] | LabelValue = ()
    """The foreground values. By default, all except the background."""
    ignore: tuple[LabelValue, ...] | LabelValue | None = ()
    """The values whose pixels are excluded from every loss and score."""
    invert: bool | None = None
    """Whether the foreground is dark on a bright background."""
    field: str | None = None
    """The variable of a .mat file, the field of its structs, or GeoJSON's class property."""
    regions: Literal["outline", "centre"] | None = None
    """The line that is derived from each filled region."""
    threshold: int | None = None
    """For `binary` files with over two gray levels: pixels above this level are bright."""
    annotators: int | None = None
    """For `votes`: the number of annotators, if it is the same in every file."""
    layers: Literal["annotators", "classes"] | None = None
    """What the maps are, in a file that has several."""
    orientation: Literal["displayed", "stored"] | None = None
    """Whether the labels were drawn after or before the image's EXIF orientation was applied."""
    line_width: float | None = None
    """The width in meters at which GeoJSON lines are drawn. By default, one pixel."""
    class_names: ClassNames = ()
    """The classes that get a map each, in order. It is stored as (value, name) pairs."""
    instance_divisor: int | None = None
    """For masks whose values are `class * instance_divisor + instance`."""

    def __post_init__(self) -> None:
        for key in ("classes", "ignore"):
            setting = getattr(self, key)
            values = [setting] if isinstance(setting, LabelValue) else setting or ()
            object.__setattr__(self, key, tuple(map(_normalize_value, values)))
        self._normalize_class_names()
        if self.instance_divisor is not None and self.instance_divisor < 2:
            raise EdgekitError(
                f"`instance_divisor` must be 2 or more, got {self.instance_divisor}."
            )
        if self.classes and self.kind in ("binary", "votes"):
            raise EdgekitError(f"`classes` cannot be combined with kind={self.kind}. Remove one.")
        if overlap := set(self.class_values) & set(self.ignore_values):
            raise EdgekitError(
                f"{format_value_list(overlap)} cannot be both in `classes` and in `ignore`."
            )
        if self.annotators is not None and not 1 <= self.annotators <= MAX_ANNOTATORS:
            raise EdgekitError(
                f"`annotators` must be from 1 to {MAX_ANNOTATORS}, got {self.annotators}."
            )
        if self.line_width is not None and not 0 < self.line_width < float("inf"):
            raise EdgekitError(f"`line_width` must be above 0 meters, got {self.line_width:g}.")
        if self.threshold is not None and not 0 <= self.threshold < 255:
            raise EdgekitError(
                f"`threshold` must be a gray level from 0 to 254, got {self.threshold}."
            )

    def _normalize_class_names(self) -> None:
        """Convert `class_names` to pairs, and select their values in `classes`."""
        setting = self.class_names
        entries = setting.items() if isinstance(setting, Mapping) else setting
        pairs = [(entry, entry) if isinstance(entry, str) else entry for entry in entries]
        pairs = [(_normalize_value(value), normalize_class_name(name)) for value, name in pairs]
        object.__setattr__(self, "class_names", tuple(pairs))
        if not (values := tuple(value for value, _ in pairs)):
            return
        if self.classes not in ((), values) or self.invert or self.kind in ("binary", "votes"):
            raise EdgekitError(
                "`class_names` selects the label values, so it cannot be combined with `classes`, "
                "`invert`, kind=binary or kind=votes. Remove one."
            )
        if duplicates := [value for value, count in Counter(values).items() if count > 1]:
            raise EdgekitError(f"`class_names` lists {format_value_list(duplicates)} repeatedly.")
        if len(names := self.values_by_class) > MAX_CLASSES:
            raise EdgekitError(f"`class_names` has {len(names):,} classes, over {MAX_CLASSES}.")
        for name in names:
            if not (name and name.isprintable()):
                raise EdgekitError(f"A name in `class_names` must be printable text, got {name!r}.")
        object.__setattr__(self, "classes", values)

    @property
    def values_by_class(self) -> dict[str, tuple[LabelValue, ...]]:
        """The label values of each class in `class_names`. Values with one name are one class."""
        values: dict[str, tuple[LabelValue, ...]] = {}
        for value, name in cast(Iterable[tuple[LabelValue, str]], self.class_names):
            values[name] = (*values.get(name, ()), value)
        return values

    @property
    def class_values(self) -> tuple[LabelValue, ...]:
        """`classes`, which `__post_init__` has converted to a tuple."""
        return self.classes  # type: ignore[return-value]

    @property
    def ignore_values(self) -> tuple[LabelValue, ...]:
        """`ignore`, which `__post_init__` has converted to a tuple."""
        return self.ignore  # type: ignore[return-value]

    @classmethod
    def parse(cls, settings: Iterable[str]) -> Self:
        """Create an encoding from command-line `KEY=VALUE` settings.

        Raises:
            EdgekitError: A setting is malformed, or has an unknown key or an invalid value.

        >>> Encoding.parse(["classes=[1,2],ignore=255", "invert=no"]).to_dict()
        {'classes': [1, 2], 'ignore': [255], 'invert': False}
        """
        data: dict[str, Any] = {}
        for setting in (item for text in settings for item in re.split(r"[,\s]+(?=\w+=)", text)):
            key, separator, text = map(str.strip, setting.partition("="))
            if not separator:
                raise EdgekitError(f"--encoding takes KEY=VALUE, like ignore=255, not {setting!r}.")
            values = [value.strip(" '\"") for value in text.strip("[]").split(",")]
            data[key] = values if key in ("classes", "ignore") else text
            if key == "class_names":
                entries = (value.partition(":") for value in values)
                data[key] = [(value.strip(), name.strip() or value) for value, _, name in entries]
        return cls.from_dict(data)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Create an encoding from a recipe's mapping.

        Raises:
            EdgekitError: `data` has an unknown key or an invalid value.
        """
        if not data:
            return cls()  # This saves `edgekit eval` the time to import pydantic.
        from pydantic import TypeAdapter, ValidationError

        valid_keys = [field.name for field in fields(cls)]
        for key in data.keys() - valid_keys:
            raise EdgekitError(f"An encoding has no key {key!r}. {suggest_name(key, valid_keys)}")
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            details = error.errors()[0]
            subject = "".join(f"'s `{key}` is {details['input']!r}" for key in details["loc"][:1])
            reason = details["msg"].removeprefix("Value error, ").rstrip(".")
            raise EdgekitError(f"The encoding{subject or ' is invalid'}. {reason}.") from None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, in the form that a recipe uses."""
        data = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in asdict(self).items()
            if value not in (None, ())
        }
        if self.class_names:
            del data["classes"]
            data["class_names"] = list(map(list, data["class_names"]))
        return data

    def describe(self) -> str:
        """Return a description such as 'classes (1 and 2), ignoring 255'."""
        selection = format_value_list(self.class_values) or "all but the background"
        names = self.values_by_class
        descriptions_by_kind = {
            "binary": "dark on white" if self.invert else "bright on black",
            "votes": f"votes of {self.annotators} annotators" if self.annotators else "votes",
            "classes": f"classes ({selection})",
            "instances": f"instances ({selection})",
        }
        parts = [
            self.kind and descriptions_by_kind[self.kind],
            self.invert and self.kind != "binary" and "inverted",
            self.field and f"from the field {self.field}",
            self.line_width and f"with lines {self.line_width:g} m wide",
            self.layers == "classes" and "one map per class",
            len(names) > 1 and f"a map for each of {format_value_list(names)}",
            self.regions == "outline" and "outlines of filled regions",
            self.regions == "centre" and "centre lines of filled regions",
            self.orientation == "stored" and "rotated by each image's EXIF orientation",
            self.ignore and f"ignoring {format_value_list(self.ignore_values)}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


def format_value_list(values: Iterable[LabelValue], max_count: int = 12) -> str:
    """Format `values` in sorted order, as in '1, 2 and 255', with at most `max_count` items."""
    words = list(map(str, sorted(values, key=lambda value: (isinstance(value, str), value))))
    if len(words) > max_count:
        words[max_count - 2 : -1] = ["..."]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _normalize_value(value: LabelValue) -> LabelValue:
    value = normalize_class_name(value)
    if isinstance(value, int) or re.fullmatch(r"-?\d+", value):
        return int(value)
    return value.lower() if value.startswith("#") else value
