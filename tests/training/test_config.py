import pytest

import uffc_fast as uf
from uffc_fast.models.config import PRESETS
from uffc_fast.training.config import resolve


def settings(tmp_path, content, preset=None, **overrides):
    (tmp_path / "c.yaml").write_bytes(content)
    return resolve.from_scratch(resolve.requested(preset, tmp_path / "c.yaml", overrides))


def test_preset_then_file_then_overrides(tmp_path):
    config = settings(tmp_path, b"batch: 3\nsize: 64\nloss:\n  l1: 2", "tiny", **{"loss.l1": "5"})
    assert (config.model.width, config.batch, config.model.size, config.loss.l1) == (16, 3, 64, 5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = "# é\nlr: 1e-3\nsteps: 1e4\nseed: 010\nmasks: 10-20\naugment:\n  flip: No\nloss:\n"
    config = settings(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert (config.lr, config.steps, config.seed, config.masks) == (0.001, 10_000, 10, "10-20")
    assert config.augment.flip is False


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step: 1", "unknown setting 'step'; did you mean 'steps'"),
        (b"width: 1", "did you mean 'model.width'"),
        (b"loss: {adverserial: 1}", "did you mean 'loss.adversarial'"),
        (b"batch: 2.5", "batch must be a whole number, not '2.5'"),
        (b"lr: 0,001", "lr must be a number"),
        (b"lr: .nan", "lr must be a number"),
        (b"masks: center", "did you mean 'centre'"),
        (b"size: 100", "multiple of 8"),
        (b"batch: 0", "batch must be from 1"),
        (b"lr: 1\nlr: 0.1", "line 2 sets 'lr' again"),
        (b"lr:0.1", "space after the colon"),
        (b"loss: 3", "is a section"),
        (b"loss:\n\tl1: 3", "not valid YAML"),
        (b"model: {size: 64}", "did you mean 'size'"),
        (b"format_version: 3", "format version 3"),
        (b"lr: !!python/object/apply:os.getcwd []", "lr must be a number"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    with pytest.raises(uf.InputError, match=message):
        settings(tmp_path, content)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_saved_config_reads_back(tmp_path, preset):
    config = resolve.from_scratch({"preset": preset, "model.position_size": (5, 6)})
    resolve.write_config(config, tmp_path / "saved.yaml")
    assert settings(tmp_path, (tmp_path / "saved.yaml").read_bytes()) == config
