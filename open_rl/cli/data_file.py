"""Reads the arguments with which `open-rl mask` and `open-rl score` name their data."""

from argparse import Namespace

from open_rl.config import DataSource
from open_rl.config.file import validate


def data_source(args: Namespace) -> DataSource:
    given = {key: getattr(args, key) for key in ("limit", "subset", "split", "revision")}
    given["columns"] = dict(pair.partition("=")[::2] for pair in args.columns)
    return validate(DataSource, {"path": args.file, **given}, "the arguments")
