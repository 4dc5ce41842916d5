"""The coefficients of a model whose score is a weighted sum of its inputs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from models.bundle.formula import DirectFormula, Formula
from models.bundle.learners import LinearLearner


class Coefficient(NamedTuple):
    """The term `coefficient * transform((value - center) / scale)` of the score."""

    input: str
    center: float = 0.0
    scale: float = 1.0
    transform: str = "none"
    coefficient: float = 0.0


def is_additive(formula: Formula) -> bool:
    parts = () if isinstance(formula, DirectFormula) else formula.parts
    return isinstance(formula.learner, LinearLearner) and all(map(is_additive, parts))


def extract_coefficients(formula: Formula) -> list[Coefficient]:
    """Return the intercept, then the terms by descending magnitude; none if not additive."""
    totals: dict[Coefficient, float] = defaultdict(float)
    for term, weight in _iter_terms(formula, 1.0) if is_additive(formula) else ():
        totals[term] += weight
    terms = [term._replace(coefficient=weight) for term, weight in totals.items()]
    return terms[:1] + sorted(terms[1:], key=lambda term: -abs(term.coefficient))


def _iter_terms(formula: Formula, factor: float) -> Iterator[tuple[Coefficient, float]]:
    assert isinstance(formula.learner, LinearLearner)
    yield Coefficient("(intercept)"), factor * formula.learner.intercept
    for index, weight in enumerate((factor * formula.learner.weights).tolist()):
        if isinstance(formula, DirectFormula):
            scaling = formula.preparation
            center, scale = float(scaling.centre[index]), float(scaling.scale[index])
            transform = "arcsinh" if scaling.soften else "none"
            yield Coefficient(scaling.columns[index], center, scale, transform), weight
        else:
            yield from _iter_terms(formula.parts[index], weight)
