"""Schema validation for JSON annotation files."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edgekit.errors import EdgekitError
from edgekit.io.shapes import MAX_COORDINATE

type Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]


class Record(BaseModel):
    """A JSON object. Unknown keys are allowed, and numbers are accepted where strings are due."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @classmethod
    def from_json_data(cls, data: Any, path: Path, format_name: str) -> Self:
        """Validate the parsed content of `path`.

        Raises:
            EdgekitError: `data` does not match the schema. The message names the first bad key.
        """
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"][:3])) or "the root"
            description = format_name if "JSON" in format_name else f"{format_name} JSON"
            raise EdgekitError(
                f"{path} is not valid {description} at `{location}`: {first_error['msg']}."
            ) from None
