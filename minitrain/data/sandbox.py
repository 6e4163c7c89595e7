"""Run a chat template as `transformers` does, but for a limited time."""

import json
import time
from datetime import datetime
from typing import Any, NoReturn

import jinja2.meta
import jinja2.sandbox
from jinja2 import nodes

from minitrain.errors import DataError

SECONDS = 5
LARGEST_PRODUCT = 1 << 20


class Refused(DataError):
    """The template does not take these messages. It may take others."""


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """One template. `reads` holds the names of the variables that it asks for."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, source: str, variables: dict[str, str], filters: dict[str, Any]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters |= filters | {"tojson": _to_json, "check_time": _check_time}
        # One moment for all renderings, which are compared with each other.
        self.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        try:
            tree = self.parse(source)
            self.reads = jinja2.meta.find_undeclared_variables(tree)
            # Only loops and recursion can go on for long, so each of their turns checks the time.
            for node in list(tree.find_all((nodes.For, nodes.Macro))):
                check = nodes.Filter(nodes.Const(None), "check_time", [], [], None, None)
                node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))  # type: ignore
            self._template = self.from_string(tree, globals=variables)
        except jinja2.TemplateSyntaxError as error:
            raise DataError(
                f"The chat template is broken in line {error.lineno}: {error}"
            ) from None
        except (RecursionError, SyntaxError):  # the limits of Python's own compiler
            raise DataError("The chat template is nested too deeply.") from None

    def run(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables, _deadline=time.thread_time() + SECONDS)
        except DataError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise Refused(f"the chat template refused the conversation: {error}") from None

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, str | list | tuple) else abs(x) for x in (left, right)]
        repeats = isinstance(left, str | list | tuple) or isinstance(right, str | list | tuple)
        if (repeats or operator == "**") and sizes[0] * sizes[1] > LARGEST_PRODUCT:
            raise DataError(f"the chat template makes too large a value with {operator}.")
        return super().call_binop(context, operator, left, right)


@jinja2.pass_context
def _check_time(context: Any, _: None) -> None:
    if time.thread_time() > context["_deadline"]:
        raise DataError(
            f"the chat template ran for more than {SECONDS} seconds on one conversation. "
            "Look for a loop in it that does not end."
        )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
