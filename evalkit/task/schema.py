"""The answer schema: check it, list its properties, and parse and validate answers."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NoReturn

import jsonschema_rs
import regex
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from evalkit.errors import InputError, suggest
from evalkit.text import one_line

# A pattern that backtracks can run almost for ever on text that it does not match.
_PATTERN_TIMEOUT_S = 0.05
_DIALECTS = {
    "draft-03": jsonschema_rs.Draft4Validator,
    "draft-04": jsonschema_rs.Draft4Validator,
    "draft-06": jsonschema_rs.Draft6Validator,
    "draft-07": jsonschema_rs.Draft7Validator,
    "2019-09": jsonschema_rs.Draft201909Validator,
}

FENCED = re.compile(r"(?s)\s*+`{3,}+[ \t]*+\w*+(.*[^`])`{3,}+\s*+")
# Thinking that some text follows. A chat template may have written the opening tag itself.
_THINKING = re.compile(
    r"(?s)\s*+(?:<(think|thinking|thought|reasoning)>.*?</\1>|\[THINK\].*?\[/THINK\]"
    r'|(?![{\["`]).*?</think>)\s*+(?=\S)'
)

_MAX_NESTING_DEPTH = 100  # of JSON: a property inside an object is two levels down

_MAX_PROPERTY_DEPTH = 5
_MAX_EXPANDED_PROPERTIES = 100


class Pattern:
    """The `pattern` keyword, with the meaning that ECMA-262 gives it, as the specification asks.

    One that is valid only in Python, such as `a\\Z`, has Python's meaning.
    """

    def __init__(self, parent: object, pattern: str, path: object = None) -> None:
        """Compile a pattern as ECMA-262, or else as Python. Raise regex.error if both fail.

        jsonschema_rs passes `parent` and `path` to every custom keyword.
        """
        self._pattern = pattern
        self._search: Callable[[str], object]
        try:
            self._search = jsonschema_rs.Draft202012Validator({"pattern": pattern}).is_valid
        except jsonschema_rs.ValidationError:
            self._search = partial(regex.compile(pattern).search, timeout=_PATTERN_TIMEOUT_S)

    def validate(self, value: object) -> None:
        """Raise ValueError if a string does not match, or if matching takes too long."""
        try:
            if not isinstance(value, str) or self._search(value):
                return
        except TimeoutError:
            raise ValueError(f"the pattern {self._pattern!r} took too long") from None
        raise ValueError(f"{value!r} does not match {self._pattern!r}")


def _refuse_retrieval(address: str) -> NoReturn:
    """Raise ValueError instead of retrieving a schema that a reference points to."""
    raise ValueError("evalkit fetches nothing")


def _without_surrogates(value: Any) -> Any:
    """Return the value with each lone surrogate replaced by "?"."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def _validator(document: Any) -> jsonschema_rs.Validator:
    """Compile a schema in the dialect that it declares, or else 2020-12."""
    declared = ""
    if isinstance(document, dict) and isinstance(document.get("$schema"), str):
        document = dict(document)
        declared = document.pop("$schema")
    matching = (dialect for name, dialect in _DIALECTS.items() if name in declared)
    dialect = next(matching, jsonschema_rs.Draft202012Validator)
    return dialect(
        document, validate_formats=False, retriever=_refuse_retrieval, keywords={"pattern": Pattern}
    )


def _refuse_constant(name: str) -> NoReturn:
    """Raise ValueError for NaN or Infinity, which Python's JSON parser would accept."""
    raise ValueError(f"{name} is not JSON")


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's members as a dict, raising ValueError if a key is repeated."""
    members = dict(pairs)
    if len(members) != len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice in one object")
    return members


_STRICT_DECODER = json.JSONDecoder(
    parse_constant=_refuse_constant, object_pairs_hook=without_repeated_keys
)


def parse_answer(text: str) -> Any:
    """Parse the whole text as one strict JSON document. Raise ValueError, and repair nothing."""
    try:
        return _STRICT_DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def after_thinking(text: str) -> str:
    """Return what follows a leading block such as `<think>…</think>`, or else the text."""
    found = _THINKING.match(text)
    return text[found.end() :] if found else text


def unfenced(text: str) -> str:
    """Return an answer without any leading thinking, or a Markdown code fence around the rest."""
    text = after_thinking(text)
    found = FENCED.fullmatch(text)
    return found[1] if found else text


def _nesting_depth(document: Any) -> int:
    """Return how deeply the objects and arrays of a JSON value are nested."""
    depth = 0
    level = [document]
    while containers := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        level = []
        for node in containers:
            level += node.values() if isinstance(node, dict) else node
    return depth


class Schema:
    """A JSON Schema that is known to be usable."""

    def __init__(self, document: Any, where: object = "schema") -> None:
        self.document = document
        self.where = where
        if _nesting_depth(document) > _MAX_NESTING_DEPTH:
            raise InputError(f"{where} is nested more than {_MAX_NESTING_DEPTH} levels deep")
        try:
            self._root = Resource.from_contents(document, default_specification=DRAFT202012)
            self._resolver = Registry().resolver_with_root(self._root)
            self._check_references(self._root, self._resolver)
            self._check_patterns()
        except (TypeError, AttributeError, ValueError):  # the validator names the fault
            self._compile()
            raise InputError(f"{where} is not a valid JSON Schema") from None
        self._validator = self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the document, for a worker to compile again."""
        return Schema, (self.document, str(self.where))

    @classmethod
    def of(cls, given: Any, where: object = "schema") -> "Schema":
        """Make a schema from a mapping, or the strict one that the openai SDK makes of a model."""
        if hasattr(given, "model_json_schema"):
            import openai  # slow to load

            given = openai.pydantic_function_tool(given)["function"]["parameters"]
        if not isinstance(given, Mapping):
            raise InputError(f"{where}: a schema is a file, a mapping or a Pydantic model")
        return cls(dict(given), where)

    def accepts(self, value: Any) -> bool:
        """Return whether the value is valid. One too deep or too large to check is not."""
        try:
            return self._validator.is_valid(value)
        except UnicodeEncodeError:
            return self.accepts(_without_surrogates(value))
        except (ValueError, RecursionError, OverflowError):
            return False

    def violation(self, value: Any) -> str:
        """Return why a value is not valid, or "" if it is."""
        try:
            self._validator.validate(_without_surrogates(value))
        except jsonschema_rs.ValidationError as error:
            return error.message
        except (ValueError, RecursionError, OverflowError):
            return "too deep or too large to check"
        return ""

    def is_same(self, other: "Schema") -> bool:
        """Return whether two schemas are equal, including property order, which a model follows."""
        return json.dumps(self.document) == json.dumps(other.document)

    def parts(self) -> Iterator[dict[str, Any]]:
        """Yield the schema and every schema inside it."""
        waiting = [self._root]
        while waiting:
            resource = waiting.pop()
            waiting.extend(resource.subresources())
            if isinstance(resource.contents, dict):
                yield resource.contents

    def require_property(self, path: str) -> None:
        """Raise if the schema lists properties and the dotted path is not among them."""
        part = self.resolved(self.document)
        for name in path.split("."):
            if not (properties := part.get("properties")):
                return
            if name not in properties:
                raise InputError(
                    f"{self.where} has no property {name!r} for the task's label; "
                    f"{suggest(name, properties)}"
                )
            part = self.resolved(properties[name])

    def subschema(self, document: dict[str, Any]) -> "Schema":
        """Make a schema from parts of this one, adding the definitions that they refer to."""
        whole = self.resolved(self.document)
        refers = '"$ref"' in json.dumps(document)
        definitions = {
            key: whole[key] for key in ("$defs", "definitions") if refers and key in whole
        }
        return Schema(document | definitions, self.where)

    def resolved(self, part: Any) -> dict[str, Any]:
        """Return a part of the schema with the target of its $ref merged in."""
        if not isinstance(part, dict):
            return {}
        if "$ref" not in part:
            return part
        target = self._resolver.lookup(part["$ref"]).contents
        if not isinstance(target, dict):
            return part
        siblings = {key: value for key, value in part.items() if key != "$ref"}
        return self.resolved(target) | siblings

    def _compile(self) -> jsonschema_rs.Validator:
        """Return the schema's validator, or raise InputError if the schema is invalid."""
        try:
            return _validator(self.document)
        except ValueError as error:
            path = "".join(f".{step}" for step in getattr(error, "instance_path", ()))
            cause = one_line(getattr(error, "message", str(error)), 200)
            raise InputError(
                f"{self.where} is not a valid JSON Schema at ${path}: {cause}"
            ) from None

    def _check_patterns(self) -> None:
        """Raise InputError if one of the schema's patterns cannot be compiled."""
        for pattern in (part["pattern"] for part in self.parts() if "pattern" in part):
            try:
                Pattern(None, pattern)
            except regex.error:
                cause = f"evalkit cannot compile the pattern {one_line(repr(pattern), 200)}"
                raise InputError(f"{self.where} is not a valid JSON Schema: {cause}") from None

    def _check_references(self, resource: Resource[Any], resolver: Any) -> None:
        """Check every `$ref` and `$dynamicRef` in a schema and in its subschemas."""
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(resource.contents, dict) and keyword in resource.contents:
                self._check_reference(resource.contents[keyword], resolver)
        for inner in resource.subresources():
            self._check_references(inner, resolver.in_subresource(inner))

    def _check_reference(self, reference: str, resolver: Any) -> None:
        """Raise InputError if a reference is circular, or does not resolve inside the schema."""
        seen = set()
        try:
            found = resolver.lookup(reference)
            while isinstance(found.contents, dict) and "$ref" in found.contents:
                if id(found.contents) in seen:
                    raise InputError(
                        f"{self.where}: the reference {reference!r} leads back to itself"
                    )
                seen.add(id(found.contents))
                found = found.resolver.lookup(found.contents["$ref"])
        except Unresolvable:
            raise InputError(
                f"{self.where}: the reference {reference!r} is not inside the schema, "
                "and evalkit fetches nothing: copy it into $defs"
            ) from None


@dataclass(frozen=True)
class Property:
    """A property of the answer: its dotted path, its schema, and whether it is required."""

    path: str
    part: dict[str, Any]  # its own schema
    required: bool  # and so is every object around it
    declared: Any  # `part` before its reference is resolved


def properties_of(schema: Schema, label_path: str) -> Iterator[Property]:
    """Yield the schema's properties, depth first.

    References can make a schema huge or recursive, so the number and depth of expanded objects are
    limited. Those that contain the label are always expanded.
    """
    listed = count(1)

    def walk(
        part: dict[str, Any], path: list[str], required: bool, around: list[Any]
    ) -> Iterator[Property]:
        """Yield an object's properties. `around` has those of each object that encloses it."""
        members = part.get("properties", {})
        around = [*around, members]
        for name, inner in members.items():
            found = Property(
                ".".join([*path, name]),
                schema.resolved(inner),
                required and name in part.get("required", ()),
                inner,
            )
            yield found
            contains_itself = any(found.part.get("properties") is outer for outer in around)
            has_room = next(listed) < _MAX_EXPANDED_PROPERTIES and len(around) < _MAX_PROPERTY_DEPTH
            if label_path.startswith(f"{found.path}.") or (has_room and not contains_itself):
                yield from walk(found.part, [*path, name], found.required, around)

    return walk(schema.resolved(schema.document), [], True, [])
