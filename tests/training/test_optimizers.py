"""The contract of every optimizer, and AdamW beside torch's own."""

from typing import get_args

import pytest
import torch

from dp_sweeps.spec import InputError, as_input_error
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.run import OptimizerName, OptimizerSpec
from dp_sweeps.training.optimizers import optimizer_for

GRADIENTS = torch.randn(200, 50, generator=torch.Generator().manual_seed(0)) + 3


def stepped(optimizer, updates):
    for update in updates:
        optimizer.step(GRADIENTS[update - 1].clone(), 0.01, update)
    with optimizer.averaged():
        return optimizer.values.clone()


@pytest.mark.parametrize("name", get_args(OptimizerName))
def test_its_state_is_all_that_it_remembers(name):
    settings = OptimizerSpec(name=name)
    first = optimizer_for(torch.zeros(50), settings)
    halfway = stepped(first, [1, 2, 3])
    assert (halfway < 0).all()
    resumed = optimizer_for(first.values.clone(), settings)
    for key, tensor in first.state.items():
        resumed.state[key].copy_(tensor)
    assert torch.equal(stepped(resumed, [4, 5, 6]), stepped(first, [4, 5, 6]))
    assert first.settings.bytes_per_param * 50 == sum(tensor.nbytes for tensor in first.state.values())

    first.reset()
    first.values.zero_()
    assert torch.equal(stepped(first, [1, 2, 3]), halfway)


def test_adamw_is_torchs_and_its_result_is_a_late_average():
    ours = optimizer_for(torch.ones(50), OptimizerSpec(name="adamw", weight_decay=0.5))
    weights, path = torch.ones(50, requires_grad=True), []
    theirs = torch.optim.AdamW([weights], lr=0.01, betas=(0.8, 0.999), weight_decay=0.5)
    for weights.grad in GRADIENTS:
        theirs.step()
        path.append(weights.detach().clone())
    average = stepped(ours, range(1, 201))
    torch.testing.assert_close(ours.values, path[-1])
    # Update t counts as t(t + 1)…(t + 8), which is about t⁹.
    shares = (torch.arange(1, 201, dtype=torch.float64)[:, None] + torch.arange(9)).prod(1)
    torch.testing.assert_close(average, (shares / shares.sum()).float() @ torch.stack(path))
    assert (average - ours.values).abs().min() > 0.01


def test_a_setting_changes_what_a_name_stands_for():
    changed = overridden({"optimizer": "AdamW"}, {"optimizer.average": "0"})["optimizer"]
    settings = OptimizerSpec.model_validate(changed)
    assert (settings.betas, settings.average, settings.label) == ((0.8, 0.999), 0, "adamw average=0.0")
    assert OptimizerSpec.model_validate(settings.model_dump(mode="json")) == settings
    assert overridden({"model": "1x4"}, {"model.pretrained": "a", "optimizer.average": "0.1"}) == {
        "model": {"pretrained": "a"},
        "optimizer": {"name": "adam", "average": "0.1"},
    }
    for wrong, cause in [({"name": "adam", "weight_decay": 0.1}, "Use adamw"), ("sgd", "'adamw'")]:
        with pytest.raises(InputError, match=cause), as_input_error("optimizer"):
            OptimizerSpec.model_validate(wrong)
