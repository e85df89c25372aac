"""The models of examples/alexnet.toml and examples/mlp.toml, under the same parameter names."""

from collections import OrderedDict

from torch import nn

ALEXNET_IMAGE, ALEXNET_CLASSES = (3, 227, 227), 1000
MLP_IMAGE, MLP_CLASSES = (1, 28, 28), 10


def alexnet(dropout: float = 0.5) -> nn.Sequential:
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 96, 11, stride=4, padding=1),
        relu1=nn.ReLU(inplace=True),
        norm1=nn.LocalResponseNorm(5),
        pool1=nn.MaxPool2d(3, 2, ceil_mode=True),
        conv2=nn.Conv2d(96, 256, 5, padding=2),
        relu2=nn.ReLU(inplace=True),
        norm2=nn.LocalResponseNorm(5),
        pool2=nn.MaxPool2d(3, 2, ceil_mode=True),
        conv3=nn.Conv2d(256, 384, 3, padding=1),
        relu3=nn.ReLU(inplace=True),
        conv4=nn.Conv2d(384, 384, 3, padding=1),
        relu4=nn.ReLU(inplace=True),
        conv5=nn.Conv2d(384, 256, 3, padding=1),
        relu5=nn.ReLU(inplace=True),
        pool5=nn.MaxPool2d(3, 2, ceil_mode=True),
        flatten=nn.Flatten(),
        fc6=nn.Linear(9216, 4096),
        relu6=nn.ReLU(inplace=True),
        drop6=nn.Dropout(dropout),
        fc7=nn.Linear(4096, 4096),
        relu7=nn.ReLU(inplace=True),
        drop7=nn.Dropout(dropout),
        fc8=nn.Linear(4096, ALEXNET_CLASSES),
    )
    for layer in layers.values():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layers)


def mlp() -> nn.Sequential:
    layers = OrderedDict(
        flatten=nn.Flatten(),
        hidden1=nn.Linear(784, 256),
        relu1=nn.ReLU(inplace=True),
        hidden2=nn.Linear(256, 128),
        relu2=nn.ReLU(inplace=True),
        score=nn.Linear(128, MLP_CLASSES),
    )
    return nn.Sequential(layers)
