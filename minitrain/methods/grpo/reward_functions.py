"""Call the reward functions as TRL does, but on one group at a time, so that any mesh gives them
the same inputs. The ranks share the groups out."""

import asyncio
import copy
import functools
import inspect
import json
import logging
import math
import random
import statistics
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from minitrain import rng
from minitrain.data.samples import Samples
from minitrain.errors import ConfigError, DataError, listed
from minitrain.methods.grpo.rewards import BUILT_IN
from minitrain.methods.rollouts.objective import Group
from minitrain.plugins import import_named
from minitrain.training.engine import Engine

logger = logging.getLogger(__name__)

OURS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
Rewards = list[float | None]


class RewardFunctions:
    def __init__(self, settings: Any) -> None:
        if not settings.reward_funcs:
            raise ConfigError(
                f"GRPO needs grpo.reward_funcs: some of {listed(BUILT_IN, 'or', 8)}, or your own "
                "as package.module:NAME."
            )
        self.functions: dict[str, Callable] = {}
        for number, name in enumerate(settings.reward_funcs):
            key = f"grpo.reward_funcs[{number}]"
            function = BUILT_IN.get(name) or import_named(key, name, BUILT_IN)
            if not callable(function) or isinstance(function, type):
                raise ConfigError(f'{key} = "{name}" is not a function, nor a callable object.')
            label = name.rpartition(":")[2]
            self.functions[label + f"_{number}" * (label in self.functions)] = function
        self._weights = settings.reward_weights or [1.0] * len(self.functions)
        self._constants, self._columns = settings.reward_kwargs, dict[str, None]()

    def set_columns(self, sources: list[Samples]) -> None:
        """A record that lacks one of the data's columns has None there."""
        self._columns = {k: None for s in sources for record in s.corpus.columns for k in record}
        if twice := self._constants.keys() & {*self._columns, *OURS}:
            raise ConfigError(f"grpo.reward_kwargs.{min(twice)} is a column already. Remove one.")
        given, named = {*self._columns, *self._constants, *OURS} - {"prompt"}, set[str]()
        for label, function in self.functions.items():
            parameters = _keywords(function)[0]
            named |= parameters.keys()
            if lacking := [
                k for k, p in parameters.items() if p.default is p.empty and k not in given
            ]:
                raise ConfigError(
                    f"The reward function {label} needs {listed(map(repr, lacking))}, and is given "
                    f"{listed(map(repr, sorted(given)), limit=40)}. Add a column of that name, or "
                    "set it in grpo.reward_kwargs."
                )
        for key in sorted(self._constants.keys() - named):
            logger.warning("No reward function names grpo.reward_kwargs.%s as an argument.", key)

    def compute(self, groups: list[Group], engine: Engine) -> dict[str, float]:
        """Sets each group's notes `rewards` and `reward`. Returns what `log_metric` was given."""
        world = engine.world
        with world.watch.phase("rewards"):
            with world.control.sync_errors():
                # All are begun before any is waited for, so that async functions overlap.
                calls = [self._begin(group, engine) for group in groups[world.rank :: world.size]]
                own = [finish() for finish in calls]
            by_rank = world.control.gather(own)
        scalars = defaultdict(list)
        for number, group in enumerate(groups):
            rewards, extras, logged = by_rank[number % world.size][number // world.size]
            each = [dict(zip(self.functions, values)) for values in zip(*rewards)]
            group.notes = extras | {"rewards": each, "reward": [*map(self._total, zip(*rewards))]}
            for name, value in logged:
                scalars[name].append(value)
        return {name: statistics.fmean(values) for name, values in scalars.items()}

    def _total(self, rewards: tuple[float | None, ...]) -> float | None:
        terms = [weight * x for weight, x in zip(self._weights, rewards) if x is not None]
        return math.fsum(terms) if terms else None

    def _begin(self, group: Group, engine: Engine) -> Callable[[], tuple]:
        count, extras, logged = len(group.texts), dict[str, list](), list[tuple[str, float]]()
        training, done = engine.config.training, engine.state.number - 1

        def log_extra(column: str, values: Any) -> None:
            if len(values) != count:
                raise ValueError(f"log_extra got {len(values)} values for {count} completions")
            extras[column] = json.loads(json.dumps(list(values), default=str))

        columns = self._columns | group.columns | self._constants
        prompt, texts = columns.pop("prompt"), list[Any](group.texts)
        if not isinstance(prompt, str):
            texts = [[{"role": "assistant", "content": text}] for text in texts]
        results = {}
        for label, function in self.functions.items():
            values = {key: [x] * count for key, x in (columns | {"prompts": prompt}).items()}
            values |= {"completions": texts, "completion_ids": [c.ids for c in group.completions]}
            keywords: dict[str, Any] = copy.deepcopy(values)  # a function may change them
            keywords |= {
                "trainer_state": SimpleNamespace(global_step=done, max_steps=training.steps),
                "log_extra": log_extra,
                "log_metric": lambda name, value: logged.append((name, float(value))),
            }
            named, takes_any = _keywords(function)
            with _blaming(label, group), _seeded(engine, training.seed, done, group.name, label):
                result = function(**{k: x for k, x in keywords.items() if takes_any or k in named})
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(
                        _named(result, label, group), _event_loop()
                    )
                    if training.is_bitwise:  # one at a time, so that its draws are seeded too
                        wait([result])
            results[label] = result
        return lambda: (
            [_checked(*item, group) for item in results.items()],
            extras,
            sorted(logged),
        )


def _keywords(function: Callable) -> tuple[dict[str, inspect.Parameter], bool]:
    """Its named parameters, and whether it takes others too."""
    every = inspect.signature(function).parameters
    named = {k: p for k, p in every.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in every.values())


def _checked(label: str, result: Any, group: Group) -> Rewards:
    result = result.result() if isinstance(result, Future) else result
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, list | tuple) and len(values) == len(group.texts):
        values = [x.item() if getattr(x, "ndim", None) == 0 else x for x in values]
        if all(x is None or (hasattr(x, "__float__") and math.isfinite(x)) for x in values):
            return [x if x is None else float(x) for x in values]
    raise DataError(
        f"The reward function {label} gives {result!r:.200} for {_shown(group)}. It must give a "
        f"list with a finite number, or None, for each of the {len(group.texts)} completions."
    )


async def _named(result: Awaitable, label: str, group: Group) -> Any:
    with _blaming(label, group):
        return await result


@contextmanager
def _blaming(label: str, group: Group) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # as from running a completion that calls exit()
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
        raise DataError(
            f"The reward function {label} raised {error!r:.300} for {_shown(group)}.\n{frames}"
        ) from error


def _shown(group: Group) -> str:
    return f"the prompt {group.name}, {group.columns['prompt']!r:.200}"


@contextmanager
def _seeded(engine: Engine, *key: object) -> Iterator[None]:
    """A function that draws random numbers gets the same ones on any rank."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed := rng.key(*key) % 2**32)
    np.random.seed(seed)
    try:
        with rng.seeding_torch(engine.world.device, *key):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since clients are bound to theirs. A notebook's own is running already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="minitrain-rewards", daemon=True).start()
    return loop
