"""Usage: python scripts/measure_subjects.py DAVIS --model flow

Scores a model on the moving subjects of DAVIS.
"""

from pathlib import Path

from framer.cli.arguments import CommandParser
from framer.cli.main import run_command
from framer.cli.model_options import add_model_options, build_model_spec
from framer.evaluation.subjects import format_subject_scores


def main() -> None:
    parser = CommandParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DAVIS")
    add_model_options(parser)
    args = parser.parse_args()
    model = build_model_spec(args).load()
    for line in format_subject_scores(args.root, model):
        print(line)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
