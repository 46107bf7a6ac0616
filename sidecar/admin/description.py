"""Keeps the admin API's OpenAPI description and its behaviour in step."""

import ast
import copy
import functools
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from sidecar.admin import cluster_views, traffic_views, views

# A plain schema, since FastAPI would build a validator for a model again for every status of every route.
_PROBLEM = {"type": "object", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}


def problems(meanings: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """A route's errors, for its OpenAPI description."""
    content = {"application/json": {"schema": _PROBLEM}}
    return {status: {"content": content, "description": meaning} for status, meaning in meanings.items()}


def describe(app: FastAPI, policies: list[str], *, needs_token: bool) -> dict[str, Any]:
    """With what a reload can change: the policies on offer, and whether there is a token."""
    description = copy.deepcopy(app.openapi())
    for view, meanings in _field_meanings().items():
        for field, schema in description["components"]["schemas"].get(view, {}).get("properties", {}).items():
            if field in meanings:
                schema["description"] = meanings[field]
    switch = description["paths"]["/api/v1/policy"]["post"]["requestBody"]["content"]["application/json"]
    schema = description["components"]["schemas"][switch["schema"]["$ref"].rpartition("/")[2]]
    schema["properties"]["name"]["enum"] = policies
    if not needs_token:
        for operations in description["paths"].values():
            for operation in operations.values():
                operation.pop("security", None)
    return description


@functools.cache
def _field_meanings() -> dict[str, dict[str, str]]:
    """By view and field. pydantic's own reader parses a whole file for each use of a view, at each start."""
    meanings: dict[str, dict[str, str]] = {}
    for module in (views, cluster_views, traffic_views):
        for view in ast.parse(inspect.getsource(module)).body:
            if isinstance(view, ast.ClassDef):
                fields = meanings[view.name] = {}
                for base in view.bases:
                    fields |= meanings.get(ast.unparse(base), {})
                fields.update(_own_docstrings(view))
    return meanings


def _own_docstrings(view: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for pair in itertools.pairwise(view.body):
        match pair:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                yield field, inspect.cleandoc(text)


async def say_what_is_allowed(request: Request, error: HTTPException) -> Response:
    """A 405. Starlette's own `Allow` lists only the first route that fits the path."""
    paths, headers = request.app.openapi()["paths"], dict(error.headers or {})
    fitting = [each for each in paths if re.fullmatch(re.sub(r"\{\w+\}", ".+", each), request.scope["path"])]
    if fitting:
        headers["Allow"] = ", ".join(paths[max(fitting, key=len)]).upper()
    return JSONResponse({"detail": error.detail}, 405, headers)
