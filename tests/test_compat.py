"""What Excite takes each of PyTorch's private interfaces to mean, and the layout of its own packages."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import excite
from excite import _compat

SOURCE = Path(excite.__file__).parent
X = torch.ones(2, requires_grad=True)


class Asking(nn.Module):
    def __init__(self, question):
        super().__init__()
        self.question, self.answers = question, []

    def forward(self, x):
        self.question(x) and self.answers.append(True)
        return x * 2


def within(context):
    def run(module):
        with context():
            module(X)

    return run


class Passing(_compat.ThreadMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


QUESTIONS = {
    "is_transformed": lambda module: torch.func.vmap(module)(X),
    "has_function_mode": within(lambda: torch.device("cpu")),
    "count_dispatch_modes": within(lambda: Passing().active()),
    "is_any_autocast_enabled": within(lambda: torch.autocast("cpu")),
    "has_forward_gradients": within(forward_ad.dual_level),
    "has_saved_tensor_hooks": lambda module: checkpoint(module, X, use_reentrant=False),
    "is_under_compiler": lambda module: torch.compile(module, backend="eager")(X),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_is_answered_yes_just_where_it_should_be(name):
    assert not _compat.broken
    module = Asking(lambda x: getattr(_compat, name)())
    module(X)
    assert not module.answers
    QUESTIONS[name](module)
    assert module.answers


def test_tracing_and_batched_gradients():
    class Telling(nn.Module):
        def forward(self, x):
            return x + 2 * _compat.is_called_as_usual(nn.Module)

    assert Telling()(X)[0] == 3
    assert torch.fx.symbolic_trace(Telling())(X)[0] == 1
    torch.func.vmap(module := Asking(lambda x: not _compat.has_storage(x)))(X)
    assert module.answers
    assert _compat.has_storage(X)


def test_each_kind_of_hook_is_in_a_known_table(monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    for number, kind in enumerate(["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]):
        getattr(module := nn.ReLU(), f"register_{kind}")(print)
        assert vars(module)[_compat.HOOKS[number]]
        with getattr(nn.modules.module, f"register_module_{kind}")(print):
            assert _compat.GLOBAL_HOOKS[number]
    (x := X.detach().requires_grad_()).register_hook(print), x.register_post_accumulate_grad_hook(print)
    assert len(_compat.tensor_hooks(x)) == 2


def test_storages_saved_inputs_and_operators():
    x, weight = torch.ones(1, 1, 2), torch.ones(1, 1, 1, requires_grad=True)
    before, view = _compat.count_owners(storage := x.untyped_storage()), x[0]
    assert _compat.count_owners(storage) == before + len(view)
    y = torch.conv1d(x, weight)
    assert _compat.is_input_saved_plainly(y.grad_fn)
    _compat.drop_saved_input(y.grad_fn, lambda _: 3 * x)
    assert _compat.gradients(y, (weight,), torch.ones_like(y))[0] == 6
    aten = torch.ops.aten
    assert _compat.name_of(aten.add.Tensor) == "add"
    assert _compat.composite_of(aten.add.Tensor) is None
    assert _compat.composite_of(aten.square.default)(2 * x).sum() == 8
    assert _compat.decompositions[aten.silu.default](0 * x).sum() == 0


@pytest.mark.parametrize("change", ["del torch._C._has_storage", "torch._C._is_any_autocast_enabled = lambda new: 0"])
def test_a_torch_that_breaks_one_gives_plain_pytorch_and_one_warning(change, python):
    code = f"""
import warnings, torch
from torch import nn
{change}
import excite
model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU()), torch.randn(2, 3, 4, 4)
expected = model(x)
with warnings.catch_warnings(record=True, action="always") as caught:
    excite.attach(model, "se", x, sites="2")
    excite.fuse(model, x)
    torch.testing.assert_close(y := model(x), expected)
    y.sum().backward()
print(*[warning.message for warning in caught], sep="\\n")
"""
    (line,) = python(code).splitlines()
    assert re.search(r"plain PyTorch.*has changed torch\._C\._", line)


def test_no_other_file_uses_a_private_name_of_torch():
    private = re.compile(r"torch(\.\w+)*\._(?!_|foreach)(?!BatchNorm|NormBase|ConvNd)\w+")
    assert [path.name for path in SOURCE.rglob("*.py") if private.search(path.read_text())] == ["_compat.py"]


def test_no_import_cycle_among_files_or_packages():
    names = {path: path.relative_to(SOURCE).with_suffix("").parts for path in SOURCE.rglob("*.py")}
    files, packages = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    for path, name in names.items():
        for node in ast.parse(path.read_text()).body:
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
                module = (*name[: -node.level], *(node.module.split(".") if node.module else ()))
                choices = (*module, alias.name), (*module, alias.name, "__init__"), module, (*module, "__init__")
                target = next(choice for choice in choices if choice in names.values())
                files.add(name, target)
                if name[0] != target[0]:
                    packages.add(name[0], target[0])
    files.prepare()
    order = list(packages.static_order())
    assert order.index("kernels") < order.index("tapes") < order.index("ops") < order.index("surgery")
