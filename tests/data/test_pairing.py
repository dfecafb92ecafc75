import pytest

from uffc_fast.data import pairing


def paired(root, photos, masks=None):
    folders = root / "photos", root / ("photos" if masks is None else "masks")
    for folder, names in zip(folders, (photos, masks or ""), strict=True):
        folder.mkdir(exist_ok=True)
        for name in names.split():
            (folder / name).touch()
    found = pairing.pair(*folders)
    return {name: " ".join(mask.name for mask in own) for name, own in found.items()}


@pytest.mark.parametrize(
    ("photos", "masks", "expected"),
    [
        ("gas_mask.jpg gas_mask_mask.png", None, {"gas_mask.jpg": "gas_mask_mask.png"}),
        (
            "gas.jpg gas_mask.png gas_mask.jpg gas_mask_mask.png",
            None,
            {"gas.jpg": "gas_mask.png", "gas_mask.jpg": "gas_mask_mask.png"},
        ),
        (
            "gas.jpg gas_mask.jpg",
            "gas.png gas_mask.png",
            {"gas.jpg": "gas.png", "gas_mask.jpg": "gas_mask.png"},
        ),
        ("IMG.jpg img.jpg", "IMG.png img.png", {"IMG.jpg": "IMG.png", "img.jpg": "img.png"}),
        ("IMG.jpg img.jpg", "img.png", {"IMG.jpg": "", "img.jpg": "img.png"}),
        ("IMG.jpg", "img_MASK.png", {"IMG.jpg": "img_MASK.png"}),
        ("caf\xe9.jpg", "cafe\u0301.png", {"caf\xe9.jpg": "cafe\u0301.png"}),
    ],
)
def test_each_photo_takes_its_own_mask(tmp_path, photos, masks, expected):
    assert paired(tmp_path, photos, masks) == expected
