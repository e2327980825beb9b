import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, WebPImagePlugin

from agem.errors import BadImage, NotAnImage, UsageError
from agem.images import loader
from agem.images.loader import load, load_measured, open_image, upright_size
from agem.images.shapes import Preprocessing
from tests.support.photos import encoded, photo

FIT = Preprocessing(1024)
PICTURE = photo(1, (120, 80))
pillow_heif.register_heif_opener()


def error(picture, expected):
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    return np.abs(np.asarray(picture, float) - np.asarray(expected.convert("RGB"), float)).mean()


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"x")
    )


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF", "BMP")),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("TIFF", "CMYK", {}),
        ("PNG", "RGBA", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [photo(2, (120, 80))]}),
        ("GIF", "RGB", {"save_all": True, "append_images": [photo(2, (120, 80))]}),
        ("JPEG", "RGB", {"icc_profile": b"not a profile"}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0broken"}),
    ],
)
def test_every_format_gives_the_same_picture(kind, mode, options):
    assert error(load(encoded(PICTURE.convert(mode), kind, **options), FIT), PICTURE) < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(kind, orientation):
    exif, tagged = Image.Exif(), PICTURE.copy()
    exif[0x0112] = tagged.getexif()[0x0112] = orientation
    upright, data = ImageOps.exif_transpose(tagged), encoded(PICTURE, kind, exif=exif.tobytes())
    picture, size = load_measured(data, FIT)
    assert error(picture, upright) < 5
    assert size == upright_size(data) == upright.size


def test_benchmarks_ignore_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert error(load(encoded(PICTURE, exif=exif), FIT, as_stored=True), PICTURE) < 3


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_keeps_its_tones(kind, dtype, white):
    grey = PICTURE.convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert error(load(encoded(deep, kind), FIT), grey) < 1


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert np.asarray(load(encoded(Image.new(mode, (9, 9)), "PNG", **options), FIT)).min() == 255


def test_lab_is_converted():
    lab = ImageCms.profileToProfile(
        PICTURE, ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), outputMode="LAB"
    )
    assert error(load(encoded(lab, "TIFF"), FIT), PICTURE) < 3


def test_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    stored = Image.merge("RGB", PICTURE.split()[::-1])
    assert error(load(encoded(stored, "PNG", icc_profile=swapped), FIT), PICTURE) < 2


def test_large_metadata_is_no_fault():
    info = PngImagePlugin.PngInfo()
    info.add_text("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert error(load(encoded(PICTURE, "PNG", pnginfo=info), FIT), PICTURE) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("box", [None, (300.2, 200.7, 2100, 1500)])
def test_fast_decoding_matches_a_full_one(kind, box):
    big = photo(3, (3001, 2003))
    picture = load(encoded(big, kind), Preprocessing(200), box)
    region = big.crop(box) if box else big
    assert picture.width == round(region.width * 200 / 3001)
    assert error(picture, region.resize(picture.size, Image.Resampling.LANCZOS)) < 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(
    "options", [{}, {"lossless": True}, {"save_all": True, "append_images": [photo(2, (120, 80))]}]
)
def test_the_decoder_for_large_webps_gives_pillows_picture(monkeypatch, mode, options):
    picture, exif = PICTURE.convert(mode), Image.Exif()
    picture.paste((0,) * len(mode), (0, 0, 30, 30))
    exif[0x0112] = 6
    data = encoded(picture, "WEBP", exif=exif.tobytes(), **options)
    expected = load(data, FIT)
    monkeypatch.setattr(loader, "_LARGE_WEBP_PIXELS", 0)
    monkeypatch.setattr(WebPImagePlugin.WebPImageFile, "load", None)
    assert expected.size == (80, 120) and error(load(data, FIT), expected) == 0


def test_a_callers_image_is_left_alone(tmp_path):
    photo(3, (2000, 1500)).save(tmp_path / "big.jpg")
    with Image.open(tmp_path / "big.jpg") as image:
        assert load(image, Preprocessing(100)).size == (100, 75)
        assert image.size == (2000, 1500)


@given(st.integers(1, 5000), st.integers(1, 60), st.booleans(), st.sampled_from([0, 14]), st.sampled_from([1, 32]))
def test_no_shape_collapses(long, short, tall, patch, step):
    fit = Preprocessing(224, (1.0, 0.5), step, patch)
    size = load(Image.new("RGB", (short, long) if tall else (long, short)), fit).size
    assert max(size) <= 224
    assert all(side > 0 and side % (patch or 1) == 0 for scale in fit.scales for side in fit.scaled(size, scale))


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "TIFF", "AVIF"]), st.floats(0, 0.9))
def test_truncated_files_are_bad_images(kind, share):
    data = encoded(PICTURE, kind)
    with pytest.raises(BadImage):
        load(data[: int(share * len(data))], FIT)


def test_limits_and_other_files():
    with pytest.raises(BadImage, match="20000 x 20000 pixels is over the limit"):
        open_image(png_header(20_000, 20_000))
    assert open_image(png_header(44_000, 5_000)).size == (44_000, 5_000)
    small, large = struct.pack(">II", 80, 120), struct.pack(">II", 11_000, 11_000)
    with pytest.raises(BadImage, match="over the limit of 105,000,000"):
        open_image(encoded(PICTURE, "JPEG2000").replace(b"ihdr" + small, b"ihdr" + large))
    with pytest.raises(NotAnImage):
        load(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", FIT)
    with pytest.raises(UsageError, match="holds no part"):
        load(PICTURE, FIT, (200, 0, 300, 50))


_READ_ON_THREADS = """
import sys, threading, psutil
from agem.images.loader import load
from agem.images.shapes import Preprocessing
data, turn, all_done, kept = open(sys.argv[1], "rb").read(), threading.Lock(), threading.Barrier(6), []
def read():
    with turn:
        kept.append((load(data, Preprocessing(322)), psutil.Process().memory_info().rss))
    all_done.wait()
threads = [threading.Thread(target=read) for _ in range(6)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(kept[-1][1] - kept[0][1])
"""


def test_a_large_pictures_memory_is_given_back(tmp_path):
    PICTURE.resize((10_000, 5_000), Image.Resampling.NEAREST).save(tmp_path / "large.png", compress_level=1)
    growth = subprocess.check_output([sys.executable, "-c", _READ_ON_THREADS, tmp_path / "large.png"])
    assert int(growth) < 2 * 200e6  # two such pictures, after five more were read
