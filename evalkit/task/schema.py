"""The answer schema: checking it, and judging answers against it. Nothing is ever fetched."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from evalkit.errors import InputError, suggest
from evalkit.task.labels import label_text
from evalkit.text import one_line


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError("a key appears twice")
    return members


_STRICT = json.JSONDecoder(parse_constant=_refuse_constant, object_pairs_hook=_refuse_duplicates)


def parse_answer(text: str) -> Any:
    """The one JSON document that is the whole text. Raises ValueError; repairs nothing."""
    try:
        return _STRICT.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


class Schema:
    """A JSON Schema that is known to be usable."""

    def __init__(self, document: Any, where: object = "schema") -> None:
        self.document = document
        self._where = where
        named = isinstance(document, dict) and isinstance(document.get("$schema"), str)
        dialect = validator_for(document, Draft202012Validator) if named else Draft202012Validator
        try:
            dialect.check_schema(document)
        except SchemaError as error:
            cause = error.message
            if error.validator == "format" and error.validator_value == "regex":
                cause = f"Python cannot compile the pattern {error.instance!r}"
            raise InputError(
                f"{where} is not a valid JSON Schema at {error.json_path}: {one_line(cause, 200)}"
            ) from None
        # An explicit registry retrieves nothing; the default one would download unknown addresses.
        self._validator = dialect(document, registry=Registry())
        self._root = Resource.from_contents(document, default_specification=DRAFT202012)
        self._resolver = Registry().resolver_with_root(self._root)
        self._check_references(self._root, self._resolver)

    def is_same(self, other: "Schema") -> bool:
        """The order of properties counts: it is the order in which a model writes them."""
        return json.dumps(self.document) == json.dumps(other.document)

    def accepts(self, answer: Any) -> bool:
        try:
            return self._validator.is_valid(answer)
        except (RecursionError, OverflowError):
            return False

    def violation(self, answer: Any) -> str:
        """Why an answer was not accepted."""
        try:
            error = best_match(self._validator.iter_errors(answer))
        except (RecursionError, OverflowError):
            return "too deep or too large to check"
        return "" if error is None else str(error.message)

    def parts(self) -> Iterator[dict[str, Any]]:
        """The schema and every schema inside it."""
        waiting = [self._root]
        while waiting:
            resource = waiting.pop()
            waiting.extend(resource.subresources())
            if isinstance(resource.contents, dict):
                yield resource.contents

    def label_choices(self, path: str) -> list[str] | None:
        """The labels that the property at a dotted path can take, where the schema lists them."""
        part = self.followed(self.document)
        for name in path.split("."):
            if not (properties := part.get("properties")):
                return None
            if name not in properties:
                raise InputError(
                    f"{self._where} has no property {name!r} for the task's label; "
                    f"{suggest(name, properties)}"
                )
            part = self.followed(properties[name])
        if "const" in part:
            return [label_text(part["const"])]
        if "enum" in part:
            return [label_text(choice) for choice in part["enum"]]
        return ["true", "false"] if part.get("type") == "boolean" else None

    def followed(self, part: Any) -> dict[str, Any]:
        """A part of the schema, with what its $ref points to merged in."""
        if isinstance(part, dict) and "$ref" in part:
            target = self._resolver.lookup(part["$ref"]).contents
            return target | part if isinstance(target, dict) else part
        return part if isinstance(part, dict) else {}

    def _check_references(self, resource: Resource[Any], resolver: Any) -> None:
        contents = resource.contents if isinstance(resource.contents, dict) else {}
        for keyword in ("$ref", "$dynamicRef"):
            if keyword in contents:
                self._check_reference(contents[keyword], resolver)
        for inner in resource.subresources():
            self._check_references(inner, resolver.in_subresource(inner))

    def _check_reference(self, reference: str, resolver: Any) -> None:
        seen = set()
        try:
            found = resolver.lookup(reference)
            while isinstance(found.contents, dict) and "$ref" in found.contents:
                if id(found.contents) in seen:
                    raise InputError(f"{self._where}: the reference {reference!r} is a circle")
                seen.add(id(found.contents))
                found = found.resolver.lookup(found.contents["$ref"])
        except Unresolvable:
            raise InputError(
                f"{self._where}: the reference {reference!r} is not inside the schema, "
                "and evalkit fetches nothing: copy it into $defs"
            ) from None
