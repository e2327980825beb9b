import subprocess
import sys

import pytest
from PIL import Image

from tests.support.photos import jpeg, photo


def runs_without(modules, script):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules.split()}))"
    return subprocess.run([sys.executable, "-c", f"{blocked}\n{script}"]).returncode == 0


def test_help_imports_nothing_heavy():
    script = "from agem.cli import app; app(['--help'])"
    assert runs_without("torch prefect polars numpy pydantic fsspec", script)


def test_an_idle_night_never_imports_torch(world):
    world.add(range(2)).run()
    script = f"from agem.flows.index import agem_index; agem_index({world.source.url!r}, {world.store.url!r})"
    assert runs_without("torch", script)


def test_extraction_and_training_import_on_a_bare_gpu_host():
    script = "import agem.training.trainer, benchmarks.extraction"
    assert runs_without("prefect polars faiss pydantic sklearn openvino pillow_heif rich cv2", script)


def test_index_search_explain_export_status(cli, world, tiny, tmp_path):
    for seed in range(6):
        world.source.write(f"{seed}.jpg", jpeg(seed, (48, 72)))
    store = ["--store", world.store.url]
    result = cli("index", world.source.url, *store, "--json", sets=tiny)
    expected = {
        "snapshot": 1,
        "published": True,
        "images": 6,
        "added": 6,
        "changed": 0,
        "removed": 0,
        "embedded": 6,
        "quarantined": 0,
    }
    assert expected.items() <= result.json.items() and "Published snapshot 1" in result.err

    both = Image.new("RGB", (96, 72))
    both.paste(photo(1, (48, 72)))
    both.paste(photo(4, (48, 72)), (48, 0))
    both.save(query := tmp_path / "both.png")
    for box, best in {"0,0,48,72": "1.jpg", "48, 0, 96, 72": "4.jpg"}.items():
        (found,) = cli("search", query, *store, "-k", 3, "--box", box, "--json").json
        assert (found["query"], len(found["results"]), found["results"][0]["path"]) == (str(query), 3, best)
    for rerank in ("best", "geometry"):
        assert (
            "1.jpg"
            in cli(
                "search", world.source.path("1.jpg"), *store, "--rerank", rerank, "--html", tmp_path / "s.html"
            ).out.splitlines()[1]
        )
    assert (tmp_path / "s.html").read_text().count("data:image/jpeg") == 7

    assert cli("explain", query, world.source.path("1.jpg"), *store, "--out", tmp_path / "e.png").code == 0
    with Image.open(tmp_path / "e.png") as picture:
        assert picture.width > 96 + 48
    assert cli("export", *store, "--out", tmp_path / "d.parquet", "--json").json["images"] == 6
    assert cli("status", *store, "--max-age", "2h", "--json").json["images"] == 6
    stale = cli("status", *store, "--max-age", "0s")
    assert stale.code == 1 and "stale" in stale.err
    assert (cli("verify", *store).code, cli("gc", *store, "--dry-run").code) == (0, 0)


def test_a_refusal_exits_1_with_its_json(cli, world, tiny, labelled):
    result = cli(
        "index",
        world.add([0]).source.url,
        "--store",
        world.store.url,
        "--json",
        sets=[*tiny, f"evaluate.datasets={labelled}", "gate.min_map=1"],
    )
    assert (result.code, result.json["published"]) == (1, False) and "--force" in result.err


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("index absent --store new", 1, "absent does not exist"),
        ("index empty --store new", 1, "holds no photos"),
        ("index broken --store new", 1, "is a usable photo (a.jpg: not an image"),
        ("index photos --store file/store", 1, "cannot write to the store"),
        ("index photos --store photos", 2, "cannot be the source folder"),
        ("index photos --store new --set extract.sise=1", 2, "unknown key extract.sise"),
        ("index photos --store new --preset nope", 2, "no preset nope"),
        ("index photos --store new --config absent.yaml", 2, "no such file"),
        ("index photos --store nope://bucket", 2, "cannot open nope://bucket"),
        ("index photos --store new --set model.weights=./absent.pth", 2, "no weights at"),
        ("index photos --store store --set extract.device=cuda:7", 2, "has no cuda:7"),
        ("search photos/0.jpg --store new", 1, "nothing has been published"),
        ("search absent.jpg --store store", 1, "absent.jpg: no such file"),
        ("search file --store store", 1, "not an image"),
        ("search photos/0.jpg --store store --box 1,2", 2, "four numbers"),
        ("search photos/0.jpg --store store --rerank nope", 2, "no re-ranking nope"),
        ("evaluate empty", 2, "no gnd_"),
        ("status --store store --max-age soon", 2, "--max-age takes"),
        ("env", 1, "no `agem serve` is running"),
    ],
)
def test_bad_input_gets_one_clear_line(cli, world, tmp_path, monkeypatch, arguments, code, message):
    world.add([0])
    if "--store store" in arguments:
        world.run()
        world.source.write("1.jpg", jpeg(1))
    if "broken" in arguments:
        arguments += "".join(f" --set {setting}" for setting in world.settings)
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "broken"):
        (tmp_path / folder).mkdir()
    for file in ("file", "broken/a.jpg"):
        (tmp_path / file).write_text("text")
    result = cli(*arguments.split())
    assert (result.code, result.out, len(result.err.splitlines())) == (code, "", 1)
    assert message in result.err
