"""Every family of Transformers, shrunken: its gradients on each back end against plain torch's.

Each family gets one update of plain SGD through `to_graph` and `train`, on five padded rows in
micro-batches of two. The change in each weight must be the gradient of the model's own loss.

  matches    so it is, and the loss agrees too
  refused    a UserError came before any weight had changed
  crashed    any other error, or the limit on time or memory
  WRONG      it trained without complaint, to another result
  not built  plain torch cannot train the shrunken model, so ipu-lm was not tried

Results are kept in --results as they come, and a second run does only what is missing there.
"""

from __future__ import annotations

import gc
import json
import logging
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, Callable, Sequence

import torch
import transformers

import ipu_lm
from benchmarks.support.arguments import Parser
from benchmarks.support.families import Family, build, families, loss_and_gradients
from benchmarks.support.models_page import (
    CRASHED,
    MATCHES,
    NOT_BUILT,
    OUTCOMES,
    REFUSED,
    WRONG,
    page,
)
from benchmarks.support.processes import use_one_thread

EXECUTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"layers_per_phase": 1},
    "popxl": {"layers_per_phase": 1, "emulate": True, "executable_cache_dir": None},
    "poptorch": {"emulate": True, "executable_cache_dir": None},
}
# So large that a weight's change is not lost in the weight's own rounding.
RATE = 2.0**14
TOLERANCE, NOISE = 1e-3, 2e-6  # as shares of a gradient's largest element, and of the model's
MEMORY_BYTES = 6 * 2**30
_SGD = {"optimizer": "sgd", "weight_decay": 0, "gradient_clipping": 0, "learning_rate": RATE}


def first_difference(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> str:
    """The gradient nearest to the loss that differs, in words, or nothing."""
    sizes = {name: each.abs().max().item() for name, each in expected.items() if each.numel()}
    floor = NOISE * max(sizes.values())
    for name, size in reversed(sizes.items()):
        error = (found[name] - expected[name]).abs().max().item()
        if not error <= TOLERANCE * size + floor:
            return f"the gradient of {name} is off by {error:.2g}, of at most {size:.2g}"
    return ""


def compare(model: Any, graph: Any, batch: Any, expected: Any, backend: str) -> tuple[str, str]:
    """Train for one update, which ruins the model, and judge the result."""
    loss, gradients = expected
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    settings = {"backend": backend, "precision": "float32", "micro_batch_size": 2}
    settings.update(_SGD, **EXECUTIONS[backend], global_batch_size=len(batch["labels"]))
    (found_loss,) = ipu_lm.train(graph, batch, shuffle=False, **settings).losses
    found = {name: (before[name] - each.detach()) / RATE for name, each in model.named_parameters()}
    difference = first_difference(found, gradients)
    if not abs(found_loss - loss) <= 1e-4 * abs(loss):
        difference = f"the loss is {found_loss:.6g}, not {loss:.6g}"
    return (WRONG, difference) if difference else (MATCHES, "")


def outcome_of(error: BaseException) -> tuple[str, str]:
    message = " ".join(str(error).split())
    if isinstance(error, ipu_lm.UserError):
        return REFUSED, message
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        CRASHED,
        f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {message}",
    )


class Sweep:
    """Tries families in forked processes, which share the imports and can safely die."""

    def __init__(self, results: Path, seconds: int, verbose: bool) -> None:
        self._path, self._seconds, self._verbose = results, seconds, verbose

    def results(self) -> dict[tuple[str, str], dict[str, Any]]:
        """The latest for each family and back end."""
        lines = self._path.read_text("utf-8").splitlines() if self._path.exists() else []
        return {(each["family"], each["backend"]): each for each in map(json.loads, lines)}

    def try_family(self, family: Family, backends: Sequence[str]) -> None:
        self._in_child(family, backends, lambda: self._build_and_try(family, backends))

    def _build_and_try(self, family: Family, backends: Sequence[str]) -> None:
        try:
            model, batch = build(family)
        except Exception as error:
            self._keep(family, backends, NOT_BUILT, outcome_of(error)[1])
            return
        expected = loss_and_gradients(model, batch)  # before ipu-lm has seen the model
        graph = ipu_lm.to_graph(model, batch)
        for backend in backends:

            def train(backend: str = backend) -> None:
                self._keep(family, [backend], *compare(model, graph, batch, expected, backend))

            self._in_child(family, [backend], train)

    def _in_child(self, family: Family, backends: Sequence[str], work: Callable[[], None]) -> None:
        sys.stdout.flush()
        child = os.fork()
        if child == 0:
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_CPU, (self._seconds, self._seconds + 1))
                resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
                work()
            except Exception as error:
                if self._verbose:
                    traceback.print_exc()
                self._keep(family, backends, *outcome_of(error))
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        if os.WIFSIGNALED(status):
            self._keep(family, backends, CRASHED, signal.strsignal(os.WTERMSIG(status)) or "")

    def _keep(self, family: Family, backends: Sequence[str], outcome: str, why: str) -> None:
        result = {"family": family.name, "head": family.head, "outcome": outcome, "why": why}
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({**result, "backend": each}) + "\n" for each in backends)
        figures = f"{family.name:32}{' '.join(backends):20}{time.process_time():5.1f} s"
        print(f"{figures}  {outcome} {why[:160]}", flush=True)


def import_what_is_slow(backends: Sequence[str]) -> None:
    """By trying one family in this process, so that no child pays for the imports."""
    model, batch = build(families()["bert"])
    graph = ipu_lm.to_graph(model, batch)
    for backend in backends:
        ipu_lm.train(graph, batch, learning_rate=0.0, backend=backend, **EXECUTIONS[backend])
    gc.freeze()  # A child's collections would copy every page.


def main() -> int:
    known = families()
    parser = Parser(__doc__)
    parser.option("families", ["all"], "model types", quick=["gpt2"])
    parser.option("backends", list(EXECUTIONS), "which", choices=EXECUTIONS)
    parser.option("results", "runs/model_sweep.jsonl", "a file", quick="runs/quick_sweep.jsonl")
    choices = ["none", "all", *OUTCOMES]
    parser.option("again", ["none"], "outcomes to try again", quick=["all"], choices=choices)
    parser.option("seconds", 60, "of CPU time for each try")
    parser.add_argument("--page", help="write the manual's list of families to this file")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    arguments = parser.parse()
    names = list(known) if arguments.families == ["all"] else arguments.families
    if unknown := [name for name in names if name not in known]:
        parser.error(f"this Transformers has no {', '.join(unknown)} with a head that is tried")

    use_one_thread()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.disable(logging.WARNING)
    Path(arguments.results).parent.mkdir(parents=True, exist_ok=True)
    sweep = Sweep(Path(arguments.results), arguments.seconds, arguments.verbose)
    again = OUTCOMES if "all" in arguments.again else arguments.again
    done = {key for key, result in sweep.results().items() if result["outcome"] not in again}
    import_what_is_slow(arguments.backends)
    for name in names:
        if backends := [each for each in arguments.backends if (name, each) not in done]:
            sweep.try_family(known[name], backends)

    results = sweep.results()
    outcomes = {
        each: [results[name, each]["outcome"] for name in names] for each in arguments.backends
    }
    for backend, found in outcomes.items():
        print(f"{backend}:", ", ".join(f"{found.count(each)} {each}" for each in OUTCOMES))
    if arguments.page:
        Path(arguments.page).write_text(page(results, known), "utf-8")
    return int(any(WRONG in found for found in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
