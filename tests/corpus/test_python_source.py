import pytest

from corpus.python_source import Module
from corpus.repository import File, SourceError

CODE = '''
raise SystemExit("this must not run")
Size = Literal["S", "L"]

class Item(BaseModel):
    count: int = Field(description="How many")

def ask(task):
    prompt = "Answer this: " + task
    return [{"role": "user", "content": prompt}, {"role": "system", "content": "Be brief."}]

@tool()
def order(self, size: Size, items: List[Item], note: Optional[str] = None):
    """Places an order.

    Args:
        size: Of the box.

    Returns:
        note: Not an argument.
    """

@tool(name="look-up", description="Looks.")
async def look(where: dict[str, Any] | None, ctx: Context): ...

@odd()
def unknown(what: Callable[[], int]): ...
'''
MODULE = Module(File("shop.py", CODE.encode()))


def test_prompts_are_read_without_running_the_code():
    assert MODULE.assigned("prompt") == "Answer this: "
    assert MODULE.entry("content", role="system") == "Be brief."


def test_tools_come_from_signatures_docstrings_and_decorators():
    order, look = (tool["function"] for tool in MODULE.tools("tool"))
    item = {"count": {"description": "How many", "type": "integer"}}
    assert order == {
        "name": "order",
        "description": "Places an order.",
        "parameters": {
            "properties": {
                "size": {"description": "Of the box.", "enum": ["S", "L"], "type": "string"},
                "items": {
                    "items": {"properties": item, "required": ["count"], "type": "object"},
                    "type": "array",
                },
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            },
            "required": ["size", "items"],
            "type": "object",
        },
    }
    assert (look["name"], look["description"]) == ("look-up", "Looks.")
    assert look["parameters"]["properties"] == {"where": {"anyOf": [{"type": "object"}, {"type": "null"}]}}


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: MODULE.assigned("absent"), "does not define absent"),
        (lambda: MODULE.entry("content", role="tool"), "has no dictionary with content"),
        (lambda: MODULE.tools("absent"), "has no function under @absent"),
        (lambda: MODULE.tools("odd"), "has a type with no schema: Callable"),
    ],
)
def test_what_cannot_be_read_is_named(read, cause):
    with pytest.raises(SourceError, match=f"shop.py {cause}"):
        read()
