"""The status of a stream, a `Mix` or `Pack`: format 3. docs/formats.md describes it."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

from tfmpload.batchers.packer import PackedPlan, PackProgress
from tfmpload.batchers.rows import WHOLE
from tfmpload.cursor.status import mix
from tfmpload.cursor.status.fields import (
    MOST_EPOCHS,
    MOST_SEED_BITS,
    STREAM_FORMAT,
    Place,
    Status,
    check_format,
    check_identity,
    count_in,
    damaged,
    field_of,
    has_other_content,
)
from tfmpload.errors import StatusError
from tfmpload.plans.streams import hugging_face
from tfmpload.plans.streams.config import (
    LanePlace,
    Lanes,
    Places,
    Progress,
    Share,
    StreamConfig,
    known,
)
from tfmpload.plans.streams.part import MOST_STATE_CHARACTERS
from tfmpload.plans.streams.plan import StreamPlan
from tfmpload.plans.streams.replica import Carried
from tfmpload.plans.streams.splitting import heir_of
from tfmpload.plans.streams.stream import MOST_LANES, Stream
from tfmpload.sources.content import content_digest
from tfmpload.sources.digest import names_digest

_MOST_NUMBER = 2**60


class StreamCodec:
    """For the places of a `StreamPlan`."""

    _IS_PACKED = False

    def __init__(self, config: StreamConfig, *, adopts_seed: bool) -> None:
        self._adopts_seed, self._config = adopts_seed, config
        streams = [each.by_shard for each in config.streams if each.by_shard]
        self._sources = {
            id(each): (
                _identity_of(each, config),
                content_digest(each.parts if isinstance(each, Stream) else each),
            )
            for each in (*config.sources, *streams)
        }
        members = (*config.sources, *streams) if config.is_mix else ()
        self._readers = {id(each): {"reader": mix.reader_digest(each)} for each in members}

    def encode(self, place: Place, *, ids: bool = False) -> Status:
        if ids:
            raise TypeError(
                "data_ids needs a sized source, without Mix or Pack. To see which items come, "
                "return tfmpload.sample_info().index from load()."
            )
        config, position = cast(Any, place.plan).config, place.position
        plan, progress, packed = self._items_at(place)
        places, states = plan.places(progress), list[str]()
        sources = []
        for number, (source, lanes) in enumerate(zip(config.sources, places.sources, strict=True)):
            sources.append({**self._entry(source), "lanes": _encoded(lanes, states)})
            if config.labels:
                sources[-1]["label"] = config.label(number)
            carried = lanes[0].carried if isinstance(source, Stream) and 0 in lanes else None
            if carried and (carried != Carried() or source.iterable is not None):
                sources[-1]["carried"] = list(carried)
        factor = {"lane_factor": config.lane_factor} if config.lane_factor > 1 else {}
        return {
            "format": STREAM_FORMAT,
            "epoch": position.epoch,
            "batch_idx": position.batch_idx,
            "step": position.step,
            "samples": progress.samples,
            "skip": progress.skip,
            "bad_samples": place.bad_samples,
            **_identity(config, self._IS_PACKED),
            "shard": [config.shard_index, config.shard_count] if config.is_endless else None,
            "weights": config.weights and list(config.weights),
            "turn": places.turn,
            "sources": sources,
            "states": _compressed(states),
            "packed": packed,
            **factor,
        }

    def fitted(self, status: Any) -> Any:
        """As if it had been saved with the sources that the `Mix` has now."""
        config = self._config
        saved = status.get("sources") if isinstance(status, Mapping) else None
        if (
            not config.is_mix
            or not isinstance(saved, list)
            or len(saved) in (0, len(config.sources))
        ):
            return status
        check_format(status, STREAM_FORMAT)
        check_identity(status, {"mix": True, "endless": config.is_endless})
        forms = [(each, getattr(each, "by_shard", None)) for each in config.sources]
        with _as_damage():
            return mix.fitted(
                status, [[self._entry(s) for s in own if s is not None] for own in forms]
            )

    def decode(self, status: Any, current: Place) -> Place:
        """Raises StatusError if it is damaged, or is not about the batches of `current`."""
        statuses = list(status) if isinstance(status, (list, tuple)) and status else [status]
        for each in statuses:
            check_format(each, STREAM_FORMAT)
        plan: Any = current.plan
        seed = count_in(statuses[0], "seed", maximum=2**MOST_SEED_BITS - 1)
        if self._adopts_seed and seed != plan.seed:
            plan = type(plan)(dataclasses.replace(plan.config, seed=seed), plan.policy)
        if (sources := _as_counted(plan.config, statuses[0])) is not None:
            plan = type(plan)(dataclasses.replace(plan.config, sources=sources), plan.policy)
        if (factor := _lane_factor(statuses, plan.config)) != plan.config.least_factor:
            plan = type(plan)(dataclasses.replace(plan.config, least_factor=factor), plan.policy)
        for each in statuses:
            self._check(each, plan)
        if (labels := _labels(statuses[0])) != plan.config.labels:
            plan = type(plan)(dataclasses.replace(plan.config, labels=labels), plan.policy)
        _check_hosts(statuses, plan.config)
        with _as_damage():
            return self._place(plan, statuses)

    def changed_sources(self, status: Status) -> list[Any]:
        """Those that show other rows than they did for a status that `decode` has taken."""
        sources = _as_counted(self._config, status) or self._config.sources
        return [
            source.parts if isinstance(source, Stream) else source
            for source, saved in zip(sources, status["sources"], strict=True)
            if has_other_content(saved, self._sources[id(source)][1])
        ]

    def _entry(self, source: Any) -> Status:
        identity, content = self._sources[id(source)]
        return {**identity, "content": content, **self._readers.get(id(source), {})}

    def _check(self, status: Status, plan: Any) -> None:
        check_identity(status, _identity(plan.config, self._IS_PACKED))
        sources = field_of(status, "sources")
        if not isinstance(sources, list) or not all(isinstance(s, Mapping) for s in sources):
            raise damaged("sources", sources, "a list of dicts")
        check_identity({"sources": len(sources)}, {"sources": len(plan.config.sources)})
        for saved, source in zip(sources, plan.config.sources, strict=True):
            check_identity(saved, self._sources[id(source)][0])

    def _items_at(self, place: Place) -> tuple[StreamPlan, Progress, str | None]:
        """The plan of the items, the place in it, and the status's `packed`."""
        return cast(StreamPlan, place.plan), place.position.inner, None

    def _place(self, plan: Any, statuses: list[Status]) -> Place:
        (_, position, bad_samples), _ = _restored(plan, statuses, is_packed=False)
        if plan.steps is not None:  # The batch size may have changed.
            batch_idx = plan.steps - plan.remaining(position)
            position = plan.begin(position.step, position.epoch, batch_idx, position.inner)
        return Place(plan, position, bad_samples)


class PackCodec(StreamCodec):
    """For the places of a `PackedPlan`: that of a bundle, and the tokens used from there on."""

    _IS_PACKED = True

    def _items_at(self, place: Place) -> tuple[StreamPlan, Progress, str | None]:
        inner = place.position.inner
        return cast(PackedPlan, place.plan).bundles, inner.bundle.inner, _packed_text(inner)

    def _place(self, plan: Any, statuses: list[Status]) -> Place:
        (_, at, bad_samples), used = _restored(plan.bundles, statuses, is_packed=True)
        position = plan.begin(at.step, at.epoch, at.batch_idx, PackProgress(at, used.copy))
        return Place(plan, position, bad_samples)


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        RecursionError,
        zlib.error,
    ) as error:
        raise StatusError(
            f"The status is damaged, in its sources or beside them: {error!r:.200}"
        ) from None


def _identity(config: StreamConfig, is_packed: bool) -> Status:
    return {
        "seed": config.seed,
        "order": config.sampler.fingerprint(),
        "same_each_epoch": config.same_each_epoch,
        "mix": config.is_mix,
        "endless": config.is_endless,
        "pack": is_packed,
    }


def _identity_of(source: Any, config: StreamConfig) -> Status:
    if not isinstance(source, Stream):
        return {"parts": None, "length": len(source), "names": names_digest(source)}
    return {
        "parts": len(source.parts),
        "names": names_digest(source.parts),
        "interleave": source.interleave,
        "window": source.window if config.is_shuffled else None,
    }


def _as_counted(config: StreamConfig, status: Status) -> tuple[Any, ...] | None:
    """The sources, if the status has read one shard by shard that is otherwise one part."""
    sources = list(config.sources)
    for number, source in enumerate(config.sources):
        with contextlib.suppress(LookupError, TypeError):  # `_check` names the damage.
            by_shard = source.by_shard if isinstance(source, Stream) else None
            if by_shard and len(by_shard.parts) == status["sources"][number]["parts"]:
                sources[number] = by_shard
    return tuple(sources) if any(map(operator.is_not, sources, config.sources)) else None


def _labels(status: Status) -> tuple[int, ...]:
    entries = enumerate(status["sources"])
    labels = [count_in(each, "label") if "label" in each else number for number, each in entries]
    if len(set(labels)) < len(labels):
        raise damaged("sources", labels, "sources with different labels")
    return () if labels == list(range(len(labels))) else tuple(labels)


def _lane_factor(statuses: list[Status], config: StreamConfig) -> int:
    most = MOST_LANES // max(each.interleave for each in config.streams) if config.is_endless else 1
    first, *others = [
        count_in(each, "lane_factor", 1, most) if "lane_factor" in each else 1 for each in statuses
    ]
    if set(others) - {first}:
        raise StatusError("The statuses are not those of one run: their lanes differ.")
    return first


def _as_saved(config: StreamConfig) -> StreamConfig:
    """With all the lanes that the status has been saved with."""
    return dataclasses.replace(config, shard_index=0, shard_count=1)


def _heirs(config: StreamConfig, saved: StreamConfig, source: Any, lane: int) -> list[int]:
    """This host's lanes that go on from a saved one."""
    own = config.own_lanes(source)
    return [each for each in range(lane, config.lanes(source), saved.lanes(source)) if each in own]


def _check_hosts(statuses: list[Status], config: StreamConfig) -> None:
    if len(statuses) == 1:
        return
    if not config.is_endless:
        if any(
            each != {**statuses[0], "bad_samples": each.get("bad_samples")} for each in statuses
        ):
            raise StatusError(
                "The statuses differ. The hosts of a finite source all have the same."
            )
        return
    shards = [field_of(each, "shard") for each in statuses]
    if any([index, len(shards)] not in shards for index in range(len(shards))):
        raise StatusError(
            f"The statuses must be those of all hosts, but are of the shards {shards}."
        )


def _restored(
    plan: StreamPlan, statuses: list[Status], *, is_packed: bool
) -> tuple[Place, dict[int, int]]:
    """The place among the items, and how many tokens of those that follow it are used."""
    config = plan.config
    shard = [config.shard_index, config.shard_count] if config.is_endless else None
    own = next((each for each in statuses if field_of(each, "shard") == shard), None)
    status, sources = own or statuses[0], _own_lanes(config, statuses)
    is_same_mix = own and field_of(status, "weights") == (config.weights and list(config.weights))
    places = Places(sources, count_in(status, "turn") if is_same_mix else 0)
    epoch, batch_idx = count_in(status, "epoch", 0, MOST_EPOCHS), count_in(status, "batch_idx")
    _check_epochs(config, sources, epoch)
    skip = count_in(status, "skip", 0, epoch * _MOST_NUMBER if config.carries_on else 0)
    tokens = _own_used(config, statuses) if is_packed else {}
    done = frozenset(key for key, count in tokens.items() if count == WHOLE)
    progress = Progress(known(places), count_in(status, "samples"), skip, done)
    step, bad_samples = count_in(status, "step"), count_in(status, "bad_samples") if own else 0
    position = plan.begin(step, epoch, batch_idx, progress)
    if not plan.left(progress):
        position, bad_samples = plan.next_epoch(position), 0
    return Place(plan, position, bad_samples), tokens


def _check_epochs(config: StreamConfig, sources: tuple[Lanes, ...], epoch: int) -> None:
    """A lane is in its source's epoch, or has finished that. Endless hosts each have their own."""
    for lanes in () if config.is_endless else sources:
        epochs = [place.epoch for place in lanes.values() if isinstance(place, LanePlace)]
        first = min(epochs, default=epoch) if config.is_mix else epoch
        if any(not first <= each <= first + 1 for each in epochs):
            raise ValueError(f"the lanes are in the epochs {epochs}, and the stream in {first}")


def _own_lanes(config: StreamConfig, statuses: list[Status]) -> tuple[Lanes, ...]:
    found: list[Lanes] = [{} for _ in config.sources]
    before = _as_saved(config)
    for status in statuses:
        count = sum(map(config.lanes, config.sources)) + MOST_LANES * (mix.SAVED_AS in status)
        states = _expanded(field_of(status, "states"), count)
        for lanes, source, saved in zip(found, config.sources, status["sources"], strict=True):
            if saved["lanes"] is mix.AT_START:
                lanes.update(config.start_of_source(source, 0))
                continue
            for name, value in saved["lanes"].items():
                for lane in _heirs(config, before, source, int(name)):
                    place = _decoded(value, int(name), before.lanes(source), source, states)
                    is_split = (count := config.lanes(source)) > before.lanes(source)
                    lanes[lane] = heir_of(place, lane, count, source) if is_split else place
            if isinstance(source, Stream) and "0" in saved["lanes"] and 0 in lanes:
                lanes[0] = lanes[0]._replace(carried=_carried(saved, source, lanes[0].epoch))
    for lanes, source in zip(found, config.sources, strict=True):
        if len(lanes) < len(config.own_lanes(source)):
            if not config.is_endless:
                raise ValueError("a lane is missing")
            raise StatusError(
                f"The status is that of shard {statuses[0]['shard']}, and lacks parts that shard "
                f"{[config.shard_index, config.shard_count]} reads. Each host of an endless source "
                "has a status of its own: save them all, and pass their list."
            )
    return tuple(dict(sorted(lanes.items())) for lanes in found)


def _encoded(lanes: Lanes, states: list[str]) -> dict[str, Any]:
    encoded = {}
    for lane, place in lanes.items():
        if isinstance(place, LanePlace):
            epoch, (part, number, seek_point), share, _ = place
            if seek_point and seek_point[1] is not None:
                states.append(seek_point[1])
            own_point = seek_point and [
                seek_point[0],
                None if seek_point[1] is None else len(states) - 1,
                seek_point[2],
            ]
            place = [
                epoch,
                part,
                number,
                own_point,
                share and [share.size, *share.last, share.next_key],
            ]
        encoded[str(lane)] = place
    return encoded


def _decoded(value: Any, lane: int, lanes: int, source: Any, states: list[str]) -> Any:
    if not isinstance(source, Stream):
        if _numbers(value)[0] % lanes != lane:
            raise ValueError(f"lane {lane} is at {value}")
        return value
    epoch, part, number, seek_point, share = value
    if _numbers(epoch, part, number)[1] % lanes != lane or part >= len(source.parts):
        raise ValueError(f"lane {lane} is at part {part}")
    if seek_point is not None:
        at, state, digest = seek_point
        if _numbers(at, digest, state or 0)[0] > number:
            raise ValueError(f"lane {lane} has its mark at {at}")
        seek_point = at, None if state is None else states[state], digest
    if share is not None:
        size, last_part, last_number, next_key = _numbers(*share)
        share = Share(size, (last_part, last_number), next_key)
    return LanePlace(epoch, (part, number, seek_point), share)


def _carried(saved: Status, stream: Stream, epoch: int) -> Carried:
    if "carried" in saved:
        epoch, changes, reseeds = saved["carried"]
        return Carried(_numbers(epoch)[0], json.dumps({**json.loads(changes)}), bool(reseeds))
    if stream.iterable is None:
        return Carried()
    # The run has had a fresh copy in each pass, with new seeds. A split gets its own seeds back.
    is_split = any(map(hugging_face.is_split, hugging_face.datasets_in(stream.iterable)))
    return Carried(epoch, reseeds=not is_split)


def _numbers(*values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < _MOST_NUMBER for value in values):
        raise ValueError(f"{values} must be counts")
    return values


def _compressed(states: list[str]) -> str:
    """The lanes' `state_dict`s are much alike."""
    text = "\n".join(states).encode()
    return base64.b64encode(zlib.compress(text, 9)).decode() if text else ""


def _expanded(text: str, lanes: int) -> list[str]:
    most = lanes * (MOST_STATE_CHARACTERS + 64)
    states = zlib.decompressobj().decompress(base64.b64decode(text), most).decode().splitlines()
    for state in states:
        json.loads(state)
    return states


def _packed_text(packed: PackProgress) -> str:
    pairs = sorted(packed.used().items())
    return " ".join(f"{key:x}" if used == WHOLE else f"{key:x}:{used}" for key, used in pairs)


def _own_used(config: StreamConfig, statuses: list[Status]) -> dict[int, int]:
    """A key doesn't tell which heir of its lane has the sample, so each gets it."""
    used, before = {}, _as_saved(config)
    for status in statuses:
        for word in field_of(status, "packed").split():
            name, _, count = word.partition(":")
            source, lane = divmod((key := int(name, 16)) >> 44, 1 << 12)
            for heir in _heirs(config, before, config.sources[source], lane):
                used[key + (heir - lane << 44)] = _numbers(int(count))[0] if count else WHOLE
    return used
