"""The gain over the trivial answer, and the coverage of the 90 % intervals, with mildly wrong operators.

Each case is restored with default settings. The targets are that no result is more than 0.2 dB below the
trivial answer, and that each kind's mean coverage is at least 80 %. The exit status is 1 if one is missed.
"""

import argparse
from itertools import islice
from statistics import fmean

from benchmarks.compare import build_parser, parse_options
from benchmarks.table import Row, print_rows
from benchmarks.wrong_operators import photographs, scans
from benchmarks.wrong_operators.case import CaseScore

MIN_GAIN = -0.2
MIN_COVERAGE = 0.8
# Each module has `KINDS` and `generate_cases(data_directory, kind)`.
_MODULES = photographs, scans
_GENERATORS = {kind: module.generate_cases for module in _MODULES for kind in module.KINDS}


def score_kind(kind: str, options: argparse.Namespace) -> dict[str, CaseScore]:
    cases = islice(_GENERATORS[kind](options.data_directory, kind), options.images)
    return {case.name: case.score_result(case.run_firmflow(options.model)) for case in cases}


def summarise_kind(kind: str, scores: list[CaseScore]) -> Row:
    gains = [score.gain for score in scores]
    coverages = [score.coverage for score in scores if score.coverage is not None]
    coverage = fmean(coverages) if coverages else None
    return {
        "kind": kind,
        "cases": len(scores),
        "worst_gain": min(gains),
        "mean_gain": fmean(gains),
        "coverage": coverage,
        "meets_targets": min(gains) >= MIN_GAIN and (coverage is None or coverage >= MIN_COVERAGE),
    }


def main() -> None:
    parser = build_parser(__doc__, exclude=["timed"])
    kinds = list(_GENERATORS)
    parser.add_argument(
        "--kinds", nargs="+", choices=kinds, default=kinds, metavar="KIND", help=" ".join(kinds)
    )
    parser.add_argument("--cases", action="store_true", help="also print a row for each case")
    options = parse_options(parser)
    scores = {kind: score_kind(kind, options) for kind in options.kinds}
    if options.cases:
        case_rows = (
            {"kind": kind, "case": name, **score._asdict(), "notices": " ".join(score.notices) or None}
            for kind in scores
            for name, score in scores[kind].items()
        )
        print_rows(case_rows, options.json)
    rows = [summarise_kind(kind, list(scores[kind].values())) for kind in scores]
    print_rows(rows, options.json)
    raise SystemExit(0 if all(row["meets_targets"] for row in rows) else 1)


if __name__ == "__main__":
    main()
