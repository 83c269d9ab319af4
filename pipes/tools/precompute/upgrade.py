"""Keeping the results that release 0.2 stored, although keys and defaults have changed since."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain, combinations
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import RecipeError
from ...order.hashing import key_of
from ...stored import precomputed as layout
from ...stored.precomputed import FINGERPRINT, PrecomputedFolder
from .inputs import Inputs


def with_old_results(inputs: Inputs, folder: PrecomputedFolder) -> Inputs:
    """List a sample under the fingerprint of its old key, if the folder has a result for that."""
    if inputs.old_fingerprints is None:
        return inputs
    samples, is_stored = inputs.samples, pa.array(folder.results.find(inputs.old_fingerprints) >= 0)
    column = pc.if_else(is_stored, inputs.old_fingerprints, samples[FINGERPRINT]).combine_chunks()
    return replace(inputs, samples=samples.set_column(samples.column_names.index(FINGERPRINT), FINGERPRINT, column))


def refuse_changed_defaults(inputs: Inputs, folder: PrecomputedFolder) -> None:
    """Raise if the folder's results are stale only because defaults have changed. Encoding again can take days."""
    if not inputs.changed_defaults or not folder.sample_lists:
        return
    stored = layout.about(folder.samples())
    if "rules" in stored or stored["version"] != inputs.about["version"] or stored["stages"] == inputs.about["stages"]:
        return
    # The folder has only a digest of its stages, and the user may have given some of today's defaults explicitly.
    names = list(inputs.changed_defaults)
    for reset in chain.from_iterable(combinations(names, count) for count in range(1, len(names) + 1)):
        settings = [[[[_without(x, reset), noise] for x, noise in stages], rest] for stages, rest in inputs.settings]
        if f"{key_of(settings):016x}" == stored["stages"]:
            arguments = ", ".join(f"{stage}({name}={inputs.changed_defaults[stage, name]!r})" for stage, name in reset)
            raise RecipeError(
                f"{folder} was written by release 0.2, and defaults have changed since, so every sample would be "
                f"encoded again. To keep its results, give {arguments}, or the same to the recipe. To encode with the "
                "new defaults, give a new `version`. CHANGELOG.md says what they correct."
            )


def _without(settings: Any, arguments: Collection[tuple[str, str]]) -> Any:
    if not isinstance(settings, list):  # a user's stage that is no dataclass
        return settings
    stage, given = settings
    return [stage, {name: value for name, value in given.items() if (stage, name) not in arguments}]
