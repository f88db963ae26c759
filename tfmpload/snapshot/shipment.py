"""A job as the workers get it: together with the script's files, settings and logging rules."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
from typing import Any, NamedTuple

from tfmpload.errors import WorkerError
from tfmpload.script import files
from tfmpload.script.notices import Notices
from tfmpload.script.walk import Reach
from tfmpload.snapshot import configuration, importing, libraries, pickling, reporting, values
from tfmpload.snapshot.changes import ChangeWatch, hdf5_stamp
from tfmpload.snapshot.contents import Contents, Deferred, Shippable
from tfmpload.snapshot.importing import ImportedFiles, InFile, ModuleText
from tfmpload.snapshot.payload import Payload
from tfmpload.snapshot.script_thread import ScriptThread
from tfmpload.snapshot.settling import Values
from tfmpload.snapshot.usage import Usage, changed_by_script
from tfmpload.snapshot.values import Address
from tfmpload.sources.columns import map_columns
from tfmpload.sources.packed import packed

_IMPORT_BY_STRING = frozenset({"import_module", "__import__"})
_HELD_BACK = (
    "The loading code imports your module {0} in a way that could not be foreseen, so it was not "
    "sent to Ray. Write `import {0}` in load or setup."
)


class _Surroundings(NamedTuple):
    argv: list[str]
    files: ImportedFiles
    switches: libraries.Switches
    rules: reporting.Rules
    early: list[str]  # Modules with values for each thread, which must be there before the threads.


class Shipper:
    """Packs a job in the parent. Workers that are `is_remote` get only the modules that it needs.

    Attributes:
        watch: Tells whether anything has changed since the latest `pack`.
        script_thread: Call `pack`, `repack` and the watch through this.
        patched: What the user's code had changed in libraries by the latest `pack`.
    """

    watch: ChangeWatch
    patched: list[Address]

    def __init__(self, job: Shippable, *, is_remote: bool = False) -> None:
        self.notices = Notices()
        self._job, self._is_remote = job, is_remote
        self._unread: dict[str, ModuleText] = {}
        self._basis: dict[object, object] = {}  # What a worker can't change once it runs.
        self.script_thread = ScriptThread(job.parts)

    def snapshot(self) -> ImportedFiles:
        """Of the user's files. Call it early: an edit after the first call does no harm."""
        reach = Reach(self._job.parts)
        paths = [each.value.path for each in reach.visits if type(each.value) is InFile]
        taken = importing.snapshot(importing.unread_files(reach.imports, paths))
        read = {each.path for each in taken.modules.values() if isinstance(each, ModuleText)}
        unread = {**taken.unread, **self._unread}
        self._unread = {path: each for path, each in unread.items() if path not in read}
        return taken._replace(unread=self._unread)

    def pack(self) -> Payload:
        """For new workers. Raises a TypeError that names the part that can't be pickled."""
        shipment, taken, _, fixed = self._packed()
        self._basis = {None: os.getcwd(), **_by_source(taken), **fixed}
        self._basis.update(os.environ.items())
        return shipment

    def repack(self) -> Payload | None:
        """For the workers that are running. None if only new ones will do."""
        shipment, taken, usage, fixed = self._packed()
        sources = _by_source(taken)
        self._basis = {**sources, **self._basis}
        now = {**_environment(usage), **sources, **fixed}
        return shipment if all(self._basis.get(key) == now[key] for key in now) else None

    def _packed(self) -> tuple[Payload, ImportedFiles, Usage, dict[object, object]]:
        """The dict has what else a worker can't change once it runs."""
        job, taken = self._job, self.snapshot()
        if "source" in job.parts:
            job = job.with_source(map_columns(job.parts["source"], packed))
        usage = Usage(job.parts, taken)
        contents, self.patched = Contents(usage), usage.patched
        self.script_thread.add_holders(usage.reach)
        pickled, needed, sent = contents.pickled(job), set[str](), taken
        # The values of a module may refer to further ones.
        while more := importing.with_their_imports(contents.modules, taken) - needed:
            contents.add_values_of(more)
            needed |= more
        for name in sorted(needed):
            if isinstance(reason := taken.modules.get(name), str):
                raise WorkerError(reason)
        packages = None
        if self._is_remote and usage.used.names.isdisjoint(_IMPORT_BY_STRING):
            held_back = {name: _HELD_BACK.format(name) for name in taken.modules.keys() - needed}
            sent = taken._replace(modules={**taken.modules, **held_back})
            packages = libraries.packages_behind([*needed, *usage.reach.libraries])
            contents.keep_secrets_outside(packages)
        else:
            contents.add_values_of(taken.modules.keys() - needed)
        switches = libraries.switches(usage.modules_with_switches, usage.reach, packages)
        per_thread = {address: parts for address, parts in contents.per_thread.items() if parts}
        early = [address.module for address in per_thread]
        surroundings = _Surroundings(list(sys.argv), sent, switches, reporting.rules(), early)
        shipment = Payload.of(
            Deferred(_unpack, (surroundings, Payload.of((contents.settings, pickled))))
        )
        watched = _Watched(self._job, usage, list(contents.per_thread))
        self.watch = ChangeWatch(watched.read, contents.handles)
        # A worker's threads get their values and options as they start.
        of_threads = {(name, "options"): switches.options.get(name) for name in watched.per_thread}
        fixed = _open_files(usage) | of_threads | {(): pickle.dumps(per_thread)}
        for reach in (usage.reach, usage.used):  # The watch must not keep the packed source alive.
            reach.forget_values()
        return shipment, taken, usage, fixed


class _Watched:
    """What a change may come through. The code can come to use anything else only by way of it."""

    def __init__(self, job: Shippable, usage: Usage, holders: list[Address]) -> None:
        self._parts, self._usage, self._holders = job.parts, usage, holders
        self._configured = list(configuration.read(configuration.LIBRARIES))
        if not any(name.partition(".")[0] == "torch" for name in usage.reach.libraries):
            # Keras turns gradients on and off all the time.
            self._configured = [name for name in self._configured if name != "torch.autograd"]
        self.per_thread = [name for name in self._configured if name in configuration.PER_THREAD]

    def read(self) -> list[Any]:
        usage, modules = self._usage, self._usage.used.modules
        members = (pair for n, m in modules.items() for pair in values.members(Address(n, ()), m))
        new = (address for address in changed_by_script() if libraries.is_patchable(address.module))
        patched = dict.fromkeys([*usage.patched, *new])
        return [
            self._parts,
            [(str(address), value) for address, value in members if usage.is_watched(address)],
            [(str(address), address.get()) for address in patched],
            [usage.thread_settings_at(address) for address in self._holders],
            # A reload makes a new spec. IPython's autoreload may only give a function new code.
            [id(module.__spec__) for module in modules.values()],
            [hash(function.__code__) for function in usage.functions],
            libraries.switches_in_reach(usage.used),
            configuration.read(self._configured),
            [name for name in usage.late_imports if _may_hold_settings(name)],
            _environment(usage),
        ]


def _may_hold_settings(name: str) -> bool:
    return name in sys.modules and (name in configuration.LIBRARIES or files.is_own(name))


def _environment(usage: Usage) -> dict[object, object]:
    """The working directory, and the variables that the code may be asking for."""
    names = sorted(name for name in usage.used.names if name.isidentifier())
    variables = dict(os.environ)
    return {None: os.getcwd(), **{name: variables.get(name) for name in names}}


def _open_files(usage: Usage) -> dict[object, object]:
    """HDF5 keeps what a process has read of a file, even if that process opens it again."""
    return {key: at for visit in usage.reach.visits for key, at in hdf5_stamp(visit.value).items()}


def _by_source(taken: ImportedFiles) -> dict[object, object]:
    return {(name,): source for name, source in taken.modules.items() if type(source) is ModuleText}


def _unpack(surroundings: _Surroundings, contents: Payload) -> Shippable:
    """In a worker. The hooks come first, because the job imports modules as it is unpickled."""
    settings, job = contents.open()
    own = Values(settings, pickling.pickle_alike)
    installed = libraries.Libraries(surroundings.switches)

    def after_import(unfinished: list[str]) -> None:
        if unfinished:  # Those may yet assign what the script has since changed.
            own.add_names(unfinished)
        else:
            installed.apply()
            own.apply()

    sys.argv[:] = surroundings.argv
    reporting.expect_handlers(surroundings.rules)
    importing.install(surroundings.files, after_import)
    opened: Shippable = pickling.unpack(job)
    for name in surroundings.early:
        importlib.import_module(name)
    own.after_unpickling()
    reporting.follow(surroundings.rules)
    return opened


def start(shipment: Payload) -> Any:
    """In a worker: the job, ready to run."""
    job: Shippable = shipment.open()
    reporting.route_records()
    job.setup()
    reporting.route_records()
    Values.current.after_setup()
    return job
