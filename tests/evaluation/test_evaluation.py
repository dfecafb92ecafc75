import json

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import uffc_fast as uf
from support import from_hub, picture, small_model, uffc
from uffc_fast.metrics import distributions, fidelity, networks, tiles

CHEAP = ["--metric", "psnr", "--metric", "ssim"]


def pair():
    return [torch.tensor(picture(70, 64, seed)).permute(2, 0, 1)[None] / 255 for seed in (0, 1)]


@pytest.mark.parametrize("tile", [1024, 25])
def test_psnr_and_ssim_equal_scikit_images(monkeypatch, tile):
    monkeypatch.setattr(tiles, "TILE", tile)
    t, other = pair()
    y = 0.8 * t + 0.2 * other
    a, b = y[0].double().numpy(), t[0].double().numpy()
    expected = structural_similarity(
        a, b, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    assert fidelity.ssim(y, t).item() == pytest.approx(expected, abs=1e-5)
    assert fidelity.psnr(y, t).item() == pytest.approx(
        peak_signal_noise_ratio(b, a, data_range=1), abs=1e-4
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["alex", "vgg"])
def test_lpips_equals_the_authors(tmp_path, monkeypatch, name):
    import lpips

    monkeypatch.setattr(networks, "_STRIP", 5)
    theirs = lpips.LPIPS(net=name, pnet_rand=True, verbose=False)
    torch.save(
        {f"features.{k.partition('.')[2]}": t for k, t in theirs.net.state_dict().items()},
        tmp_path / "w.pth",
    )
    ours, (y, t) = networks.Lpips(str(tmp_path / "w.pth")), pair()
    assert ours.label == f"LPIPS-{name}"
    assert ours(y, t).item() == pytest.approx(theirs(y, t, normalize=True).item(), rel=1e-4)


@pytest.mark.parametrize("count", [10, 200])
def test_fid_equals_torchmetrics(count):
    from torchmetrics.image.fid import _compute_fid

    real, fake = torch.randn(2, count, 16).double() @ torch.randn(2, 16, 16).double()
    expected = _compute_fid(real.mean(0), real.T.cov(), fake.mean(0), fake.T.cov())
    assert distributions.fid(real, fake) == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(("distance", "bayes_error"), [(0, 0.5), (2, 0.1587), (12, 0)])
def test_u_ids_is_the_best_linear_rules_error(distance, bayes_error):
    real, fake = torch.randn(2, 4000, 4)
    assert distributions.u_ids(real, fake + distance / 2) == pytest.approx(bayes_error, abs=0.02)


@pytest.mark.filterwarnings("ignore")
def test_fid_weights_are_told_apart(tmp_path, photos, monkeypatch):
    import torchvision
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3 as Standard

    with monkeypatch.context() as patch:  # a random network of the standard kind
        patch.setattr(Standard, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "none.pth")
        theirs = Standard("", ["2048"], feature_extractor_weights_path=str(tmp_path / "none.pth"))
    torch.save(theirs.state_dict(), tmp_path / "standard.pth")
    ours, image = networks.Inception(str(tmp_path / "standard.pth")), pair()[0]
    assert ours.standard and torch.equal(
        ours(image), theirs.eval()((image * 255).round().byte())[0]
    )

    torch.save(
        torchvision.models.inception_v3(init_weights=False).state_dict(), tmp_path / "other.pth"
    )
    options = {
        "kinds": ["centre"],
        "limit": 2,
        "scores": ["fid"],
        "inception": str(tmp_path / "other.pth"),
    }
    report = uf.evaluate(photos, {"a": small_model()}, **options)
    row = report["tables"]["a"]["centre"]
    assert row["FID (non-standard)"] >= 0 and row["U-IDS (non-standard)"] is None
    assert "cannot be compared" in report["notes"][0] and "biased" in report["notes"][1]


@pytest.mark.hub
def test_the_real_lpips_ranks_damage():
    network, (t, other) = from_hub(networks.Lpips, networks.VGG), pair()
    assert 0 == network(t, t) < network(0.9 * t + 0.1 * other, t) < network(other, t)


def test_every_model_gets_the_same_masks(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (photos / "bad.png").write_text("")
    for name in ("a[red].safetensors", "b.safetensors"):
        uf.save(small_model(), name)
    assert (
        uffc(
            "evaluate",
            photos,
            "--model",
            "a[red].safetensors",
            "--model",
            "b.safetensors",
            "--json",
            "r.json",
            *CHEAP,
        )
        == 0
    )
    report = json.loads((tmp_path / "r.json").read_text())
    first, second = report["tables"].values()
    assert first == second and len(first) == 9 and report["skipped"] == 1
    assert first["10-20"]["PSNR"] > first["40-50"]["PSNR"] > first["over-50"]["PSNR"]
    assert "a[red].safetensors" in capsys.readouterr().out and Image.open("r.jpg").width > 1000


def test_another_tools_results_score_like_a_model(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uf.save(small_model(), "m.safetensors")
    assert uffc("masks", photos, "--out", "set", "--size", 32, "--kind", "20-30") == 0
    assert "not empty" in uffc("masks", "--out", "set")
    assert 0.2 <= np.mean(Image.open("set/photo0_mask001.png")) / 255 <= 0.3
    assert (
        uffc("inpaint", "set", "set", "--model", "m.safetensors", "--out", "theirs", "--full") == 0
    )
    assert (
        uffc("evaluate", "set", "--masks", "set", "--results", "theirs", "--json", "r.json", *CHEAP)
        == 0
    )
    seeded = uf.evaluate(photos, {"m": small_model()}, kinds=["20-30"], scores=["psnr"])["tables"][
        "m"
    ]["20-30"]
    own = json.loads((tmp_path / "r.json").read_text())["tables"]["theirs"]["own masks"]
    assert own["pairs"] == 6 and own["PSNR"] == pytest.approx(seeded["PSNR"], abs=0.01)
    (tmp_path / "theirs" / "photo3.png").unlink()
    assert "no result for photo3" in uffc(
        "evaluate", "set", "--masks", "set", "--results", "theirs", *CHEAP
    )


def test_the_sheet_is_spread_over_the_folder(tmp_path, monkeypatch):
    for i in range(18):
        Image.new("RGB", (32, 32), (i, i, i)).save(tmp_path / f"{i:02}.png")
    rows = []
    monkeypatch.setattr(
        "uffc_fast.evaluation.evaluate.write_sheet", lambda _, __, given, cell: rows.extend(given)
    )
    methods = {"blank": lambda photo, _: photo}
    options = {"size": 32, "scores": ["psnr"], "sheet": tmp_path / "sheet.jpg"}
    uf.evaluate(tmp_path, methods, kinds=["mixed", "centre"], **options)
    assert [row[-1][:256, :256].max() for row in rows] == list(range(0, 18, 2))
