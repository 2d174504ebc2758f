"""Hours on a device for each model, from what a sweep or `bench` measured, or else from a card's peak."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from dp_sweeps.law.law import Law, Throughput
from dp_sweeps.planning.candidates import Model
from dp_sweeps.spec import Count, InputError, Positive, as_input_error, flag, suggestion
from dp_sweeps.store.curves import example_flops
from dp_sweeps.store.files import Location

ASSUMED_SHARE = 0.3  # of the peak, in the FLOPs that a plan counts


class Card(NamedTuple):
    name: str
    peak_flops_per_s: float
    memory: float  # in GB


# A bare name stands for the SXM form, and for the least memory that it is sold with.
CARDS = (
    Card("B200", 2250e12, 180),
    Card("H200", 989e12, 141),
    Card("H100", 989e12, 80),
    Card("H100 NVL", 835e12, 94),
    Card("H100 PCIe", 756e12, 80),
    Card("A100", 312e12, 40),
    Card("A100 80GB", 312e12, 80),
    Card("L40S", 362e12, 48),
    Card("A40", 149.7e12, 48),
    Card("A6000", 154.8e12, 48),
    Card("A10", 125e12, 24),
    Card("L4", 121e12, 24),
    Card("RTX 5090", 209.5e12, 32),
    Card("RTX 4090", 165.2e12, 24),
    Card("RTX 3090", 71e12, 24),
    Card("V100", 15.7e12, 16),
    Card("T4", 8.1e12, 16),
)


def card_named(name: str | None) -> Card | None:
    """The card as a user or `nvidia-smi` names it: h100, RTX4090, NVIDIA A100-SXM4-80GB."""
    named = [card for card in CARDS if _words(card.name) <= _words(name or "")]
    return max(named, key=lambda card: len(_words(card.name)), default=None)


def is_called(device: str, typed: str) -> bool:
    """Whether `typed` is part of a measured device's name. A card's is whole words: an L4 is no L40S."""
    if card_named(typed):
        return _words(typed) <= _words(device)
    return typed.strip().casefold() in device.casefold()


def _words(name: str) -> set[str]:
    plain = re.sub(r"nvidia|geforce|tesla|rtx", " ", name.casefold()).replace(" gb", "gb")
    return set(re.findall(r"[a-z0-9]+", plain))


@dataclass(frozen=True)
class Speed:
    device: str
    hours_per_example: dict[Model, float]  # on one device
    guessed: Collection[Model] = ()  # the models whose cost lies outside that of all that were timed
    assumed_share: float | None = None  # of the published peak, where nothing was timed

    def warnings(self, model: Model) -> Iterator[str]:
        measure = f"run `dp-sweeps bench --json` on the card and pass the output as {flag('throughput')}."
        if self.assumed_share and (card := card_named(self.device)):
            yield (
                f"The hours assume {self.assumed_share:.0%} of the {card.name}'s published peak of "
                f"{card.peak_flops_per_s / 1e12:,g} TFLOP/s, and a small model reaches far less. To measure "
                f"it, {measure}"
            )
        if self.device.casefold() == "cpu":
            yield f"The speed was measured on a CPU, so these are hours of one core. For a GPU, {measure}"
        if model in self.guessed:
            yield "No model of this size and sequence length was timed, so its hours are a guess."


def speed_of(
    law: Law | None, models: list[Model], bench: list[Throughput] | None, device: str | None, required: bool
) -> Speed | None:
    """The speed on `device`, or on the only measured one. Unless it is `required`, it may be `None`."""
    causal = any(model.shape and model.shape.causal for model in models)
    alike = [row for row in bench or () if row.model.startswith("Decoder") == causal]
    rows = alike or bench or (law.throughput if law else ())
    devices = sorted({row.device for row in rows})
    if device:
        named = [name for name in devices if name.casefold() == device.strip().casefold()]
        chosen = named or [name for name in devices if is_called(name, device)]
        if not (chosen or bench) and (card := card_named(device)):
            flops_per_hour = ASSUMED_SHARE * card.peak_flops_per_s * 3600
            assumed = {model: model.example_flops / flops_per_hour for model in models}
            return Speed(card.name, assumed, assumed_share=ASSUMED_SHARE)
    else:
        chosen = [name for name in devices if name != "cpu"] or devices
    if len(chosen) != 1:
        if not required:
            return None
        known = devices if bench else [*devices, *(card.name for card in CARDS)]
        raise InputError(
            f"Hours and prices need the speed of one device.{suggestion(device or '', known)} Choose "
            f"{flag('device')} from {', '.join(known)}. Or pass the output of `dp-sweeps bench --json` as "
            f"{flag('throughput')}, or give {flag('flops')} alone.",
            field="device",
        )
    # A sweep's example is all that one individual gives to a step, and `bench` times single sequences.
    sequences = law.sequences_per_step if law and bench else 1
    by_flops, by_name = {}, {}
    for row in rows:
        if row.device == chosen[0]:
            flops = example_flops(law.provenance if law else None, row.model, row.params, row.seq_len)
            by_flops[flops] = by_name[row.model, flops] = sequences * row.devices / row.examples_per_s / 3600
    timed = sorted(by_flops)
    wanted = np.array([model.example_flops for model in models])
    hours = np.exp(np.interp(np.log(wanted), np.log(timed), np.log([by_flops[flops] for flops in timed])))
    # A smaller model than any timed is taken to be no faster, and a larger one slower in proportion.
    hours *= np.maximum(wanted / timed[-1], 1)
    # Models with different frozen parts can cost the same FLOPs and differ in speed, so prefer their own.
    own = {
        model: float(by_name.get((model.name, model.example_flops), interpolated))
        for model, interpolated in zip(models, hours, strict=True)
    }
    guessed = [model for model in models if not timed[0] / 1.1 <= model.example_flops <= timed[-1] * 1.1]
    return Speed(chosen[0], own, guessed)


class _BenchRow(BaseModel):
    engine: str
    model: str
    params: Count
    seq_len: Count
    examples_per_s: Positive | None


class _Bench(BaseModel):
    """What a plan needs of the result of `bench`."""

    device: str
    threads: Positive | None = None  # A GPU has none.
    results: list[_BenchRow]


def read_bench(given: Location | Mapping[str, Any]) -> list[Throughput]:
    """The default engine's rows in the result of `bench`, or in a file of it."""
    source = "The throughput" if isinstance(given, Mapping) else given
    with as_input_error(f"{source} is not the output of `dp-sweeps bench --json`"):
        if isinstance(given, Mapping):
            bench = _Bench.model_validate(given)
        elif given.is_file():
            bench = _Bench.model_validate_json(given.read_bytes().removeprefix(BOM_UTF8))
        else:
            raise InputError(f"There is no throughput file at {given}.", field="throughput")
    devices = (bench.threads or 1) if bench.device == "cpu" else 1
    rows = [
        Throughput(**row.model_dump(exclude={"engine"}), device=bench.device, devices=devices)
        for row in bench.results
        if row.engine == "one-pass" and row.examples_per_s is not None
    ]
    if not rows:
        raise InputError(f"{source} has no speed for the one-pass engine.", field="throughput")
    return rows
