"""What every staged model promises, as checks that each family's tests call."""

import torch

from tests.models.helpers import images_for


def check_stages(model):
    """Samples may leave between stages, which share no weights and leave their inputs alone."""
    images = images_for(model, batch=model.num_exits + 1)
    with torch.no_grad():
        expected = model(images)
        features = (images,)
        for index, stage in enumerate(model.stages):
            features = tuple(feature[1:] for feature in features)
            inputs, before = features, [feature.clone() for feature in features]
            pooled = stage.head.pool(stage.body(features)[1])
            features, logits = stage(features)
            assert isinstance(features, tuple)
            assert all(map(torch.equal, inputs, before))
            torch.testing.assert_close(logits, expected[index, index + 1 :], rtol=1e-3, atol=1e-4)
            torch.testing.assert_close(stage.head.linear(pooled), logits)
    assert features == ()
    owned = sum(len(list(stage.parameters())) for stage in model.stages)
    assert owned == len(list(model.parameters()))


def check_traced(model, trace):
    """Each stage, traced alone on three samples, gives the same on five."""
    features = (images_for(model, batch=5),)
    with torch.no_grad():
        for stage in model.stages:
            traced = trace(stage, tuple(feature[:3].clone() for feature in features))
            expected = stage(features)
            torch.testing.assert_close(traced(features), expected, rtol=1e-3, atol=1e-4)
            features = expected[0]


def with_fx(stage, _):
    return torch.fx.symbolic_trace(stage)


def with_export(stage, features):
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in features),)
    return torch.export.export(stage, (features,), dynamic_shapes=shapes).module()
