"""A copy of a method in which calls and adds go through a `Flow`, and all else is as its author wrote it.

    out = self.bn(out)            out = flow.call(self.bn, out)
    out += x                      out = flow.add(out, x, True)
    return out.flatten(1)         return flow.call(flow.value(out).flatten, 1)

A variable or a result may then be a `Pending` in place of a tensor. Two rules keep that from ever showing:

- Only the last reader of a value gets it as it is. Any other gets `flow.value(...)`, which is the written tensor.
- Whatever could change a tensor, a module or the mode of autograd comes after `flow.settle()`, which writes them all.

Reading an attribute, an operator such as `*`, and stepping through a `for` are taken to change nothing.
"""

import ast
import copy
import inspect
from collections import Counter
from types import CodeType, FunctionType
from typing import Any

from . import source

_FLOW = "_excite_flow"
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, *_COMPREHENSIONS)
# With these a method could see a pending map, or the statistics that a pending norm has yet to update.
_TELLING = {"locals", "vars", "eval", "exec", "running_mean", "running_var", "num_batches_tracked"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Names = frozenset[str]

_copies: dict[FunctionType, tuple[CodeType, Any]] = {}  # each method's code, and the copy made from that


def rewritten(method: Any) -> FunctionType | None:
    """It takes `(self, flow, ...)`. None for a method that cannot be copied, or has no input to follow."""
    if type(method) is not FunctionType:
        return None
    code, copied = _copies.get(method, (None, None))
    if code is not method.__code__:  # a notebook that reloads a class swaps the code of its methods
        code = method.__code__
        has_input = code.co_argcount - len(method.__defaults__ or ()) >= 2
        is_fit = has_input and not code.co_flags & _SUSPENDS and _TELLING.isdisjoint(code.co_names)
        copied = source.changed(method, _rewrite) if is_fit else None
        _copies[method] = code, copied
    return copied


def _rewrite(tree: ast.FunctionDef) -> None:
    parameters = tree.args.posonlyargs or tree.args.args
    x = [*tree.args.posonlyargs, *tree.args.args][1].arg
    parameters.insert(1, ast.arg(_FLOW))
    rewriter = _Rewriter(tree, x)
    tree.body = rewriter.block(tree.body, frozenset())[0]
    if x not in rewriter.deferring:
        tree.body.insert(0, ast.copy_location(_assign(x, _flow("value", _load(x))), tree.body[0]))


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _flow(method: str, *args: ast.expr, keywords: Any = ()) -> ast.expr:
    return ast.Call(ast.Attribute(_load(_FLOW), method, ast.Load()), list(args), list(keywords))


def _names_in(node: ast.AST) -> list[str]:
    """Each use of a variable. `gate(x) * x` is one use of x, and so is `f(x) if c else g(x)`."""
    if scaling := _scaling(node):
        return [*_names_in(scaling[0]), scaling[1].id]
    if isinstance(node, ast.IfExp):
        either = Counter(_names_in(node.body)) | Counter(_names_in(node.orelse))
        return [*_names_in(node.test), *either.elements()]
    own = [node.id] if isinstance(node, ast.Name) else []
    return own + [name for child in ast.iter_child_nodes(node) for name in _names_in(child)]


def _scaling(node: ast.AST) -> tuple[ast.expr, ast.Name, bool] | None:
    """For `self.gate(x) * x` and `x * self.gate(x)`: the gate, x, and whether the gate comes first."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for call, x in ((node.left, node.right), (node.right, node.left)):
            match call, x:
                case ast.Call(func=ast.Attribute() as gate, args=[ast.Name(id=read)], keywords=[]), ast.Name(id=name):
                    return (gate, x, call is node.left) if read == name else None  # type: ignore[return-value]
    return None


def _target_of(statement: ast.AST) -> str | None:
    """The one variable that `name = ...`, `name: type = ...` or `name += ...` sets."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name), op=ast.Add()):
            return name
        case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
            return name
    return None


class _Rewriter(ast.NodeTransformer):
    """`deferring` are the variables that may hold a pending map. Visiting a node gives one that never is such."""

    def __init__(self, tree: ast.FunctionDef, x: str) -> None:
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        # Nested functions may run at any time, so their variables hold only tensors.
        shared = {name for node in nodes if isinstance(node, _SCOPES) for name in _names_in(node)}
        shared.update(*(node.names for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)))
        self.deferring = {x, *filter(None, map(_target_of, nodes))} - shared
        self._all = frozenset(self.deferring)
        self._last: set[str] = set()  # the variables that the current statement is the last to read, and reads once
        self._follows = True  # whether calls and adds go through the flow here

    def block(self, statements: list[ast.stmt], live: Names) -> tuple[list[ast.stmt], Names]:
        """`live` are the variables that may be read after the block. Returns those that may be from its start."""
        result: list[ast.stmt] = []
        for statement in reversed(statements):
            new, live = self._statement(statement, live)
            result[:0] = [ast.copy_location(each, statement) for each in new]
        return result, live

    def _statement(self, node: Any, live: Names) -> tuple[list[ast.stmt], Names]:
        if isinstance(node, ast.If | ast.For):
            return self._branching(node, live)
        if isinstance(node, ast.Break | ast.Continue):
            return [node], self._all
        target, value = _target_of(node), getattr(node, "value", None)
        if isinstance(node, ast.Return | ast.Expr) or target in self.deferring:
            reads = _names_in(node if isinstance(node, ast.AugAssign) else value) if value else []
            live = frozenset() if isinstance(node, ast.Return) else live - {target}
            self._last = {name for name, count in Counter(reads).items() if count == 1} - live
            return [self._simple(node, target) if value else node], live.union(reads)
        # A context or a handler inside a `with` or a `try` could fall between a call and its pending work.
        live, self._last, self._follows = live.union(_names_in(node)), set(), not hasattr(node, "body")
        self._follows &= not isinstance(node, ast.Match)
        new, self._follows = self.visit(node), True
        jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        return [ast.Expr(_flow("settle")), *(new if isinstance(new, list) else [new])], self._all if jumps else live

    def _simple(self, node: Any, target: Any) -> ast.stmt:
        if isinstance(node, ast.AugAssign):
            return _assign(target, _flow("add", self.lazy(_load(target)), self.lazy(node.value), ast.Constant(True)))
        node.value = self.visit(node.value) if isinstance(node, ast.Expr) else self.lazy(node.value)
        return node

    def _branching(self, node: ast.If | ast.For, live: Names) -> tuple[list[ast.stmt], Names]:
        node.orelse, other = self.block(node.orelse, live)
        if isinstance(node, ast.For):  # its body may be followed by itself
            live = other | self.block(copy.deepcopy(node.body), other)[1]
        node.body, inner = self.block(node.body, live)
        self._last = set()
        if isinstance(node, ast.If):
            reads, node.test = _names_in(node.test), self.visit(node.test)
        else:
            reads, node.iter, node.target = _names_in(node.iter), self.visit(node.iter), self.visit(node.target)
        return [node], (inner | other).union(reads)

    def lazy(self, node: ast.expr) -> ast.expr:
        """An expression that may give a pending map."""
        return ast.copy_location(self._deferred(node) or self.visit(node), node)

    def _deferred(self, node: ast.expr) -> ast.expr | None:
        """None for an expression that can only give a tensor."""
        match node if self._follows else None:
            case ast.Name(id=name) if name in self._last:
                return node
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return ast.IfExp(self.visit(test), self.lazy(body), self.lazy(orelse))
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return _flow("add", self.lazy(left), self.lazy(right))
            case ast.BinOp() if scaling := _scaling(node):
                gate, scaled, is_first = scaling
                return _flow("scale", self.visit(gate), self.lazy(scaled), ast.Constant(is_first))
            case ast.Call(func=ast.Attribute(value=x, attr="relu" | "relu_" as name), args=[], keywords=[]):
                return _flow("call_method", self.lazy(x), ast.Constant(name))
            case ast.Call(func=function, args=[x, *rest], keywords=keywords) if not isinstance(x, ast.Starred):
                args = self.visit(function), self.lazy(x), *map(self.visit, rest)
                return _flow("call", *args, keywords=map(self.visit, keywords))
        return None

    def visit(self, node: Any) -> Any:
        if isinstance(node, _COMPREHENSIONS):  # whose calls the flow does not see
            return ast.copy_location(ast.BoolOp(ast.Or(), [_flow("settle"), node]), node)
        if isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.Name):
            is_read = node.id in self.deferring and isinstance(node.ctx, ast.Load)
            return ast.copy_location(_flow("value", node), node) if is_read else node
        if isinstance(node, ast.expr) and (deferred := self._deferred(node)):
            return ast.copy_location(_flow("value", deferred), node)
        node = self.generic_visit(node)
        if isinstance(node, ast.Call) and self._follows:
            node.func = _flow("settled", node.func)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and node.target.id in self.deferring:
            return [ast.copy_location(_assign(node.target.id, self.visit(_load(node.target.id))), node), node]
        return node
