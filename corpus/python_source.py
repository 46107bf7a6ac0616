"""Reads prompts and tool schemas out of a source's Python code, which is parsed and never run."""

import ast
import re
from typing import Any

from corpus.answers import Tool
from corpus.repository import File, SourceError

Schema = dict[str, Any]

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
# A framework fills these in, so a model never sees them.
_INJECTED = ("self", "ctx")


class Module:
    """The code of one or more files. Names are looked up in all of them."""

    def __init__(self, *files: File) -> None:
        self._paths = ", ".join(file.path for file in files)
        self._nodes = [node for file in files for node in ast.walk(ast.parse(file.text(), file.path))]

    def assigned(self, name: str) -> str:
        """The first string in what is first assigned to `name`, such as the "a" of `"a" + b`."""
        return _first_string(self._definition(name), f"{name} in {self._paths}")

    def entry(self, key: str, **others: str) -> str:
        """The string at `key` in the first dictionary that is written out with the `others`."""
        for node in self._nodes:
            if isinstance(node, ast.Dict):
                entries = dict(zip(map(_literal, node.keys), node.values, strict=True))
                if key in entries and all(_literal(entries.get(name)) == others[name] for name in others):
                    return _first_string(entries[key], f"{key} in {self._paths}")
        raise SourceError(f"{self._paths} has no dictionary with {key} and {others}")

    def tools(self, decorator: str) -> list[Tool]:
        """One for each function under `@decorator(...)`, which may give a name and a description."""
        tools = [
            self._tool(node, {each.arg: _literal(each.value) for each in call.keywords})
            for node in self._nodes
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            for call in node.decorator_list
            if isinstance(call, ast.Call) and ast.unparse(call.func) == decorator
        ]
        if not tools:
            raise SourceError(f"{self._paths} has no function under @{decorator}")
        return tools

    def model_as_tool(self, name: str) -> Tool:
        """The tool by which a client asks for an instance of a pydantic model."""
        return _function(name, "", self._schema(ast.Name(name)))

    def _definition(self, name: str) -> ast.AST:
        for node in self._nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=found)]) if found == name:
                    return node.value
                case ast.ClassDef(name=found) if found == name:
                    return node
        raise SourceError(f"{self._paths} does not define {name}")

    def _tool(self, node: ast.FunctionDef | ast.AsyncFunctionDef, given: dict[str | None, Any]) -> Tool:
        summary, *sections = re.split(r"^(?=\w+:$)", ast.get_docstring(node) or "", flags=re.MULTILINE)
        arguments = "".join(section for section in sections if section.startswith("Args:"))
        notes = dict(re.findall(r"^ +(\w+): (.+)", arguments, re.MULTILINE))
        visible = [each for each in node.args.args if each.arg not in _INJECTED]
        properties = {each.arg: self._described(each.annotation, notes.get(each.arg)) for each in visible}
        required = list(properties)[: len(properties) - len(node.args.defaults)]
        description = given.get("description", summary.strip())
        return _function(given.get("name", node.name), description, _object(properties, required))

    def _described(self, annotation: ast.AST | None, description: str | None) -> Schema:
        return ({"description": description} if description else {}) | self._schema(annotation)

    def _schema(self, node: ast.AST | None) -> Schema:
        match node:
            case ast.Name(id=name) | ast.Subscript(value=ast.Name(id=name)) if name in _TYPES:
                return {"type": _TYPES[name]}
            case ast.Name(id=name):
                return self._schema(self._definition(name))
            case ast.Constant(value=None):
                return {"type": "null"}
            case ast.BinOp(left=left, right=right):
                return {"anyOf": [self._schema(left), self._schema(right)]}
            case ast.Subscript(value=ast.Name(id="Optional"), slice=inner):
                return {"anyOf": [self._schema(inner), {"type": "null"}]}
            case ast.Subscript(value=ast.Name(id="list" | "List"), slice=item):
                return {"items": self._schema(item), "type": "array"}
            case ast.Subscript(value=ast.Name(id="Literal"), slice=values):
                return {"enum": _strings(values), "type": "string"}
            case ast.ClassDef(body=body):
                fields = {ast.unparse(each.target): each for each in body if isinstance(each, ast.AnnAssign)}
                properties = {
                    name: self._described(each.annotation, _keyword(each.value, "description"))
                    for name, each in fields.items()
                }
                return _object(properties, list(properties))
        raise SourceError(f"{self._paths} has a type with no schema: {node and ast.unparse(node)}")


def _function(name: str, description: str, parameters: Schema) -> Tool:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _object(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {"properties": properties, "required": required, "type": "object"}


def _literal(node: ast.AST | None) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _keyword(call: ast.AST | None, name: str) -> Any:
    keywords = call.keywords if isinstance(call, ast.Call) else []
    return next((_literal(each.value) for each in keywords if each.arg == name), None)


def _strings(node: ast.AST) -> list[str]:
    return [value for value in map(_literal, ast.walk(node)) if isinstance(value, str)]


def _first_string(node: ast.AST, what: str) -> str:
    for string in _strings(node):
        return string
    raise SourceError(f"{what} is not a string")
