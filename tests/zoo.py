"""Real architectures with few blocks and small inputs, and the number of SE sites that each should get."""

import torch
import torch.nn.functional as F
from parity import shake
from torch import nn

from excite.layers import Attention


class Signal(nn.Module):
    """A hand-written 1-D network: functional activations, a list of blocks, and a residual in the root."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(2, 8, 5, padding=2)
        self.convs = nn.ModuleList(nn.Conv1d(8, 8, 3, padding=1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(4))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = F.relu(self.stem(x))
        for i in (0, 2):
            y = F.relu(self.norms[i](self.convs[i](x)))
            x = F.relu(x + self.norms[i + 1](self.convs[i + 1](y)))
        return self.head(x.mean(2))


def _vision(name, *args, **options):
    def build():
        from torchvision import models

        found = models
        for part in name.split("."):
            found = getattr(found, part)
        return found(*(arg(models) if callable(arg) else arg for arg in args), **options)

    return build


def _timm(name, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=5, **options)

    return build


def _vgg():
    from torchvision.models import vgg

    model = vgg.VGG(vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True), init_weights=False)
    model.avgpool, model.classifier = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 5)
    return model


def _convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    model = ConvNeXt([CNBlockConfig(16, 32, 2), CNBlockConfig(32, None, 1)], 0.1, layer_scale=1.0, num_classes=5)
    for module in model.modules():  # its own start leaves the branches too small for a gate without a bias to show
        if isinstance(module, nn.Linear):
            module.reset_parameters()
    return model


def _r3d():
    from torchvision.models.video import resnet

    return resnet.VideoResNet(resnet.BasicBlock, [resnet.Conv3DSimple] * 4, [1] * 4, resnet.BasicStem, 5)


def _smp():
    import segmentation_models_pytorch as smp

    return smp.Unet("resnet18", encoder_weights=None, decoder_channels=(32, 16, 16, 8, 8))


def _monai(units):
    def build():
        from monai.networks.nets import UNet

        return UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=units)

    return build


IMAGE = (2, 3, 64, 64)
ZOO = {
    "resnet": (_vision("ResNet", lambda m: m.resnet.BasicBlock, [2, 1, 1, 1]), IMAGE, 5),
    "resnext": (_vision("ResNet", lambda m: m.resnet.Bottleneck, [1] * 4, groups=8, width_per_group=4), IMAGE, 4),
    "vgg": (_vgg, IMAGE, 3),
    "googlenet": (_vision("googlenet", init_weights=False, aux_logits=False), IMAGE, 9),
    "inception": (_vision("inception_v3", init_weights=False, aux_logits=False), (2, 3, 107, 107), 11),
    "shufflenet": (_vision("ShuffleNetV2", [2, 2, 1], [24, 48, 96, 192, 64]), IMAGE, 5),
    "mobilenet": (_vision("mobilenet_v2", width_mult=0.35), IMAGE, 17),
    "densenet": (_vision("DenseNet", 8, (2, 2, 2, 2), 16), IMAGE, 4),
    "convnext": (_convnext, IMAGE, 3),
    "r3d": (_r3d, (2, 3, 4, 32, 32), 4),
    "timm resnet": (_timm("resnet14t"), IMAGE, 4),
    "repvgg": (_timm("repvgg_a0"), IMAGE, 22),
    "smp unet": (_smp, IMAGE, 18),
    "monai unet": (_monai(0), (2, 1, 16, 16, 16), 4),
    "monai resunet": (_monai(2), (2, 1, 16, 16, 16), 4),
    "signal": (Signal, (2, 2, 50), 2),
}


def warmed(model, x):
    """With norms that pass the signal on at unit scale, as a trained network's do. In eval mode."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            nn.init.uniform_(norm.weight, 0.8, 1.2)
            nn.init.uniform_(norm.bias, 0.1, 0.5)
    torch.optim.swa_utils.update_bn([torch.randn(8, *x.shape[1:])], model)
    return model.eval()


def build(name):
    make, shape, _ = ZOO[name]
    torch.manual_seed(0)
    x = torch.randn(shape)
    return warmed(make(), x), x


def watch_input(conv, note, monkeypatch):
    """Call `note` on a convolution's input. A hook would make Excite take another route."""
    convolve = F.conv2d

    def watched(x, weight, *args):
        if weight is conv.weight:
            note(x)
        return convolve(x, weight, *args)

    monkeypatch.setattr(F, "conv2d", watched)


def shake_gates(model, scale=0.3):
    for module in model.modules():
        if isinstance(module, Attention) and module.site is not None:
            shake(module, scale)
    return model
