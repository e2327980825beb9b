"""Photos for `agem demo`, made from the three that scikit-learn and Matplotlib ship."""

import random
from importlib import resources
from pathlib import Path

from PIL import Image

from agem.images import views

_CHINA, _FLOWER = (("sklearn.datasets.images", name) for name in ("china.jpg", "flower.jpg"))
_HOPPER = ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg")
_SUBJECTS = {
    "pagoda": (_CHINA, (20, 10, 340, 330)),
    "lake": (_CHINA, (340, 130, 640, 370)),
    "dahlia": (_FLOWER, (140, 60, 480, 400)),
    "leaves": (_FLOWER, (440, 0, 640, 260)),
    "portrait": (_HOPPER, (100, 10, 420, 380)),
    "uniform": (_HOPPER, (60, 350, 512, 600)),
}
_VIEWS = 6


def make_photos(folder: Path) -> None:
    """`photos/` and `training/`, each with one subfolder for each subject, and `query.jpg`."""
    rng = random.Random(0)

    def view(subject: Image.Image) -> Image.Image:
        return views.light(views.perspective(views.crop(subject, rng, (0.4, 0.9)), rng), rng, 0.3)

    subjects = {}
    for name, ((package, file), box) in _SUBJECTS.items():
        with (resources.files(package) / file).open("rb") as stream:
            subjects[name] = Image.open(stream).convert("RGB").crop(box)
    pictures = {
        folder / part / name / f"{number}.jpg": view(subject)
        for part in ("photos", "training")
        for name, subject in subjects.items()
        for number in range(1, _VIEWS + 1)
    }
    for path, picture in (pictures | {folder / "query.jpg": view(subjects["pagoda"])}).items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, quality=90)
