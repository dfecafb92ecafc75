"""State dicts: our own, and other tools' with more in them than a generator."""

import pytest
import torch

import uffc_fast as uf
from support import TOY, small_model, vectors


def assert_same(loaded, model):
    image, mask = torch.rand(1, 3, 32, 40), torch.rand(1, 1, 32, 40).round()
    assert torch.equal(loaded.complete(image, mask), model.complete(image, mask))


@pytest.mark.parametrize(
    "overrides", [{}, {"equalize": False, "adaclip": False}, {"unit": "ffc"}, {"unit": "spatial"}]
)
def test_a_state_dict_gives_its_model_back(tmp_path, overrides):
    model = small_model(**overrides)
    wrapped = torch.nn.ModuleDict({"module": model}).state_dict()
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    torch.save({"model": wrapped, "epoch": torch.tensor(3)}, tmp_path / "nested.pt")
    again = uf.load(model.state_dict()).state_dict()
    for source in (model.state_dict(), wrapped, again, *tmp_path.iterdir()):
        loaded = uf.load(source)
        assert loaded.config == model.config
        assert_same(loaded, model)


def test_so_does_a_trained_one_with_priors(photos, tmp_path, priors):
    settings = TOY | {"steps": 1} | {f"model.{key}": item for key, item in priors.items()}
    model = uf.train(photos, tmp_path / "run", "tiny", **settings)
    assert_same(uf.load(model.state_dict()), model)
    with pytest.raises(uf.InputError, match="no record of their MAE"):
        uf.load(dict(model.state_dict()))


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("tiny", {"blocks": 2}),
        ("tiny", {"range_transform": False, "position_map": False, "dynamic_skip": False}),
        ("tiny-lama", {"width": 16}),
        ("lama", {"unit": "inflated-ffc"}),
        ("lama", {"unit": "spatial"}),
    ],
)
def test_bare_tensors_are_judged_by_their_shapes(preset, overrides, caplog):
    model = small_model(preset, **overrides)
    assert_same(uf.load(dict(model.state_dict())), model)
    assert f"equalize={model.config.equalize}" in caplog.text


@pytest.mark.parametrize(
    ("part", "is_refused"),
    [
        ("str_state_dict.alpha5", True),
        ("gen_state_dict.rel_pos_emb.weight", True),
        ("refiner.decoder.0.weight", True),
        ("dis_state_dict.model0.0.weight", False),
        ("state_dict.loss_resnet_pl.impl.conv1.weight", False),
        ("state_dict.val_evaluator.scores.ssim.window", False),
        ("optimizer_g.state.0.exp_avg", False),
    ],
)
def test_a_part_that_would_be_dropped_is_refused_by_name(tmp_path, part, is_refused):
    owner, _, rest = part.partition(".")
    content = {"gen_state_dict": vectors("lama_tiny.weights")}
    content.setdefault(owner, {})[rest] = torch.ones(())
    torch.save(content, tmp_path / "manga.ckpt")
    for source in (content, tmp_path / "manga.ckpt"):
        if is_refused:
            with pytest.raises(uf.InputError, match=part):
                uf.load(source)
        else:
            assert uf.load(source).config.unit == "ffc"
