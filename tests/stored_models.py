"""What the files of format-1 name, or were made from. Like those files, they never change."""

import torch
from torch import nn

import excite


class Listed(nn.Module):
    """Its gates sit inside lists, and so are hosted from further up."""

    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))

    def forward(self, x):
        x = self.act(self.stem(x))
        y = self.norms[0](self.convs[0](x)).relu()
        return x + self.norms[1](self.convs[1](y))


class Contrast(excite.ChannelGate):
    statistics = ("mean", "max")

    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def formula(self, mean, peak):
        return (self.weight * (peak - mean)).sigmoid()


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.mix(x.mean((2, 3), keepdim=True)).sigmoid()


class Scaling(Factors):
    def forward(self, x):
        return x * self.mix(x.mean((2, 3), keepdim=True)).sigmoid()


class Handwritten(nn.Module):
    """With a gate of each sort that `fuse` recognises."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4)
        self.scaling, self.factors = Scaling(), Factors()

    def forward(self, x):
        x = self.scaling(self.norm(self.conv(x)))
        return self.factors(x) * x


def small():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())


def study_of_small(run, out):
    example = torch.ones(1, 3, 8, 8)
    return excite.compare(
        small, run, ["none", "se:reduction=2"], example=example, groups=[0, 0, 1, 2], out=out, settings={"rate": 0.1}
    )
