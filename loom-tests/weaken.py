#!/usr/bin/env python3
"""Shows that the loom models can fail.

In a scratch copy, weakens each non-relaxed ordering and removes each fence in turn, and looks for a
model that fails. The copy is built once, with a switch at every site.

usage: weaken.py [PART-OF-A-NAME...]

MODELS=REGEX tries only the models whose names match. A site that they catch is caught, but one that
survives them may yet fail another.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRATCH = ROOT / "target" / "weaken"
SITE = re.compile(
    r"(?P<fence>\bfence\(\w+\)|membarrier::light\(\))"
    r"|(?P<heavy>membarrier::heavy\(\))"
    r"|\b(?P<order>Acquire|Release|AcqRel|SeqCst)\b"
)
WEAKER = {"AcqRel": ["Acquire", "Release"], "SeqCst": ["AcqRel"]}
SWITCH = """
fn weakened(site: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("WEAKEN").unwrap().parse().unwrap());
    *CHOSEN == site
}
"""


@dataclass(frozen=True)
class Mutant:
    switch: int
    name: str


def add_switches(path: Path, mutants: list[Mutant]) -> None:
    """Rewrites one file, and lists its mutants by file, function and change."""
    function = ""
    seen: Counter[str] = Counter()

    def switch(change: str) -> str:
        name = f"{path.relative_to(SCRATCH / 'src')} {function}: {change}"
        seen[name] += 1
        ordinal = f" #{seen[name]}" if seen[name] > 1 else ""
        mutants.append(Mutant(len(mutants) + 1, name + ordinal))
        return f"crate::weakened({len(mutants)})"

    def rewrite(site: re.Match[str]) -> str:
        text = site[0]
        if site["fence"]:
            return f"if !{switch(f'no {text}')} {{ {text} }}"
        if site["heavy"]:
            return f"({switch(f'no {text}')} || {text})"
        for weaker in WEAKER.get(site[0], ["Relaxed"]):
            chosen = switch(f"{site[0]} to {weaker}")
            text = f"if {chosen} {{ core::sync::atomic::Ordering::{weaker} }} else {{ {text} }}"
        return text

    lines = path.read_text().splitlines()
    for number, line in enumerate(lines):
        if (
            line.lstrip().startswith("//")
            or "atomic::Ordering::" in line
            or "    Ordering::{" in line
        ):
            continue
        if found := re.search(r"\bfn (\w+)", line):
            function = found[1]
        lines[number] = SITE.sub(rewrite, line)
    path.write_text("\n".join(lines))


def build() -> tuple[str, list[Mutant]]:
    for folder in ["src", "loom-tests", "tests", "benches", "examples", "docs"]:
        shutil.rmtree(SCRATCH / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, SCRATCH / folder, ignore=shutil.ignore_patterns("target"))
    for file in ["Cargo.toml", "Cargo.lock"]:
        shutil.copy(ROOT / file, SCRATCH)
    mutants: list[Mutant] = []
    for path in sorted((SCRATCH / "src").rglob("*.rs")):
        # The models have a twin of `sync`.
        if path.parent.name != "sync":
            add_switches(path, mutants)
    with (SCRATCH / "loom-tests/src/lib.rs").open("a") as root:
        root.write(SWITCH)
    command = "cargo test -q -p loom-tests --no-run --message-format=json-render-diagnostics"
    output = subprocess.check_output(command.split(), cwd=SCRATCH, text=True)
    programs = (json.loads(line).get("executable") for line in output.splitlines())
    return next(filter(None, programs)), mutants


def passes(program: str, model: str, switch: int, depth: int) -> bool:
    settings = {"WEAKEN": str(switch), "LOOM_DEPTH": str(depth), "RUST_BACKTRACE": "0"}
    command = [program, "--exact", model]
    run = subprocess.run(
        command, env={"LOOM_DEPTH": "0"} | os.environ | settings, capture_output=True, check=False
    )
    return run.returncode == 0


def quickest_first(program: str) -> list[str]:
    """The models, which must all pass with nothing weakened."""
    listing = subprocess.check_output([program, "--list"], text=True)

    def seconds(model: str) -> float:
        start = time.monotonic()
        if not passes(program, model, 0, -1):
            sys.exit(f"{model} fails as it is")
        return time.monotonic() - start

    models = re.findall(r"^(\S+): test$", listing, re.MULTILINE)
    return sorted(filter(re.compile(os.environ.get("MODELS", "")).search, models), key=seconds)


def main() -> int:
    reasons: dict[str, str] = tomllib.loads((ROOT / "loom-tests/survivors.toml").read_text())
    program, mutants = build()
    if unknown := reasons.keys() - {mutant.name for mutant in mutants}:
        sys.exit(f"survivors.toml names sites that do not exist: {sorted(unknown)}")
    models = quickest_first(program)

    def judge(mutant: Mutant) -> str:
        excused = mutant.name in reasons
        trials = ((model, depth) for depth in ([-1] if excused else [-1, 0]) for model in models)
        failed = next((m for m, d in trials if not passes(program, m, mutant.switch, d)), None)
        if failed:
            verdict = "NEEDLESS EXCUSE" if excused else "caught"
        else:
            verdict = "excused" if excused else "SURVIVED"
        print(f"{verdict:9} {mutant.name}" + (f"  ({failed})" if failed else ""), flush=True)
        return verdict

    parts = sys.argv[1:] or [""]
    chosen = [mutant for mutant in mutants if any(part in mutant.name for part in parts)]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        verdicts = Counter(threads.map(judge, chosen))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return 0 if chosen and verdicts.keys() <= {"caught", "excused"} else 1


if __name__ == "__main__":
    sys.exit(main())
