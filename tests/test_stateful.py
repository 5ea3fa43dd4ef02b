"""Random things that users do, to a changed model and to an untouched twin, must never tell the two apart.

A fused model's twin is the library's own. An attached model's twin has the same gates, written in plain PyTorch in
`twins.py`. `EXCITE_STATEFUL_MINUTES=30 pytest -s tests/test_stateful.py` goes on with new seeds for that long.
"""

import contextlib
import copy
import io
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import twins
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from parity import assert_near
from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import excite

WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d)
ACTIVATIONS = (nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Hardswish, nn.Hardsigmoid, nn.Identity)
picks = st.integers(0, 9999)


def scale_output(module, args, y):
    return y * torch.linspace(0.7, 1.1, len(y), dtype=y.dtype).view(-1, *[1] * (y.ndim - 1))  # needs the batch first


def scale_input(module, args):
    return args[0] * 0.9, *args[1:]


def scale_gradients(module, grads, _=None):
    return tuple(grad if grad is None else grad * 1.1 for grad in grads)


HOOKS = {
    "forward_hook": scale_output,
    "forward_pre_hook": scale_input,
    "full_backward_hook": scale_gradients,
    "full_backward_pre_hook": scale_gradients,
}


class Adapted(nn.Module):
    """A wrapper that, like PEFT's, lends out the attributes of what it wraps."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args) * 0.8

    def __getattr__(self, name):
        inner = self.__dict__["_modules"]["inner"] if "_modules" in self.__dict__ else None
        return inner if name == "inner" else getattr(inner, name)


class ShiftedConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x + 0.1)


class ShiftedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0.1)


class ShiftedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 0.1


SUBCLASSES = {kind.__base__: kind for kind in (ShiftedConv, ShiftedLinear, ShiftedNorm)}


class Squashed(nn.Module):
    def forward(self, x):
        return x.tanh() + 0.1 * x


class Twins(RuleBasedStateMachine):
    examples = steps = refusals = 0

    @initialize(name=st.sampled_from(sorted(twins.MODELS)), number=picks)
    def build(self, name, number):
        Twins.examples += 1
        torch.manual_seed(number)
        self.name, self.models, self.handles, self.globals = name, twins.build(name), [], contextlib.ExitStack()
        self.form, self.dtype, self.shape = torch.contiguous_format, torch.float64, (3, 8, 6, 6)
        self.has_grad, self.reentrant = True, None

    def teardown(self):
        if hasattr(self, "globals"):
            self.globals.close()

    def places(self, pick, test=lambda module: True):
        """The same place in both models, as (parent, name, module): one whose module passes the test, if any does."""
        modules = self.models[1].named_modules()
        paths = [path for path, m in modules if path and "parametrizations" not in path and test(m)]
        for model in self.models if paths else ():
            parent, _, name = sorted(paths)[pick % len(paths)].rpartition(".")
            yield model.get_submodule(parent), name, model.get_submodule(parent)._modules[name]

    def both(self, pick, test=lambda module: True):
        return [module for _, _, module in self.places(pick, test)]

    @rule(pick=st.none() | picks, is_training=st.booleans())
    def mode(self, pick, is_training):
        for module in self.models if pick is None else self.both(pick):
            module.train(is_training)

    @rule(pick=picks, kind=st.sampled_from(sorted(HOOKS)))
    def hook(self, pick, kind):
        self.handles += [getattr(module, f"register_{kind}")(HOOKS[kind]) for module in self.both(pick, is_called)]

    @rule(kind=st.sampled_from(sorted(HOOKS)), kinds=st.sampled_from([WEIGHTED, ACTIVATIONS]))
    def global_hook(self, kind, kinds):
        def hook(module, *arguments):
            return HOOKS[kind](module, *arguments) if type(module) in kinds else None

        self.globals.enter_context(getattr(registry, f"register_module_{kind}")(hook))

    @rule()
    def unhook(self):
        self.globals.close()
        while self.handles:
            self.handles.pop().remove()

    @rule(pick=picks, name=st.sampled_from(["weight", "bias"]), is_kept=st.booleans())
    def pruning(self, pick, name, is_kept):
        for module in self.both(pick, lambda module: has_own(module, name)):
            mask = torch.arange(getattr(module, name).numel()).view_as(getattr(module, name)) % 4 != 1
            prune.custom_from_mask(module, name, mask)
            if not is_kept:
                prune.remove(module, name)

    @rule(pick=picks, how=st.sampled_from(["parametrization", "removed", "weight_norm", "spectral_norm"]))
    def reparametrise(self, pick, how):
        def fits(module):
            return has_own(module, "weight") and ("norm" not in how or module.weight.flatten(0).abs().min() > 0)

        for module in self.both(pick, fits):
            torch.manual_seed(pick)
            if "norm" in how:
                getattr(nn.utils, how)(module, dim=0)
            else:
                parametrize.register_parametrization(module, "weight", Squashed())
                if how == "removed":
                    parametrize.remove_parametrizations(module, "weight")

    @rule(pick=picks)
    def wrap(self, pick):
        for parent, name, module in list(self.places(pick, lambda m: is_called(m) and type(m) is not Adapted)):
            parent._modules[name] = Adapted(module)

    @rule(pick=picks)
    def subclass(self, pick):
        for module in self.both(pick, lambda module: type(module) in SUBCLASSES):
            module.__class__ = SUBCLASSES[type(module)]

    @rule(pick=picks)
    def patch_forward(self, pick):
        for module in self.both(pick, lambda module: type(module) in ACTIVATIONS):
            module.forward = torch.sin

    @rule(pick=picks, kind=st.sampled_from([*ACTIVATIONS, Squashed, nn.GELU, nn.ReLU6, nn.LeakyReLU, nn.Softmax2d]))
    def replace_activation(self, pick, kind):
        places = list(self.places(pick, lambda module: type(module) in ACTIVATIONS))
        for parent, name, _ in places:
            setattr(parent, name, kind())

    @rule(pick=picks, how=st.sampled_from(["new", "bare", "untracked", "cumulative", "group", "instance", "gone"]))
    def replace_norm(self, pick, how):
        for parent, name, norm in list(self.places(pick, lambda module: type(module) is nn.BatchNorm2d)):
            options = {"affine": how != "bare", "track_running_stats": how != "untracked", "eps": 0.01}
            new = nn.BatchNorm2d(norm.num_features, momentum=None if how == "cumulative" else 0.3, **options)
            new = {"group": nn.GroupNorm(1, norm.num_features), "gone": nn.Identity()}.get(how, new)
            new = nn.InstanceNorm2d(norm.num_features) if how == "instance" else new
            setattr(parent, name, new.to(self.dtype))

    @rule(pick=picks)
    def new_layer_with_a_bias(self, pick):
        for parent, name, old in list(self.places(pick, lambda module: type(module) in WEIGHTED[:3])):
            torch.manual_seed(pick)
            if type(old) is nn.Linear:
                new = nn.Linear(old.in_features, old.out_features)
            else:
                geometry = old.kernel_size, old.stride, old.padding, old.dilation, old.groups
                new = type(old)(old.in_channels, old.out_channels, *geometry)
            setattr(parent, name, new.to(self.dtype))

    @rule(name=st.sampled_from(["is_read_twice", "is_on", "add_maxpool"]))
    def flip_attribute(self, name):
        for module in self.both(0, lambda module: name in vars(module)):
            setattr(module, name, not getattr(module, name))

    @rule(pick=picks, is_trained=st.booleans())
    def freeze(self, pick, is_trained):
        for module in self.both(pick):
            module.requires_grad_(is_trained)

    @rule(pick=picks, how=st.sampled_from(["in place", "storage", "parameter"]))
    def new_weight(self, pick, how):
        for module in self.both(pick, lambda module: has_own(module, "weight")):
            value = module.weight.detach() * -0.9
            if how == "parameter":
                module.weight = nn.Parameter(value)
            else:
                module.weight.data = value if how == "storage" else module.weight.data.copy_(value)

    @rule(form=st.sampled_from([torch.contiguous_format, torch.channels_last]), of_model=st.booleans())
    def layout(self, form, of_model):
        self.form = form
        for model in self.models if of_model else ():
            model.to(memory_format=form)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def precision(self, dtype):
        self.dtype = dtype
        for model in self.models:
            model.to(dtype)

    @rule(shape=st.sampled_from([(3, 8, 6, 6), (4, 8, 5, 7), (4, 8, 48, 48)]), has_grad=st.booleans())
    def inputs(self, shape, has_grad):  # on the largest, GCT's output is written again in the backward pass
        self.shape, self.has_grad = shape, has_grad

    @rule(reentrant=st.sampled_from([None, False, True]))
    def checkpointing(self, reentrant):
        self.reentrant = reentrant

    @rule(how=st.sampled_from([copy.deepcopy, copy.copy, torch.save]))
    def copies(self, how):
        try:
            twin = copied(self.models[1], how)
        except RuntimeError:  # PyTorch copies no weight that a hook has computed, and pickles no parametrization
            return
        self.models = copied(self.models[0], how), twin

    @rule()
    def threads(self):
        """Steps on two threads, while a third changes another model."""
        x = self.draw()
        with ThreadPoolExecutor(3) as pool:
            other = pool.submit(excite.attach, nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()), "se", x.float(), sites="1")
            self.compare(*pool.map(self.step, self.models, [x, x]))
            other.result()

    @invariant()
    def agree(self):
        Twins.steps += 1
        for _ in range(2):  # the second call takes the short cuts that the first has set up
            x = self.draw()
            try:
                wanted = self.step(self.models[1], x)
            except (RuntimeError, ValueError):  # such as a backward hook on a map that the block then adds to in place
                Twins.refusals += 1
                self.unhook()
                self.models = [model.to(self.dtype) for model in twins.build(self.name)]
                return
            self.compare(self.step(self.models[0], x), wanted)

    def draw(self):
        x = torch.randn(self.shape, dtype=self.dtype) + torch.randn(*self.shape[:2], 1, 1, dtype=self.dtype)
        return x.contiguous(memory_format=self.form)

    def step(self, model, x):
        model.zero_grad()
        x = x.clone().requires_grad_(self.has_grad)
        with torch.set_grad_enabled(self.has_grad):
            is_direct = self.reentrant is None or not self.has_grad
            y = model(x) if is_direct else checkpoint(model, x, use_reentrant=self.reentrant, preserve_rng_state=False)
            if self.has_grad:
                y.sin().mean((2, 3)).sum().backward()
        grads = {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
        return {"output": y, "gradient of the input": x.grad, **grads, **dict(model.named_buffers())}

    def compare(self, found, wanted):
        assert found.keys() == wanted.keys()
        for name, value in wanted.items():
            assert (found[name] is None) == (value is None), name
            # In float32, rounding flips a ReLU or a maximum now and then, which moves a gradient by far more.
            if value is not None and (self.dtype is torch.float64 or not name.startswith("gradient")):
                assert_near(found[name], value, 1e-7 if self.dtype is torch.float64 else 2e-3, name)
        if self.dtype is torch.float32:  # so that its rounding is not taken for a fault later, in float64
            for name, buffer in self.models[0].named_buffers():
                buffer.data.copy_(wanted[name])


def is_called(module):
    return not isinstance(module, nn.ModuleList)


def has_own(module, name):
    is_weighted = isinstance(module, WEIGHTED) and not parametrize.is_parametrized(module)
    return is_weighted and module._parameters.get(name) is not None


def copied(model, how):
    if how is not torch.save:
        return how(model)
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:Full backward hook is firing")
def test_no_action_tells_a_changed_model_from_its_twin(monkeypatch):
    monkeypatch.setattr(registry, "_global_is_full_backward_hook", None)  # which removing a global hook leaves set
    minutes, start = float(os.environ.get("EXCITE_STATEFUL_MINUTES", 0)), time.monotonic()
    choices = settings(max_examples=60, stateful_step_count=12, phases=[Phase.generate], derandomize=False)
    for number in itertools.count():
        excite.tapes.replay._recordings.clear()  # or their limit would end the recording of tapes
        run_state_machine_as_test(seed(number)(Twins), settings=choices)
        print(f"seed {number}: {Twins.examples} examples, {Twins.steps} steps, {Twins.refusals} refused by PyTorch")
        if time.monotonic() - start >= 60 * minutes:
            break
    assert Twins.steps > 5 * max(Twins.examples, Twins.refusals)
