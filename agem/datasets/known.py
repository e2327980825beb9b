"""Where each public data set comes from, and how it is laid out."""

from dataclasses import dataclass

_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_REVISITED = "http://cmp.felk.cvut.cz/revisitop/data/datasets"
_DISTRACTORS = "http://ptak.felk.cvut.cz/revisitop/revisitop1m"
_SFM = "http://cmp.felk.cvut.cz/cnnimageretrieval/data/train"


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str | None = None
    unpack_to: str | None = None
    flatten: bool = False

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def _ground_truth(name: str, sha256: str) -> Download:
    return Download(f"{_REVISITED}/{name}/gnd_{name}.pkl", sha256)


DATASETS: dict[str, tuple[Download, ...]] = {
    "roxford5k": (
        _ground_truth("roxford5k", "ba7967754bd2d7d2210a5799f9c45ad5835e269a80ef9d3eba44caa35816c471"),
        Download(f"{_OXFORD}/oxbuildings/oxbuild_images-v1.tgz", unpack_to="jpg", flatten=True),
    ),
    "rparis6k": (
        _ground_truth("rparis6k", "d2e729a5293dda7dda8a15c8383424a42e4964a2c4cfea2f32fa85d11d2df499"),
        *(Download(f"{_OXFORD}/parisbuildings/paris_{part}-v1.tgz", unpack_to="jpg", flatten=True) for part in (1, 2)),
    ),
    "revisitop1m": (
        Download(f"{_DISTRACTORS}/revisitop1m.txt"),
        *(Download(f"{_DISTRACTORS}/jpg/revisitop1m.{part}.tar.gz", unpack_to="jpg") for part in range(1, 101)),
    ),
    "sfm120k": (
        Download(f"{_SFM}/dbs/retrieval-SfM-120k.pkl"),
        Download(f"{_SFM}/dbs/retrieval-SfM-120k-whiten.pkl"),
        Download(f"{_SFM}/ims/ims.tar.gz", unpack_to="ims"),
    ),
}
