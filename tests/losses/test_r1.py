"""R1 from ordinary convolutions, against autograd's own double backward."""

import pytest
import torch
from dispatching import Convolutions
from torch._subclasses.fake_tensor import FakeTensorMode

import uffc_fast as uf
from support import DEVICE, TOY, error
from uffc_fast.losses import adversarial
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.training.config import resolve
from uffc_fast.training.memory.tally import Tally
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.networks import Networks

LAYERS = 6


def stock(critic, image):
    with uf.use_backend("reference"):
        return critic(image)[0]


def penalise(logits_of, critic, image, autocast=None, scale=1.0):
    """The penalty, and its gradient as one vector."""
    real = image.detach().requires_grad_()
    with torch.autocast(image.device.type, autocast, enabled=autocast is not None):
        logits = logits_of(critic, real)
    penalty = adversarial.r1(logits, real)
    grads = torch.autograd.grad(penalty * scale, list(critic.parameters()), materialize_grads=True)
    return penalty.detach(), torch.cat([grad.flatten() for grad in grads]) / scale


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (3, 3, 37, 50), (1, 3, 16, 23)])
def test_the_gradient_is_autograds(shape):
    critic, image = Discriminator(4).to(DEVICE).double(), torch.rand(shape).to(DEVICE).double()
    for parameter in critic.parameters():  # BatchNorm's ones and zeros would hide a missing term
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    ours = penalise(Discriminator.logits_for_r1, critic, image)
    theirs = penalise(stock, critic, image)
    assert error(ours[0], theirs[0]) < 1e-12
    assert error(ours[1], theirs[1]) < 1e-12


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 4.0)])
def test_half_precision_is_as_exact_as_autograds(dtype, scale):
    critic, image = Discriminator(4).to(DEVICE), torch.rand(2, 3, 32, 40).to(DEVICE)
    ours = penalise(Discriminator.logits_for_r1, critic, image, dtype, scale)[1]
    theirs = penalise(stock, critic, image, dtype, scale)[1]
    exact = penalise(stock, critic.double(), image.double())[1]
    assert ours.dtype == torch.float32
    assert error(ours, exact) < 1.1 * error(theirs, exact)


def test_the_first_pass_computes_no_gradient_of_a_weight():
    real = torch.rand(1, 3, 32, 32, requires_grad=True)
    with Convolutions() as seen:
        penalty = adversarial.r1(Discriminator(2).logits_for_r1(real), real)
        assert seen.weight_gradients == 0
        penalty.backward()
    # Each layer's transposed twin has one, and so has each layer that comes before a BatchNorm.
    assert seen.weight_gradients == 2 * LAYERS - 1


def test_no_filter_in_a_steps_penalty_is_larger_than_the_discriminators():
    config = resolve.from_scratch(resolve.requested("tiny", None, TOY))
    critic, image = Discriminator(2), torch.rand(1, 3, 64, 64)
    task = Inpainting(config, image.device, Networks(uf.create_model("tiny"), critic))
    with Convolutions() as ours:
        task.r1_backward(image, scale=1.0)
    with Convolutions() as theirs:
        penalise(stock, critic, image)
    assert ours.sides == {4}
    assert max(theirs.sides) == 33


@pytest.mark.parametrize(("size", "batch"), [(2048, 1), (1024, 4)])
def test_it_takes_no_more_memory_than_autograds(size, batch):
    def peak(logits_of):
        with Tally() as tally:
            penalise(logits_of, critic, image, torch.bfloat16)
        return tally.peak

    critic, mode = Discriminator(), FakeTensorMode()
    state = {key: mode.from_tensor(tensor) for key, tensor in critic.state_dict().items()}
    with mode:
        critic.load_state_dict(state, assign=True)
        image = torch.empty(batch, 3, size, size)
        assert peak(Discriminator.logits_for_r1) <= peak(stock)
