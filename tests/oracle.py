"""The formulas in float64, written without any of Excite's code. They only read a layer's parameters."""

import torch
import torch.nn.functional as F

import excite

ACTIVATIONS = {"relu": F.relu, "silu": F.silu, "gelu": F.gelu, "hardswish": F.hardswish}
SQUASHES = {"sigmoid": torch.sigmoid, "hardsigmoid": F.hardsigmoid}


def space(x):
    return tuple(range(2, x.ndim))


def spread(gate, x):
    return gate.reshape(*gate.shape, *[1] * (x.ndim - gate.ndim))


def convolve(x, weight, **options):
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, weight, **options)


def batch_norm(norm, x):
    if (norm.training and x.numel() > x.size(1)) or norm.running_mean is None:
        variance, mean = torch.var_mean(x, (0, *space(x)), correction=0)
    else:
        variance, mean = norm.running_var, norm.running_mean
    x = (x - spread(mean[None], x)) / spread(torch.sqrt(variance + norm.eps)[None], x)
    return x if norm.weight is None else x * spread(norm.weight[None], x) + spread(norm.bias[None], x)


def channel_gate(layer, x, pools, options):
    total = 0
    for pool in pools:
        pooled = x.mean(space(x)) if pool == "mean" else x.amax(space(x))
        hidden = ACTIVATIONS[options.get("activation", "relu")](layer.fc1(pooled))
        total = total + layer.fc2(hidden)
    return spread(gain(options) * SQUASHES[options.get("gate", "sigmoid")](total), x)


def spatial_gate(layer, x, options):
    pooled = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
    logits = convolve(pooled, layer.conv.weight, padding=options.get("kernel_size", 7) // 2)
    return gain(options) * torch.sigmoid(batch_norm(layer.bn, logits) if options.get("norm", True) else logits)


def gain(options):
    return 2 if options.get("start") == "identity" else 1


def se(layer, x, options):
    return x * channel_gate(layer, x, [options.get("squeeze", "mean")], options)


def cbam(layer, x, options):
    pools = {"both": ["mean", "max"], "mean": ["mean"], "max": ["max"]}[options.get("pool", "both")]

    def channel(x):
        return 1 if options.get("only") == "spatial" else channel_gate(layer.channel, x, pools, options)

    def spatial(x):
        return 1 if options.get("only") == "channel" else spatial_gate(layer.spatial, x, options)

    order = options.get("order", "channel_first")
    if order == "parallel":
        return x * channel(x) * spatial(x)
    first, second = (channel, spatial) if order == "channel_first" else (spatial, channel)
    x = x * first(x)
    return x * second(x)


def gct(layer, x, options):
    if options.get("norm", "l2") == "l2":
        e = layer.alpha * torch.sqrt((x**2).sum(space(x)) + 1e-5)
        n = layer.gamma / torch.sqrt((e**2).mean(1, keepdim=True) + 1e-5)
    else:
        e = layer.alpha * x.abs().sum(space(x))
        n = layer.gamma / (e.abs().mean(1, keepdim=True) + 1e-5)
    return x * spread(1 + torch.tanh(e * n + layer.beta), x)


def eca(layer, x, options):
    taps = layer.conv.weight.flatten()
    windows = F.pad(x.mean(space(x)), [len(taps) // 2] * 2).unfold(1, len(taps), 1)
    return x * spread(gain(options) * torch.sigmoid(windows @ taps), x)


def sk(layer, x, options):
    extra, is_identity = layer.branches, options.get("start") == "identity"
    branches = []
    for conv, size in zip([layer.conv, *extra.convs], options.get("kernel_sizes", (3, 5)), strict=True):
        dilation = max(1, size // 2) if options.get("dilated", True) else 1
        groups = x.size(1) // conv.weight.size(1)
        geometry = {"stride": options.get("stride", 1), "padding": size // 2, "dilation": dilation, "groups": groups}
        branches.append(convolve(x, conv.weight, **geometry))
    branches[0] = batch_norm(layer.bn, branches[0])
    if not is_identity:
        branches = [
            branches[0].relu(),
            *(batch_norm(n, u).relu() for n, u in zip(extra.norms, branches[1:], strict=True)),
        ]
    z = batch_norm(extra.bn, extra.reduce(sum(branches).mean(space(x)))).relu()
    weights = torch.stack([z @ part.T for part in extra.select.weight.chunk(len(branches))]).softmax(0)
    y = sum(spread(a, u) * u for a, u in zip(weights, branches, strict=True))
    return (len(branches) * y).relu() if is_identity else y


FORMULAS = {excite.SE: se, excite.CBAM: cbam, excite.GCT: gct, excite.SKConv: sk, excite.ECA: eca}
