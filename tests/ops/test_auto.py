import logging
import sys
from types import SimpleNamespace

import pytest
import torch

import uffc_fast as uf
from support import DEVICE, GPU, small_model
from uffc_fast.ops import backends
from uffc_fast.ops.backends import auto, availability, trial
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.protocol import Epilogue, Geometry
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.ops.backends.torch.epilogue import pack_signs
from uffc_fast.ops.backends.verdicts import Verdicts
from uffc_fast.training.memory.tally import Tally

ARGS = (torch.randn(1, 4, 4, 2), torch.float32, 1.0, False)


class Candidate:
    def __init__(self, cost, delta=lambda x: x, favoured=False):
        self.cost, self.delta, self.favoured, self.calls = cost, delta, favoured, 0

    def has_kernel(self, call):
        return call.name == "spectrum"

    def is_favourite(self, call):
        return self.favoured

    def spectrum(self, *args):
        self.calls += 1
        return self.delta(TORCH.spectrum(*args))


def tuning():
    workload = auto.Workload()
    workload.tuning = True
    return workload


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Timings are given, not measured: `torch` costs 1."""
    monkeypatch.setattr(trial, "device_seconds", lambda call, _: getattr(call.args[0], "cost", 1))

    def make(workload=None, **candidates):
        verdicts = Verdicts(tmp_path / "verdicts.json")
        return auto.Auto(lambda: candidates, verdicts, workload or tuning()), verdicts

    return make


def explode(_):
    raise RuntimeError("no C compiler")


def one_nan(x):
    x.view(-1)[-1] = torch.nan
    return x


@pytest.mark.parametrize(
    ("candidate", "winner", "reason"),
    [
        (Candidate(0.5), "triton", "triton 500000 us"),
        (Candidate(1.5), "torch", "triton 1500000 us"),
        (Candidate(0.5, lambda x: x * 1.001), "torch", "triton disagreed"),
        (Candidate(0.5, one_nan), "torch", "disagreed"),
        (Candidate(0.5, lambda x: x / 0), "torch", "disagreed"),
        (Candidate(0.5, explode), "torch", "triton failed: no C compiler"),
    ],
)
def test_a_kernel_must_agree_and_win(make, monkeypatch, candidate, winner, reason):
    monkeypatch.setattr(trial, "_PIECE", 7)
    chooser, verdicts = make(triton=candidate)
    assert torch.equal(chooser.spectrum(*ARGS), TORCH.spectrum(*ARGS))
    ((found, why),) = verdicts.known.values()
    assert found == winner and reason in why
    before = candidate.calls
    chooser.spectrum(*ARGS)
    assert candidate.calls - before == (winner == "triton")


def test_a_wrong_kernel_is_reported_once_and_loudly(make, caplog):
    for _ in range(2):  # processes
        chooser, _ = make(triton=Candidate(0.5, lambda x: -x))
        for channels in (2, 2, 4):
            chooser.spectrum(torch.randn(1, 4, 4, channels), *ARGS[1:])
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and "WRONG RESULT from the triton" in record.message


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


def test_a_full_card_is_no_verdict_on_a_kernel(make):
    def full(_):
        raise RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR")

    chooser, verdicts = make(triton=Candidate(0.5, full))
    assert torch.equal(chooser.spectrum(*ARGS), TORCH.spectrum(*ARGS)) and not verdicts.known


def test_kernels_are_earned_by_work_and_not_by_waiting(make, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(auto, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def seconds_until_used():
        candidate, start = Candidate(0.5), clock.now
        chooser, _ = make(auto.Workload(), triton=candidate)
        for _ in range(2):  # two pictures, an hour apart
            chooser.spectrum(*ARGS)
            clock.now, start = clock.now + 3600, start + 3600
        while not candidate.calls:
            chooser.spectrum(*ARGS)
            clock.now += 0.5
        return clock.now - start

    assert seconds_until_used() == pytest.approx(auto.TRY_AFTER, abs=2)
    assert seconds_until_used() == pytest.approx(auto.LOAD_AFTER, abs=2)  # now it has a verdict


@pytest.mark.parametrize(("delta", "serves"), [(lambda x: x, True), (lambda x: -x, False)])
def test_the_favourite_of_the_counts_serves_until_there_is_a_verdict(make, delta, serves):
    favourite, faster = Candidate(0.8, delta, favoured=True), Candidate(0.5)
    workload = auto.Workload()
    workload.seconds = auto.FAVOURITES_AFTER
    chooser, verdicts = make(workload, other=faster, favourite=favourite)
    for _ in range(3):
        assert torch.equal(chooser.spectrum(*ARGS), TORCH.spectrum(*ARGS))
    assert (favourite.calls, faster.calls) == (1 + 3 * serves, 0) and not verdicts.known
    workload.seconds = auto.TRY_AFTER
    chooser.spectrum(*ARGS)
    assert workload.choices == 1 + serves
    assert faster.calls == 2 and [winner for winner, _ in verdicts.known.values()] == ["other"]


def test_comparing_takes_little_memory(monkeypatch):
    monkeypatch.setattr(trial, "_PIECE", 1 << 10)
    x = torch.randn(1 << 18).bfloat16()
    with Tally() as tally:
        assert trial._agrees(x, x, 0) and trial._proves_something([x])
    assert tally.peak < x.nbytes / 10


@pytest.fixture
def candidates(backend):
    return {k: v for k, v in availability.candidates(DEVICE).items() if k.startswith(backend)}


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.skipif(GPU, reason="the counts depend on the card")
@pytest.mark.parametrize(
    ("batch", "kernel", "stride", "favourite"),
    [(16, 3, 1, "winograd"), (16, 1, 1, "large"), (1, 7, 2, "library")],
)
def test_each_convolution_has_one_favourite(candidates, batch, kernel, stride, favourite):
    x = torch.empty(batch, 32, 32, 128, dtype=torch.bfloat16)
    call = Call.of(
        "convolve", x, torch.empty(256, 128, kernel, kernel), None, Geometry(stride=stride)
    )
    found = [name for name, c in candidates.items() if c.has_kernel(call) and c.is_favourite(call)]
    assert found == [f"triton-{favourite}"]


def test_what_stays_with_cudnn_is_not_tried(candidates, tmp_path):
    verdicts = Verdicts(tmp_path / "v.json")
    chooser = auto.Auto(lambda: candidates, verdicts, tuning())
    x, weight = torch.randn(1, 8, 8, 4, device=DEVICE), torch.randn(4, 4, 4, 4, device=DEVICE)
    chooser.convolve(x, weight, None, Geometry(transposed=True))
    assert not verdicts.known


def test_each_tiling_is_tried_and_only_the_winner_runs(candidates, backend, tmp_path, monkeypatch):
    """The large tiles are wrong here, and a larger image of the same kind would have taken them."""
    from uffc_fast.kernels.problem import Problem

    tiled = [candidates[f"{backend}-{tiling}"] for tiling in ("large", "small")]
    monkeypatch.setattr(trial, "device_seconds", lambda call, _: 1 if call.args[0] in tiled else 2)
    large = candidates[f"{backend}-large"]
    monkeypatch.setattr(large, "convolve", lambda *args: -TORCH.convolve(*args))
    verdicts = Verdicts(tmp_path / "v.json")
    chooser = auto.Auto(lambda: candidates, verdicts, tuning())
    x, weight = torch.randn(1, 8, 8, 4, device=DEVICE), torch.randn(4, 4, 3, 3, device=DEVICE)
    chooser.convolve(x, weight, None, Geometry())
    ((winner, why),) = verdicts.known.values()
    assert winner == f"{backend}-small" and f"{backend}-large disagreed" in why
    problem = candidates[winner]._problem(x, weight, Geometry())
    assert isinstance(problem, Problem) and problem.tiling == "small"


def test_the_real_kernels_pass_their_trials(candidates, tmp_path, monkeypatch):
    if not GPU:
        monkeypatch.setattr(trial, "device_seconds", lambda *_: 1)
    image, verdicts = torch.rand(1, 3, 24, 32, device=DEVICE), Verdicts(tmp_path / "v.json")
    model = small_model(width=2).to(DEVICE).train()
    with backends.substituted(auto.Auto(lambda: candidates, verdicts, tuning())):
        model(image, image[:, :1].round()).square().sum().backward()
    assert len(verdicts.known) > (20 if "triton" in candidates else 10)
    assert not [kind for kind, (_, why) in verdicts.known.items() if not why.endswith(" us")]


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_half_precision_calls_have_one_favourite_and_pass_their_trials(candidates, monkeypatch):
    if availability.capability(DEVICE) < 80:
        pytest.skip("there the products are the library's")
    monkeypatch.setattr(trial, "device_seconds", lambda *_: 1)
    x, other = torch.randn(2, 2, 5, 6, 16, device=DEVICE).bfloat16()
    tokens, dense = x.view(-1, 16), torch.randn(16, 16, device=DEVICE).bfloat16() / 4
    gain, signs = torch.rand(16, device=DEVICE), pack_signs(other.relu())
    pointwise = (dense[..., None, None], Geometry(), Epilogue())
    calls = [  # each with how many kernels are tried
        (Call.of("spectrum_and_range", x, x.dtype, 1.0), 2),
        (Call.of("linear", tokens, dense, dense[0], tokens), 2),
        (Call.of("linear_gelu", tokens, dense, dense[0], True), 2),
        (Call.of("linear_backward", tokens, dense.repeat(2, 1), tokens, [tokens]), 2),
        (Call.of("convolve_with_norm", x, *pointwise, gain, gain, 1e-5, other), 3),
        (Call.of("difference", x, other), 1),
        (Call.of("gate", x, signs, gain[0], other), 1),
    ]
    for call, count in calls:
        kernels = {name: c for name, c in candidates.items() if c.has_kernel(call)}
        assert len(kernels) == count and sum(c.is_favourite(call) for c in kernels.values()) == 1
        assert not trial.trial(call, kernels).faults, call.name


@pytest.mark.parametrize("spoilt", [False, True])
def test_sign_bits_must_be_those_of_the_kernels_own_result(
    candidates, backend, monkeypatch, spoilt
):
    """The library rounds before it adds, so near zero its signs differ from a fused kernel's."""
    monkeypatch.setattr(trial, "device_seconds", lambda *_: 1)
    x, addend = torch.randn(2, 1, 16, 16, 32, device=DEVICE).bfloat16()
    weight = torch.randn(32, 32, 1, 1, device=DEVICE).bfloat16()
    addend[:, 0] = -TORCH.convolve(x, weight, None, Geometry())[:, 0]
    call = Call.of("convolve_with_signs", x, weight, Geometry(), Epilogue(addend=addend, relu=True))
    kernels = candidates[f"{backend}-small"]
    out, signs = call.on(kernels)
    assert backend == "cuda" or not torch.equal(signs, call.on(TORCH)[1])
    signs[-1] ^= spoilt
    monkeypatch.setattr(kernels, "convolve_with_signs", lambda *_: (out, signs))
    assert bool(trial.trial(call, {backend: kernels}).faults) == spoilt


def test_a_t4_gets_every_kernel_that_suits_it(backend, monkeypatch):
    monkeypatch.setattr(availability, "capability", lambda _: 75)
    found = availability.candidates(DEVICE)

    def serving(name, *args):
        return {
            key for key, candidate in found.items() if candidate.has_kernel(Call.of(name, *args))
        }

    x, weight = torch.randn(1, 8, 8, 4), torch.randn(4, 4, 3, 3)
    assert serving("spectrum", x.half()) == {"triton"}
    assert serving("convolve", x, weight, None, Geometry()) == {"triton-library"}
    products = serving("convolve", x.half(), weight, None, Geometry()) - {"triton-library"}
    assert products == {key for key in found if key.startswith("cuda")}
    assert products or backend == "triton"


def test_asking_for_what_cannot_run_is_an_error(monkeypatch):
    availability.load.cache_clear()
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
    [((7, 0), "/bin/cc", "sm_70"), ((7, 5), None, "C compiler")],
)
def test_the_reason_is_named(monkeypatch, capability, compiler, cause):
    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(knobs=knobs))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(availability.shutil, "which", lambda _: compiler)
    assert cause in availability.why_unavailable("triton", torch.device("cuda", 0))
