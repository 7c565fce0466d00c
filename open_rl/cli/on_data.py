"""The commands that take a data file."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from open_rl.config import DataSource


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    mask, score = add("mask", _mask), add("score", _score)
    for command in (mask, score):
        command.add_argument("file", metavar="FILE", help="a data file, glob, folder or Hub path")
        command.add_argument("--json", action="store_true", help="print an object for each row")
        command.add_argument("--limit", metavar="N", type=int, help="read only the first rows")
        command.add_argument("--subset", metavar="NAME", help="of a Hub dataset")
        command.add_argument("--split", metavar="NAME", help="of a Hub dataset (default: train)")
        command.add_argument("--revision", metavar="REV", help="a Hub branch, tag or commit")
        command.add_argument(
            "--columns",
            metavar="NAME=COLUMN",
            action="append",
            default=[],
            help="read a column under another name, such as answer=label; may be repeated",
        )
    mask.add_argument("--model", metavar="M", required=True, help="only its tokenizer is read")
    mask.add_argument("--template", metavar="FILE", help="a chat template in place of the model's")
    mask.add_argument(
        "--option",
        metavar="key=value",
        action="append",
        default=[],
        help="for the template, such as enable_thinking=false",
    )
    score.add_argument(
        "--reward",
        metavar="R",
        action="append",
        help="a name, or an entry in YAML; may be repeated (default: by each row's dataset)",
    )


def _source(args: argparse.Namespace) -> "DataSource":
    from open_rl.config import DataSource
    from open_rl.config.file import validate

    given = {key: getattr(args, key) for key in ("limit", "subset", "split", "revision")}
    given["columns"] = dict(pair.partition("=")[::2] for pair in args.columns)
    return validate(DataSource, {"path": args.file, **given}, "the arguments")


def _mask(args: argparse.Namespace) -> None:
    """show which tokens of each conversation are trained"""
    from open_rl.cli.mask_view import show_masks
    from open_rl.config import ChatConfig
    from open_rl.config.file import parse_option, validate
    from open_rl.model.source import open_chat

    pairs = (option.partition("=") for option in args.option)
    options = {key: parse_option(value) for key, _, value in pairs}
    config = validate(ChatConfig, {"template": args.template, "options": options}, "the arguments")
    show_masks(_source(args), open_chat(args.model, config), as_json=args.json)


def _score(args: argparse.Namespace) -> None:
    """score rows that carry a `completion`"""
    from open_rl.cli.score_file import score_file
    from open_rl.config import RewardConfig
    from open_rl.config.file import parse_yaml, validate

    given = [parse_yaml(r, "--reward") if r.startswith("{") else r for r in args.reward or ["auto"]]
    rewards = [validate(RewardConfig, reward, "--reward") for reward in given]
    score_file(_source(args), rewards, as_json=args.json)
