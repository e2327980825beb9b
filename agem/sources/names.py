"""Which files of a folder are worth opening, judged by name alone."""

IMAGE_SUFFIXES = frozenset(
    [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "mpo",
        "png",
        "apng",
        "webp",
        "avif",
        "heic",
        "heif",
        "hif",
        "tif",
        "tiff",
        "gif",
        "bmp",
        "jp2",
        "ppm",
        "pgm",
        "pbm",
        "pnm",
        "ico",
    ]
)
_SIDECARS = "aae csv db dop htm html ini json lnk log md on1 parquet pkl pp3 thm tsv txt url xml xmp yaml yml"
_VIDEO_AND_SOUND = "3gp avi flv lrv m2ts m4a m4v mkv mov mp3 mp4 mpeg mpg mts wav webm wmv"
_DOCUMENTS = "7z doc docx gz pdf psd rar svg tar tgz xls xlsx zip"
_CAMERA_RAW = "arw cr2 cr3 dng nef orf pef raf rw2 srw"  # Pillow would read only their thumbnails
_UNFINISHED = "crdownload download part partial swp tmp"
_SKIPPED_SUFFIXES = frozenset(f"{_SIDECARS} {_VIDEO_AND_SOUND} {_DOCUMENTS} {_CAMERA_RAW} {_UNFINISHED}".split())
_SYSTEM_NAMES = frozenset(
    {"__macosx", "@eadir", "#recycle", "#snapshot", "$recycle.bin", "system volume information", "lost+found", "icon\r"}
)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_skipped(name: str) -> bool:
    return is_hidden(name) or _suffix(name) in _SKIPPED_SUFFIXES


def is_skipped_path(path: str) -> bool:
    *folders, name = path.split("/")
    return not name or is_skipped(name) or any(map(is_hidden, folders))


def claims_to_be_image(name: str) -> bool:
    return _suffix(name) in IMAGE_SUFFIXES


def _suffix(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""
