"""The kinds of value that settings are made of."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.fields import FieldInfo

from sidecar.config.variables import refuse_placeholder
from sidecar.http.origin import split_address

FILE_PREFIX = "file:"


Location = tuple[str | int, ...]  # of a setting: the keys and list indices that lead to it


class Conflict(ValueError):
    """A setting that is wrong only in the light of another."""

    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )


def _address(value: str) -> str:
    split_address(value)
    return value


def _slots(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("must be auto, or a whole number from 1") from None


def in_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError("begins with ~, but that user has no home directory; write the whole path") from None


def _beside_file(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path())
    return directory / in_home(path)


def _secret(value: SecretStr, info: ValidationInfo) -> SecretStr:
    text = value.get_secret_value()
    if text.startswith(FILE_PREFIX):
        path = _beside_file(Path(text.removeprefix(FILE_PREFIX).strip()), info)
        try:
            text = path.read_bytes().decode("utf-8-sig", errors="replace")
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
    text = text.strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be one line of printable ASCII, and not empty")
    refuse_placeholder(text)
    return SecretStr(text)


Address = Annotated[str, AfterValidator(_address)]
FilePath = Annotated[Path, AfterValidator(_beside_file)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Positive
Secret = Annotated[SecretStr, AfterValidator(_secret)]
Slots = Annotated[PositiveInt | Literal["auto"], WrapValidator(_slots)]


def section_of(annotation: Any) -> type[Section] | None:
    """The section that a setting holds, by itself or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def fields_of(section: type[Section]) -> dict[str, FieldInfo]:
    """By the names that users write."""
    return {field.alias or name: field for name, field in section.model_fields.items()}
