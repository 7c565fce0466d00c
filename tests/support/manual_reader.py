"""Follows a page of the manual in an empty folder, with stand-ins for what a reader would bring."""

import argparse
import ast
import asyncio
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import torch
import yaml
from aiohttp import web
from transformers import Qwen3Config, Qwen3ForCausalLM

import forks
import scripted
import tiny
from open_rl import cli, load_config, make_plan
from open_rl.cli.parser import parse_args
from open_rl.cli.summary import describe_plan
from open_rl.config.file import parse_yaml
from paths import ROOT

HUB_MODEL = r"\b(?:allenai|HuggingFaceTB|meta-llama|Qwen)/[\w.-]+"
FILE_TOOLS = {"cat", "cp", "cut", "grep", "head", "ls", "mkdir", "mv", "sort", "tail", "wc"}
# With every column that a built-in reward or an example reads.
ROW = {
    "question": "What is 0 + 1?",
    "answer": "1",
    "completion": "It is 1.",
    "choices": ["zero", "one"],
    "tests": ["assert add(0, 1) == 1"],
    "text": "What is 0 + 1?",
    "label": "1",
    "max_words": 5,
    "seed": 1,
    "dataset": "math",
}
FEW_SAMPLES = [
    "rollout.prompts_per_step=2",
    "rollout.samples_per_prompt=2",
    "rollout.max_tokens=16",
    "rollout.max_turns=2",
    "rollout.drop_equal_rewards=false",  # A random model's rewards are all equal.
    "eval.max_tokens=4",
]
ARGUMENTS = {"string": "a", "integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


def save_model(folder):
    """Unlike tiny's, it spells any text, calls tools, and has room for the recipes' replies."""
    template = (ROOT / "configs" / "tool_use" / "chat_template.jinja").read_text()
    tokenizer = tiny.bytewise_tokenizer("{#- enable_thinking -#}" + template)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads)).save_pretrained(
        folder
    )
    return folder


def servers():
    """One web application that is both a judge and an OpenEnv server."""

    def answering(body):
        async def handle(_):
            return web.json_response(body)

        return handle

    async def session(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for _ in socket:
            data = {"observation": {"text": "Say hello."}, "reward": 1.0, "done": True}
            await socket.send_json({"type": "observation", "data": data})
        return socket

    verdict = {"choices": [{"message": {"content": "Score: 7"}, "finish_reason": "stop"}]}
    schema = {"action": {"properties": {"message": {}}}, "observation": {}}
    app = web.Application()
    app.router.add_post("/v1/chat/completions", answering(verdict))
    app.router.add_get("/schema", answering(schema))
    app.router.add_get("/ws", session)
    return app


def forked(function, *args, **env):
    """Calls it in a new process, and gives what that printed. It must end with status 0."""
    result = forks.run(function, *args, **env)
    assert result.returncode == 0, f"{args}:\n{result.stdout}{result.stderr}"
    return result.stdout + result.stderr


def _run_script(*argv):
    sys.argv = list(argv)
    sys.path.insert(0, os.getcwd())
    runpy.run_path(argv[0], run_name="__main__")


def parse_only(module, *arguments):
    """Runs a module until its own parser has accepted the arguments."""
    parse = argparse.ArgumentParser.parse_args
    argparse.ArgumentParser.parse_args = lambda parser: (parse(parser), sys.exit(0))
    sys.argv = [module, *arguments]
    sys.path.insert(0, str(ROOT))
    runpy.run_module(module, run_name="__main__")
    return "it parsed no arguments"


async def _tool_schemas(plan):
    async with plan.episode_runner() as episode_runner:
        return {tool["function"]["name"]: tool["function"] for tool in episode_runner.tools}


def _plan_and_call_tools(path):
    """Planning runs the env and scores a reply, as in `open-rl check`, but calls no tool."""
    plan = make_plan(load_config(path))
    print(*describe_plan(plan), sep="\n")
    own = {tool.rpartition(":")[2] for tool in plan.config.tools if ":" in tool}
    schemas = asyncio.run(_tool_schemas(plan)) if own else {}
    for name in own:
        wanted = schemas[name]["parameters"]
        given = {k: ARGUMENTS[wanted["properties"][k]["type"]] for k in wanted.get("required", ())}
        call = json.dumps({"name": name, "arguments": given})
        ((episode, _),) = scripted.run(plan, [f"<tool_call>{call}</tool_call>", "1"])
        result = episode.text.messages[1]
        assert result["role"] == "tool" and not result["content"].startswith("Error:"), result


class Reader:
    """Works in the current folder. `finished_run` gives a run folder to copy."""

    def __init__(self, model, server, finished_run):
        self._model, self._server, self._finished_run = model, server, finished_run
        for name in ("configs", "scripts"):
            shutil.copytree(ROOT / name, name)
        # The scripts call this. It gives their arguments back, to be run like any other command's.
        (program := Path(".venv/bin/open-rl")).parent.mkdir(parents=True)
        program.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
        program.chmod(0o755)

    def save(self, file, language, text):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        text = self._local(text)
        Path(file).write_text(self._completed(text) if language == "yaml" else text)

    def config(self, file, *, train):
        self._supply_for(file)
        if train:
            self.open_rl("train", file)
        else:
            forked(_plan_and_call_tools, file)

    def script(self, file, *arguments):
        # The script makes its `run_dir` itself, so no finished run is put there.
        source = re.sub(r'"run_dir": "[^"]*"', '"run_dir": ""', Path(file).read_text())
        texts = (node.value for node in ast.walk(ast.parse(source)) if type(node) is ast.Constant)
        names = [text for text in texts if isinstance(text, str)]
        self._supply([*names, *arguments])
        for name in filter(re.compile(r"[\w./-]+\.yaml").fullmatch, [*names, *arguments]):
            self._supply_for(name)
        forked(_run_script, file, *arguments)

    def command(self, line):
        lexer = shlex.shlex(self._local(line), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        program, *rest = words = list(lexer)
        chained = [i for i, word in enumerate(words) if word in ("|", "||", "&&", ";", "&", ">")]
        if {program, *(words[i + 1] for i in chained if words[i] != ">")} <= FILE_TOOLS:
            self._supply(rest)
            subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)
        elif program == "open-rl" and not chained:
            self.open_rl(*rest)
        elif program == "python" and rest[0].endswith(".py") and not chained:
            self.script(*rest)
        elif program.startswith("scripts/") and not chained:
            self.open_rl(*subprocess.check_output(words, text=True).splitlines())
        else:
            raise AssertionError(f"nothing runs `{line}`; see NOT_RUN in test_manual.py")

    def open_rl(self, *words):
        args, command = parse_args(words), words[0]
        self._supply(words, runs=command != "init" and "config" not in args)
        if "config" in args:
            config = self._supply_for(args.config, args.overrides)
            run = Path(config.run_dir or f"runs/{Path(args.config).stem}")
            if command == "train" and config.resources.gpus_per_node:
                command = "check"
            elif command in ("train", "eval"):
                words = [*words, *_shrunk(config)]
            elif run.exists():  # It was trained with these, and would refuse others.
                words = [*words, *([] if config.supervised else FEW_SAMPLES)]
        if "dry_run" in args:  # Or it would reach a scheduler or a service. So might sinfo.
            forked(cli.main, [*words, "--dry-run"], PATH=os.getcwd())
            return
        printed = forked(cli.main, [command, *words[1:]])
        if command == "train":
            last = tiny.read_jsonl(run / "metrics.jsonl")[-1]
            assert last["tokens/trained"] and not last.get("reward/errors"), printed

    def _local(self, text):
        return re.sub(r"https?://[^/\s\"',}\]]+", self._server, text)

    def _completed(self, fragment):
        settings = parse_yaml(fragment, "the block")
        base = {"model": str(self._model), "steps": 1}
        if not ({"model", "env", "objective"} & settings.keys()):
            base["reward"] = "exact"  # The default's verifier takes a second to start.
        data = {"train": "train.jsonl"} | ({} if "data" in settings else {"eval": "test.jsonl"})
        return yaml.safe_dump(base | settings | {"data": data | settings.get("data", {})})

    def _supply(self, words, *, runs=True):
        """Makes what a command or script names, unless the page has made it."""
        for word in (word.rpartition("=")[2] for word in words):
            if (run := re.match(r"runs/[\w-]+", word)) and not Path(run[0]).exists():
                if runs:
                    shutil.copytree(self._finished_run(), run[0])
                    self._supply([load_config(f"{run[0]}/config.yaml").model])
            elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", word) or Path(word).exists():
                continue
            elif re.fullmatch(HUB_MODEL, word):  # A folder is preferred to the Hub's model.
                Path(word).parent.mkdir(exist_ok=True)
                Path(word).symlink_to(self._model)
            elif re.fullmatch(r"[\w-]+\.yaml", word):
                self.save(word, "yaml", "{}")
            elif re.fullmatch(r"[\w-]+\.jsonl", word):
                tiny.write_jsonl(Path(word), [ROW] * 2)

    def _supply_for(self, file, overrides=()):
        config = load_config(file, overrides)
        rows = [ROW | {"dataset": name} for reward in config.reward for name in reward.datasets]
        for source in [*config.data.train, *config.data.eval]:
            path = Path(source.path)
            missing = not (source.path.startswith(("seeds:", "/", "configs/")) or path.exists())
            made_here = path.is_file() and json.dumps(ROW).encode() in path.read_bytes()
            if missing or made_here:
                _write_data(path, source.subset, [ROW, ROW, *rows])
        settings = config.model_dump_json(exclude={"run_dir"})
        self._supply(re.findall(rf'"({HUB_MODEL}|runs/[^"]+)"', settings))
        return config


def _shrunk(config):
    """Overrides for one small step on this machine, which sends nothing anywhere."""
    sets = [source.model_dump() | {"limit": 2} for source in config.data.eval]
    overrides = ["steps=1", f"data.eval={json.dumps(sets)}", "resources={}", "actor={}"]
    overrides += ["checkpoint.copy_to=null", *(["wandb.mode=offline"] if config.wandb else [])]
    return overrides if config.supervised else overrides + FEW_SAMPLES


def _write_data(path, subset, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(pyarrow.Table.from_pylist(rows).drop(["choices", "tests"]), path)
    elif path.suffix in (".jsonl", ".json"):
        tiny.write_jsonl(path, rows)
    else:  # A folder is preferred to the Hub's dataset.
        path.mkdir()
        tiny.write_jsonl(path / "rows.jsonl", rows)
        files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "test")]
        card = {"configs": [{"config_name": subset or "default", "data_files": files}]}
        (path / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
