"""`tokenmill tune`."""

import itertools
import statistics
from collections.abc import Sequence

from tokenmill.backends.tuning import Choice
from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import EngineFlags
from tokenmill.engine import tuning


def tune(engine: EngineFlags, *, config: ConfigFlag = None) -> None:
    """Time the candidate tiles of the kernels that a model launches, and save the fastest.

    Give the engine's flags that you serve with, and leave the GPU otherwise idle. Later starts
    on this kind of GPU read the choices. Only a quantized checkpoint's weights are downloaded.
    """
    by_file: dict[tuple[str, str], dict[tuple[str, int], Choice]] = {}
    for device, path, choices in tuning.tune(engine):  # Ranks make the same launches.
        by_file.setdefault((device, path), {}).update({(c.kernel, c.rows): c for c in choices})
    for (device, path), chosen in by_file.items():
        _print([chosen[key] for key in sorted(chosen)], device, path)


def _print(choices: Sequence[Choice], device: str, path: str) -> None:
    if not choices:
        print(f"With these options, no kernel of this model has a choice of tiles on {device}.")
        return
    for kernel, group in itertools.groupby(choices, lambda choice: choice.kernel):
        print(f"{kernel}\n{'rows':>8}{'default us':>12}{'chosen us':>12}{'gain':>7}  tile")
        for _, rows, tile, seconds, default, rejected in group:
            before, gain = (
                (f"{default * 1e6:,.1f}", f"{default / seconds:.2f}x") if default else ("-", "-")
            )
            print(f"{rows:>8}{before:>12}{seconds * 1e6:>12,.1f}{gain:>7}  {tile}")
            for other, fault in rejected.items():
                print(f"{'rejected':>39}  {other}: {fault}")
        print()
    gains = [c.default_seconds / c.seconds for c in choices if c.default_seconds] or [1.0]
    print(
        f"Tuned {len(choices)} launches on {device}. {sum(gain > 1 for gain in gains)} are faster "
        f"than by default; the geometric mean of all gains is "
        f"{statistics.geometric_mean(gains):.2f}x.\nSaved to {path}"
    )
