"""Builds a loader from a recipe or a YAML file, for a trainer that has a configuration of its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any

from ..config.load import Config, load_parts
from ..config.options import LOADER_OPTIONS
from ..config.remote import CONSENT
from ..core.stage import DeviceStage, Stage
from ..errors import RecipeError
from ..loader import Loader
from ..messages import format_list
from ..pipe import Pipe, first_batch_stage
from ..plan.chain import Chain, needs_trainer


def configured_loader(
    source: Config,
    options: Mapping[str, Any] | None,
    *,
    required: Mapping[str, int],
    defaults: Mapping[str, Any],
    adapt: Callable[[Any], Any],
    sample_stages: Sequence[Stage] = (),
) -> Loader:
    """Return the loader for the user's `source` and `options`.

    Args:
        required: the batch size and the Loader's options that the trainer relies on. The user cannot contradict them.
        defaults: options and params that the user may override. A recipe gets only the params that it takes.
        adapt: makes the trainer's batch, after all of the user's stages but before pinning and moving
        sample_stages: these follow the user's sample stages
    """
    options = dict(options or {})
    consent = options.pop(CONSENT, False)
    pipe, given = load_parts(source, options, consent, defaults)
    chain = Chain(pipe.stages)
    _check_conflicts(chain, given | {"batch_size": chain.order.size}, required, sample_stages)
    if chain.order.budget is None and chain.order.packing is None:
        pipe = pipe.batch(required["batch_size"])
    stages, end = list(pipe.stages), first_batch_stage(pipe.stages)
    stages[end:end] = sample_stages
    end = next((place for place, stage in enumerate(stages) if isinstance(stage, DeviceStage)), len(stages))
    chain = Chain(stages[:end])
    pipe = Pipe(stages[:end]) if chain.collation else Pipe(stages[:end]).collate()
    pipe = pipe.map(adapt, in_workers=not any(map(needs_trainer, chain.after)))
    given |= {name: value for name, value in required.items() if name in LOADER_OPTIONS}
    return Loader(Pipe([*pipe.stages, *stages[end:]]), **given)


def _check_conflicts(
    chain: Chain, given: Mapping[str, Any], required: Mapping[str, int], sample_stages: Sequence[Stage]
) -> None:
    for name, value in required.items():
        if given.get(name) not in (None, value):
            raise RecipeError(f"the data has {name}={given[name]}, but the trainer needs {value}. Remove the data's.")
    earlier = [stage for stages in chain.sample_stages() for stage, _ in stages]
    for stage, added in product(earlier, sample_stages):
        if type(stage) is type(added) and set(stage.declare().writes) & set(added.declare().writes):
            raise RecipeError(
                f"the data has {stage.describe()}, and the trainer's settings add {added.describe()}. Remove one."
            )


def require_fields(batch: Any, names: Collection[str], trainer: str) -> None:
    found = list(batch) if isinstance(batch, Mapping) else []
    if missing := [name for name in names if name not in found]:
        raise RecipeError(
            f"{trainer} reads {format_list(missing)}, but the batch has {format_list(found) or 'no named fields'}. "
            "Name the fields with select or rename, in the pipe or in the option extra_stages."
        )
