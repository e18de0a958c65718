"""Random models, image layouts, batches and threads through the native runtime."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gcdm_fast.exits import ExitRule
from gcdm_fast.inference import Outcomes
from gcdm_fast.ops import decide
from tests.inference.helpers import each_instruction_set, native
from tests.models.helpers import FAMILIES, images_for, small_model
from tests.ops.helpers import assert_close
from tests.strategies import examples, laid_out, layouts
from tests.threads import using_threads

MODELS = st.builds(
    small_model,
    st.sampled_from(FAMILIES),
    image_size=st.tuples(st.integers(9, 24), st.integers(9, 24)),
    in_channels=st.integers(1, 5),
    channels=st.integers(2, 9),
    growth=st.integers(4, 7),
    head_channels=st.integers(1, 40),
    num_classes=st.integers(2, 40) | st.just(4000),
)


@each_instruction_set
@examples
@given(model=MODELS, batch=st.integers(1, 30), threads=st.integers(1, 3), data=st.data())
def test_logits_and_early_exit(kernels, model, batch, threads, data):
    images = images_for(model, batch)
    images = laid_out(images, data.draw(layouts(images.shape), label="layout"))
    runtime = native(model, kernels)
    with using_threads(threads):
        logits = runtime.logits(images)
    assert_close(logits, model.double()(images.double()), tolerance=1e-4)

    outcomes = Outcomes.from_logits(logits, torch.zeros(batch))
    thresholds = outcomes.confidence[:-1].mean(axis=1).tolist()
    with using_threads(threads):
        answers = runtime.run(images, thresholds, ExitRule())
        *_, last_step = runtime.steps(images, thresholds, ExitRule())
    assert all(map(torch.equal, answers, last_step))
    at_exit = answers.exit, torch.arange(batch)
    assert_close(answers.uncertainty, decide(logits.double()).uncertainty[at_exit])
    # Within rounding of a threshold, a sample may leave or stay.
    earliest, latest = (outcomes.exits(np.add(thresholds, shift)) for shift in (-1e-4, 1e-4))
    assert (earliest <= answers.exit.numpy()).all()
    assert (answers.exit.numpy() <= latest).all()
