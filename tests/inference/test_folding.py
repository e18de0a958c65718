"""Models that a careless fold or a change of layout would break."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import gcdm_fast as gf
from gcdm_fast.inference import inference_copy
from gcdm_fast.inference.runtimes import Runtimes
from tests.inference.custom_models import conv, one_stage, random_norm
from tests.models.helpers import images_for
from tests.ops.helpers import assert_close

norm = partial(random_norm, 4)


def hooked_norm():
    layer = norm()
    layer.register_forward_hook(lambda _, __, output: 3 * output)
    return layer


def flattening(x, a, n):
    y = n(a(x))
    return y.view(len(y), -1).view_as(y)


AWKWARD = {
    "one convolution twice": lambda: (
        lambda x, a, n, m: n(a(x)) * m(a(-x)),
        conv(),
        norm(),
        norm(),
    ),
    "one norm twice": lambda: (lambda x, a, b, n: n(a(x)) * n(b(x)), conv(), conv(), norm()),
    "a result read twice": lambda: (lambda x, a, n: n(y := a(x)) * y, conv(), norm()),
    "a hook": lambda: (lambda x, a, n: n(a(x)), conv(), hooked_norm()),
    "a parametrisation": lambda: (
        lambda x, a, n: functional.silu(n(a(x))),
        nn.utils.parametrizations.spectral_norm(conv()),
        norm(),
    ),
    "a view": lambda: (flattening, conv(), norm()),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models_keep_their_logits(name):
    torch.manual_seed(0)
    model = one_stage(*AWKWARD[name]())
    images = images_for(model, 5)
    channels_last = images.contiguous(memory_format=torch.channels_last)
    for runtime in ("auto", "torch"):
        assert_close(Runtimes(model, runtime).logits(channels_last), model(images), tolerance=1e-4)


def test_what_can_be_folded_is_even_beside_what_cannot(tmp_path):
    model = one_stage(
        lambda x, a, b, n, m: n(a(x)) * m(b(x)), conv(), conv(), norm(), hooked_norm()
    )
    folded = inference_copy(model)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in folded.modules()) == 1
    with pytest.raises(ValueError, match="cannot be saved"):
        gf.save_model(folded, tmp_path / "folded.safetensors")
