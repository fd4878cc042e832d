"""Lets a field take a Pulumi output, for programs that make a fleet's network or buckets too."""

import sys
from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler, ValidationError, ValidationInfo
from pydantic_core import CoreSchema, SchemaValidator, core_schema

from gpufleet.errors import BadInput


def is_output(value: Any) -> bool:
    """Tells whether a value is a Pulumi output.

    It does not import Pulumi, which is slow, and which any maker of an output has loaded.
    """
    return isinstance(value, getattr(sys.modules.get("pulumi"), "Output", ()))


@dataclass(frozen=True)
class OrOutput:
    """Admits an output in place of the annotated text, and checks its value once that is known."""

    placeholder: str
    """A valid value, which stands for the output wherever the model is written down."""

    def __get_pydantic_core_schema__(self, source: Any, make: GetCoreSchemaHandler) -> CoreSchema:
        plain = make(source)

        def validate(value: Any, validate_plain: Any, info: ValidationInfo) -> Any:
            if not is_output(value):
                return validate_plain(value)
            field = info.field_name
            return value.apply(lambda known: _checked(plain, field, known))

        written = core_schema.plain_serializer_function_ser_schema(
            lambda value: self.placeholder if is_output(value) else value
        )
        return core_schema.with_info_wrap_validator_function(validate, plain, serialization=written)


def _checked(schema: CoreSchema, field: str | None, value: Any) -> Any:
    try:
        return SchemaValidator(schema).validate_python(value)
    except ValidationError as error:
        if sys.modules["pulumi"].runtime.is_dry_run():  # a preview's values may be made up
            return value
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise BadInput(f"{field}: {problem}") from None
