"""Classes that the pickles of format-1 name. Like those files, they never change."""

from torch import nn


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
