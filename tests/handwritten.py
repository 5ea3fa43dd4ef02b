"""SE, CBAM and ECA in the styles that people write them, and modules that only look like them."""

import torch
import torch.nn.functional as F
from torch import nn


class SE(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.pool, self.is_on = nn.AdaptiveAvgPool2d(1), True
        self.mlp = nn.Sequential(nn.Linear(channels, 4), nn.ReLU(True), nn.Linear(4, channels), nn.Sigmoid())

    def forward(self, x):
        if not self.is_on:
            return x / 2
        samples, channels, _, _ = x.size()
        return x * self.mlp(self.pool(x).view(samples, channels)).view(samples, channels, 1, 1).expand_as(x)


def swish(z):
    return z * torch.sigmoid(z)


class ConvSE(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.down, self.norm, self.up = nn.Conv2d(channels, 3, 1), nn.BatchNorm2d(3), nn.Conv2d(3, channels, 1)

    def forward(self, x):
        z = self.up(swish(self.norm(self.down(F.avg_pool2d(x, x.size()[2:])))))
        return torch.mul(F.relu6(z + 3.0) / 6.0, x)


class FlatSE(nn.Module):
    """For any number of spatial axes."""

    def __init__(self, channels):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(channels, 2), nn.Dropout(0.0), nn.Linear(2, channels)

    def forward(self, x):
        z = self.last(self.drop(self.first(x.reshape(*x.shape[:2], -1).mean(dim=2)).relu())).sigmoid()
        return z[(..., *[None] * (x.dim() - 2))] * x


class TwoStepSE(SE):
    def forward(self, x):
        return x * self.mlp(x.mean(3).mean(2)).unsqueeze(2).unsqueeze(3)


class ECA(nn.Module):
    def __init__(self, channels=None):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def forward(self, x):
        z = F.adaptive_avg_pool2d(x, 1).squeeze(-1).transpose(-1, -2)
        return x * torch.sigmoid(self.conv(z).transpose(-1, -2).unsqueeze(-1)).expand_as(x)


class Factors(nn.Module):
    """CBAM's channel half, for its caller to multiply by."""

    def __init__(self, channels):
        super().__init__()
        self.pools = ["mean", "max"]
        self.mlp = nn.Sequential(nn.Conv2d(channels, 4, 1, bias=False), nn.ReLU(), nn.Conv2d(4, channels, 1))

    def forward(self, x):
        total = 0
        for pool in self.pools:
            total += self.mlp(F.adaptive_avg_pool2d(x, 1) if pool == "mean" else F.max_pool2d(x, x.shape[2:]))
        return total.sigmoid()


class PixelFactors(nn.Module):
    def __init__(self, channels=None):
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 3, padding=1)

    def forward(self, x):
        peak, _ = torch.max(x, dim=1, keepdim=True)
        return torch.sigmoid(self.conv(torch.cat([peak, x.mean(1).unsqueeze(1)], dim=1)))


class CBAM(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.channel, self.spatial = Factors(channels), PixelFactors()

    def forward(self, x):
        x = self.channel(x) * x
        return self.spatial(x) * x


GATES = {SE: "se", ConvSE: "se", FlatSE: "se", TwoStepSE: "se", ECA: "eca", CBAM: "cbam"}


def factors(gate, pooled):
    return gate.mlp(pooled.flatten(1))[:, :, None, None]


class Keeping(SE):
    def forward(self, x):
        self.last = factors(self, self.pool(x))
        return x * self.last


SEEN = []


class Logging(SE):
    def forward(self, x):
        SEEN.append(len(x))
        return super().forward(x)


class Clamping(SE):
    def forward(self, x):
        return x * factors(self, self.pool(x.clamp(-20, 20)))


class Cornered(SE):
    def forward(self, x):
        return x * factors(self, F.avg_pool2d(x, (x.size(2), x.size(3) - 1), 999))


class Detaching(SE):
    def forward(self, x):
        return x * factors(self, self.pool(x).detach())


class Unlearning(SE):
    def forward(self, x):
        with torch.no_grad():
            pooled = self.pool(x)
        return x * factors(self, pooled)


class Adding(SE):
    def forward(self, x):
        return x + super().forward(x)


class Deciding(SE):
    def forward(self, x):
        pooled = self.pool(x)
        return x * factors(self, pooled if pooled.mean() < 3 else -pooled)


class Dropping(SE):
    def forward(self, x):
        return x * F.dropout(factors(self, self.pool(x)), 0.5, self.training)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class OwnGradient(SE):
    def forward(self, x):
        return x * Rounding.apply(factors(self, self.pool(x)))


LOOKALIKES = [Keeping, Logging, Clamping, Cornered, Detaching, Unlearning, Adding, Deciding, Dropping, OwnGradient]
