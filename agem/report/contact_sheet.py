"""Search results as a page of thumbnails."""

from collections.abc import Sequence
from functools import partial

from agem.concurrency import ahead
from agem.evaluation import examples
from agem.evaluation.results import Thumbnail
from agem.images.shapes import Box
from agem.privacy import without_credentials
from agem.report import page
from agem.search import geometry
from agem.search.snapshot import Result, Searcher, load_query


def contact_sheet(searcher: Searcher, images: Sequence[str], box: Box | None, found: Sequence[Sequence[Result]]) -> str:
    def shown(result: Result) -> tuple[Thumbnail, float]:
        return examples.thumbnail(result.path, partial(searcher.picture, result.path, examples.FIT)), result.score

    rows = [
        (
            examples.thumbnail(without_credentials(image), partial(load_query, image, geometry.FIT, box)),
            list(ahead(shown, results, 8)),
        )
        for image, results in zip(images, found, strict=True)
    ]
    return page.render_contact_sheet(searcher.snapshot.number, rows)
