"""Well-known classifiers with exits attached. Their weights are random."""

import timm
import torch
from torchvision.models import get_model

import gcdm_fast as gf

EXITS = {
    "torchvision/resnet18": ["layer1", "layer2", "layer3"],
    "torchvision/resnet50": ["layer1", "layer2", "layer3"],
    "torchvision/mobilenet_v2": ["features.3", "features.6", "features.13"],
    "torchvision/mobilenet_v3_large": ["features.3", "features.6", "features.12"],
    "torchvision/efficientnet_b0": ["features.2", "features.3", "features.5"],
    "torchvision/regnet_y_800mf": [f"trunk_output.block{index}" for index in (1, 2, 3)],
    "torchvision/convnext_tiny": ["features.1", "features.3", "features.5"],
    "timm/deit_tiny_patch16_224": ["blocks.2", "blocks.5", "blocks.8"],
    "torchvision/swin_t": ["features.1", "features.3", "features.5"],
    # The kernels were not tuned to these.
    "torchvision/densenet121": [f"features.transition{index}" for index in (1, 2, 3)],
    "torchvision/shufflenet_v2_x1_0": ["stage2", "stage3"],
    "timm/mobilevit_xs": ["stages.1", "stages.2", "stages.3"],
}


def backbone(name):
    torch.manual_seed(0)
    library, _, architecture = name.partition("/")
    network = timm.create_model(architecture) if library == "timm" else get_model(architecture)
    # With the statistics that they are made with, the features of some fade to nothing.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
    with torch.no_grad():
        network.train()(torch.randn(4, 3, 224, 224))
    return network.eval()


def with_exits(name, network):
    return gf.attach_exits(network, EXITS[name], image_size=224).eval()
