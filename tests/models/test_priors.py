import copy
from types import SimpleNamespace

import pytest
import torch

import uffc_fast as uf
from support import assert_all_close, error, from_hub, small_model, statistics
from uffc_fast.models.config import MAE
from uffc_fast.models.mae import normalise
from uffc_fast.weights.pretrained import load_mae, save_mae


def with_scalars(priors, preset="tiny-lama", **overrides):
    model = small_model(preset, **priors | overrides)
    for name, parameter in model.priors.named_parameters():
        if name.endswith("scales"):
            parameter.data.uniform_(0.5, 1)
    return model


def compare_with_transformers(source):
    """Two images with different numbers of hidden patches; transformers takes one at a time."""
    from transformers import ViTMAEForPreTraining

    ours, image = load_mae(source), torch.rand(2, 3, 256, 256)
    theirs = ViTMAEForPreTraining.from_pretrained(source, attn_implementation="eager").eval()
    # Its decoder resizes the position embeddings as one row; lend it the encoder's way.
    grid = SimpleNamespace(position_embeddings=theirs.decoder.decoder_pos_embed, patch_size=16)
    resize = type(theirs.vit.embeddings).interpolate_pos_encoding
    theirs.decoder.interpolate_pos_encoding = lambda x: resize(grid, x, 256, 256)
    hidden = torch.rand(2, 256).argsort(1) < torch.tensor([[64], [192]])
    mask = hidden.view(2, 1, 16, 16).repeat_interleave(16, 2).repeat_interleave(16, 3).float()
    with torch.no_grad():
        pixels = ours.reconstruct(image, hidden)
        features, attention = ours.priors(image, mask, True, 2)
        for i in range(2):
            theirs.config.mask_ratio = float(hidden[i].float().mean())
            seen = {}
            hooks = [
                theirs.decoder.decoder_norm.register_forward_hook(
                    lambda m, a, out, s=seen: s.update(features=out)
                )
            ]
            for depth in range(2):
                layer = theirs.decoder.decoder_layers[depth].attention
                hooks.append(
                    layer.register_forward_hook(
                        lambda m, a, out, s=seen, d=depth: s.update({d: out[1]})
                    )
                )
            out = theirs(
                normalise(image[i : i + 1]),
                noise=hidden[i : i + 1].float(),
                interpolate_pos_encoding=True,
            )
            for hook in hooks:
                hook.remove()
            assert error(pixels[i], out.logits[0]) < 1e-4
            assert error(features[i].flatten(1).T, seen["features"][0, 1:]) < 1e-4
            kept = torch.stack([seen[d][0, :, 1:, 1:] for d in range(2)]) * ~hidden[i]
            assert error(attention[i], (kept / kept.sum(3, keepdim=True)).mean((0, 1))) < 1e-4


def test_mae_equals_transformers(mae_folder):
    compare_with_transformers(mae_folder)


@pytest.mark.hub
def test_the_real_mae_equals_transformers():
    from_hub(load_mae, MAE)
    compare_with_transformers(MAE)


@pytest.mark.parametrize("size", [(40, 72), (256, 256), (304, 520)])
def test_no_pixel_of_a_hole_reaches_the_output(priors, size):
    model, image = with_scalars(priors, width=1), torch.rand(1, 3, *size)
    mask = torch.zeros(1, 1, *size)
    mask[..., 11:23, 5:30], mask[..., -1, -1] = 1, 1
    other = torch.where(mask > 0, torch.rand_like(image), image)
    assert torch.equal(model.predict(image, mask), model.predict(other, mask))


@pytest.mark.parametrize("everything", [False, True])
def test_a_mask_that_touches_every_patch_stays_finite(mae_folder, everything):
    mask = torch.full((1, 1, 64, 64), float(everything))
    mask[..., ::2, ::2] = 1
    features, attention = load_mae(mae_folder).priors(torch.rand(1, 3, 64, 64), mask, True, 2)
    assert features.isfinite().all()
    torch.testing.assert_close(attention.sum(2), torch.ones(1, 256))


@pytest.mark.parametrize("preset", ["tiny", "tiny-lama"])
def test_zero_scalars_give_the_plain_generator(priors, preset):
    plain, far = small_model(preset), small_model(preset, **priors)
    far.load_state_dict(plain.state_dict(), strict=False)
    image, mask = torch.rand(2, 3, 40, 56), (torch.rand(2, 1, 40, 56) > 0.99).float()
    assert torch.equal(far(image, mask), plain(image, mask))


@pytest.mark.parametrize("off", [{}, {"prior_features": False}, {"prior_attention": 0}])
def test_fast_and_recomputed_equal_the_literal_form(priors, off):
    model, results = with_scalars(priors, **off).double().train(), []
    model.frozen.mae.double()
    image, mask = torch.rand(2, 3, 40, 56).double(), (torch.rand(2, 1, 40, 56) > 0.995).double()
    for backend, recompute in [("torch", 3), ("reference", 0)]:
        twin = copy.deepcopy(model)
        twin.recompute = recompute
        with uf.use_backend(backend):
            out = twin(image, mask)
        out.square().sum().backward()
        assert all(p.grad.any() for p in twin.priors.parameters())
        grads = torch.cat([p.grad.flatten() for p in twin.parameters()])
        results.append({"out": out, "grads": grads, **statistics(twin)})
    assert_all_close(*results, 1e-9)


def test_a_model_refuses_another_mae(priors, tmp_path):
    model, mae = with_scalars(priors), load_mae(priors["mae"])
    uf.save(model, tmp_path / "far.safetensors")
    save_mae(mae, tmp_path / "same.safetensors")
    image, mask = torch.rand(1, 3, 32, 32), (torch.rand(1, 1, 32, 32) > 0.99).float()
    for source in (None, str(tmp_path / "same.safetensors")):
        assert torch.equal(
            uf.load(tmp_path / "far.safetensors", source)(image, mask), model(image, mask)
        )
    mae.mask_token[0, 0, 0] += 1e-3
    save_mae(mae, tmp_path / "other.safetensors")
    with pytest.raises(uf.InputError, match="is another"):
        uf.load(tmp_path / "far.safetensors", str(tmp_path / "other.safetensors"))
