"""The images of a study page: the stored views, curves, baseline comparison and summary image."""

import io
from typing import TYPE_CHECKING

from fastapi import APIRouter, HTTPException, Response

from node.console.dependencies import AuthenticatedContext, RequestContext
from node.console.snapshot import get_result_key
from node.store.results import StoredResult, get_current_result
from pipelines.findings import Findings, Lesion, View

if TYPE_CHECKING:
    from PIL import Image

    from node.results.figures import FigureRenderer

FIGURE_SIZE_PIXELS = 400

router = APIRouter(prefix="/studies/{study_uid}")


class ReplacedResultError(Exception):
    """The image belongs to a result that was replaced after its page was rendered."""


def select_lesion_views(findings: Findings, lesion: Lesion) -> dict[int, View]:
    """Return the key images of `lesion` in this study, by their index in `findings.views`."""
    return {
        index: view
        for index, view in enumerate(findings.views)
        # In 0.1.0's results only the caption names the lesion.
        if view.kind != "baseline"
        and (view.lesion == lesion.number or view.caption.startswith(f"Lesion {lesion.number}:"))
    }


def select_study_views(findings: Findings) -> dict[int, View]:
    """Return the views that belong to no lesion, by index. A MIP marks every lesion."""
    lesion_indices = {
        index for lesion in findings.lesions for index in select_lesion_views(findings, lesion)
    }
    return {
        index: view
        for index, view in enumerate(findings.views)
        if index not in lesion_indices and view.kind != "baseline"
    }


def build_comparison_renderers(findings: Findings) -> dict[str, FigureRenderer]:
    # Deferred imports: the node's main process does not otherwise load the imaging libraries.
    from node.results import figures

    return figures.build_comparison_renderers(findings)


@router.get("/views/{number}.png")
def get_view_image(
    context: AuthenticatedContext, study_uid: str, number: int, result: str = ""
) -> Response:
    views = _load_result(context, study_uid, result).findings.views
    if not 0 <= number < len(views):
        raise HTTPException(404, "This result has no such image.")
    return Response(views[number].png, media_type="image/png")


@router.get("/curves/{number}.png")
def get_curve_image(
    context: AuthenticatedContext, study_uid: str, number: int, result: str = ""
) -> Response:
    from node.results.kinetic_curve import draw_kinetic_curve

    for lesion in _load_result(context, study_uid, result).findings.lesions:
        if lesion.number == number and lesion.curve:
            return _encode_png(draw_kinetic_curve(lesion, FIGURE_SIZE_PIXELS))
    raise HTTPException(404, "This result has no such curve.")


@router.get("/comparison/{number}.png")
def get_comparison_image(
    context: AuthenticatedContext, study_uid: str, number: int, result: str = ""
) -> Response:
    findings = _load_result(context, study_uid, result).findings
    renderers = list(build_comparison_renderers(findings).values())
    if not 0 <= number < len(renderers):
        raise HTTPException(404, "This result has no such image.")
    return _encode_png(renderers[number](FIGURE_SIZE_PIXELS))


@router.get("/summary.png")
def get_summary_image(context: AuthenticatedContext, study_uid: str, result: str = "") -> Response:
    from node.results.summary import draw_summary

    stored_result = _load_result(context, study_uid, result)
    return _encode_png(draw_summary(stored_result.findings, stored_result.version))


def _load_result(context: RequestContext, study_uid: str, expected_key: str) -> StoredResult:
    """Refuse another `expected_key`, so that no page shows the image of a renumbered lesion."""
    if not (result := get_current_result(context.store, study_uid)):
        raise HTTPException(404, "This study has no result.")
    if expected_key not in ("", get_result_key(result)):
        raise ReplacedResultError
    context.record_view("viewed", study_uid)
    return result


def _encode_png(image: Image.Image) -> Response:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return Response(buffer.getvalue(), media_type="image/png")
