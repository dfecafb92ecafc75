import sys
from types import SimpleNamespace

import pytest
import torch

import uffc_fast as uf
from support import GPU
from uffc_fast.ops import auto, backends
from uffc_fast.ops.torch_primitives import TORCH

ARGS = (torch.randn(1, 4, 4, 2), torch.float32, 1.0, 1.0)


class Candidate:
    def __init__(self, cost, change=lambda x: x):
        self.cost, self.change, self.calls = cost, change, 0

    def spectrum(self, *args):
        self.calls += 1
        return self.change(TORCH.spectrum(*args))


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Timings are given, not measured: `torch` costs 1."""
    monkeypatch.setattr(auto, "_seconds", lambda call, _: getattr(call.func.__self__, "cost", 1))

    def make(training=True, **candidates):
        verdicts = auto.Verdicts(tmp_path / "verdicts.json")
        return auto.Auto(lambda: candidates, verdicts, training), verdicts

    return make


def explode(_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("candidate", "winner", "reason"),
    [
        (Candidate(0.5), "triton", "triton 500000 us"),
        (Candidate(1.5), "torch", "triton 1500000 us"),
        (Candidate(0.5, lambda x: x * 1.001), "torch", "triton disagreed"),
        (
            Candidate(0.5, lambda x: x.index_fill(1, torch.tensor(0), torch.nan)),
            "torch",
            "disagreed",
        ),
        (Candidate(0.5, explode), "torch", "triton failed: no C compiler"),
    ],
)
def test_a_kernel_must_agree_and_win(make, candidate, winner, reason):
    chooser, verdicts = make(triton=candidate)
    assert torch.equal(chooser.spectrum(*ARGS), TORCH.spectrum(*ARGS))
    ((found, why),) = verdicts.known.values()
    assert found == winner and reason in why
    before = candidate.calls
    chooser.spectrum(*ARGS)
    assert candidate.calls - before == (winner == "triton")


def test_a_verdict_outlives_the_process_and_a_damaged_one_is_redone(make):
    make(triton=Candidate(0.5), cuda=Candidate(0.2))[0].spectrum(*ARGS)
    triton, cuda = Candidate(0.1), Candidate(0.9)
    chooser, verdicts = make(triton=triton, cuda=cuda)
    chooser.spectrum(*ARGS)
    assert (triton.calls, cuda.calls) == (0, 1)
    verdicts.path.write_text("{")
    make(triton=triton, cuda=cuda)[0].spectrum(*ARGS)
    assert triton.calls == 2


def test_zeros_prove_nothing(make):
    chooser, verdicts = make(triton=Candidate(0.5))
    chooser.spectrum(torch.zeros(1, 4, 4, 2), *ARGS[1:])
    assert not verdicts.known


def test_one_off_inference_does_not_wait_for_a_verdict(make, monkeypatch):
    monkeypatch.setattr(auto, "PATIENCE", 3)
    candidate = Candidate(0.5)
    chooser, _ = make(training=False, triton=candidate)
    for _ in range(3):
        chooser.spectrum(*ARGS)
    assert candidate.calls == 0
    chooser.spectrum(*ARGS)
    assert candidate.calls == 2


def test_the_real_kernels_pass_their_trials(backend, tmp_path, monkeypatch):
    from support import DEVICE, small_model

    if not GPU:
        monkeypatch.setattr(auto, "_seconds", lambda *_: 1)
    image, verdicts = torch.rand(1, 3, 24, 32, device=DEVICE), auto.Verdicts(tmp_path / "v.json")
    kernels = backends.primitives(backend, image, True)
    model = small_model(width=2).to(DEVICE).train()
    with backends.standing_in(auto.Auto(lambda: {backend: kernels}, verdicts, True)):
        model(image, image[:, :1].round()).square().sum().backward()
    assert len(verdicts.known) > 20
    assert not [kind for kind, (_, why) in verdicts.known.items() if not why.endswith(" us")]


def test_asking_for_what_cannot_run_is_an_error(monkeypatch):
    backends._load.cache_clear()
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "uffc_fast._cuda", None)
    for name, cause in [
        ("triton", "cannot be imported"),
        ("cuda", "not built"),
        ("fast", "unknown"),
    ]:
        with pytest.raises(uf.BackendError, match=cause), uf.use_backend(name):
            pass
    assert uf.UnbiasedFourierUnit(1)(torch.rand(1, 1, 4, 4)).isfinite().all()


@pytest.mark.parametrize(
    ("capability", "compiler", "cause"),
    [((7, 5), "/bin/cc", "sm_75"), ((8, 6), None, "C compiler")],
)
def test_obstacles_are_named(monkeypatch, capability, compiler, cause):
    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(knobs=knobs))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(backends.shutil, "which", lambda _: compiler)
    assert cause in backends.obstacle("triton", torch.device("cuda", 0))
