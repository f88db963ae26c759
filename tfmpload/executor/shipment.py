"""A job as the workers get it: together with the script's files, settings and logging rules."""

from __future__ import annotations

import functools
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tfmpload.executor import pickling
from tfmpload.executor.functions import InFile
from tfmpload.executor.payload import Payload
from tfmpload.executor.protocol import Job
from tfmpload.script import importing, libraries, reporting, values
from tfmpload.script.notices import Notices
from tfmpload.script.values import Address, Link, Setting, Shipped
from tfmpload.script.walk import ATOMS, Reach
from tfmpload.sources.columns import map_columns
from tfmpload.sources.packed import packed
from tfmpload.sources.shared import shared_containers

_COMPARED_BYTES = 1 << 20


class _Surroundings(NamedTuple):
    argv: list[str]
    files: importing.Snapshot
    switches: libraries.Switches
    rules: reporting.Rules


class Packer:
    """Packs a job in the parent. `may_change` says that `repack` will be called."""

    def __init__(self, job: Job, *, may_change: bool = False) -> None:
        self.notices = Notices()
        self._job, self._may_change = job, may_change
        self._checksum: int | None = None

    def pack(self) -> Payload:
        """All as it is now. Raises a TypeError that names the part that can't be pickled."""
        job = self._job
        if "source" in job.parts:
            job = job.with_source(map_columns(job.parts["source"], packed))
        reach = Reach(job.parts)
        in_files = [each.value.path for each in reach.visits if type(each.value) is InFile]
        files = importing.snapshot(reach, in_files, self.notices)
        switches, self._patches = libraries.switches(reach)
        self._surroundings = _Surroundings(list(sys.argv), files, switches, reporting.rules())
        return self._shipment(self._contents(job, reach))

    def repack(self) -> Payload | None:
        """With the job and the user's modules as they are now. None if nothing has changed."""
        before = self._checksum
        contents = self._contents(self._job, Reach(self._job.parts))
        return None if self._checksum == before else self._shipment(contents)

    def _shipment(self, contents: Payload) -> Payload:
        return Payload.of(_Call(_unpack, (self._surroundings, contents)))

    def _contents(self, job: Job, reach: Reach) -> Payload:
        settings = [*values.settings_of(reach), *self._patches]
        shared, links = shared_containers(reach), dict(_links(reach, settings))
        shipped = {each.address: _shipped(each, shared, links) for each in settings}
        for address, value, _ in settings:
            if type(own := shipped[address]) is Shipped and own.open is None:
                links.pop(id(value), None)
        contents = Payload.of((shipped, _packed_job(job, {**shared, **links})))
        if self._may_change:
            self._checksum = functools.reduce(lambda s, p: zlib.crc32(p, s), contents.parts, 0)
        return contents


def _packed_job(job: Job, stand_ins: dict[int, Any]) -> Payload:
    try:
        return pickling.pack(job, "The loading code", stand_ins)
    except TypeError:
        for name, part in job.parts.items():
            try:
                pickling.pack(part, name, stand_ins)
            except TypeError as error:
                raise error from error.__cause__
        raise


def _links(reach: Reach, settings: list[Setting]) -> Iterator[tuple[int, Link]]:
    """Of an object that has several names, the last link counts."""
    for name, module in reach.modules.items():
        yield id(vars(module)), Link(Address(name, ()))
    for address, value, is_named in reversed(settings):
        is_code = issubclass(type(value), (type, types.FunctionType, types.BuiltinFunctionType))
        if is_named and not is_code and type(value) not in (*ATOMS, tuple):
            yield id(value), Link(address)


def _shipped(setting: Setting, shared: dict[int, Any], links: dict[int, Link]) -> Any:
    address, value, _ = setting
    if type(value) in ATOMS:
        return value
    kind, stand_ins = type(value).__qualname__, {**shared, **links}
    if links.get(id(value)) == Link(address):
        del stand_ins[id(value)]
        value = shared.get(id(value), value)
    try:
        payload = pickling.pack(value, "", stand_ins)
    except TypeError:
        return Shipped(kind, None)
    return Shipped(
        kind, functools.partial(pickling.unpack, payload), payload.nbytes > _COMPARED_BYTES
    )


class _Call(NamedTuple):
    """It is unpickled as the function's result."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.function, self.arguments


def _unpack(surroundings: _Surroundings, contents: Payload) -> Job:
    """In a worker. The hooks come first, because the job imports modules as it is unpickled."""
    shipped, job = contents.open()
    own = values.Values(shipped, pickling.pickle_alike)
    installed = libraries.Libraries(surroundings.switches)

    def after_import() -> None:
        installed.apply()
        own.apply()

    sys.argv[:] = surroundings.argv
    reporting.expect_handlers(surroundings.rules)
    importing.install(surroundings.files, after_import)
    opened: Job = pickling.unpack(job)
    reporting.follow(surroundings.rules)
    return opened


def start(shipment: Payload) -> Job:
    """In a worker: the job, ready to run."""
    job: Job = shipment.open()
    job.setup()
    values.Values.current.report_lost()
    return job
