"""The package runs outside the checkout, from a wheel, an sdist and a git URL.

Each goes into a fresh environment, which borrows the dependencies of this one through a .pth file.
"""

import configparser
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from optional import needs_speedups
from pages import ROOT, script_of


def run(*command, cwd):
    # git's variables, as set in a hook, would lead to the real repository.
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, with a wheel built from its sdist in dist/."""
    folder = tmp_path_factory.mktemp("clone")
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for path in ROOT.iterdir():
        if path.name in ("benchmarks", "docs", "examples", "tests", "tfmpload"):
            shutil.copytree(path, folder / path.name, ignore=built)
        elif path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    run(*git, "init", cwd=folder)
    run(*git, "add", ".", cwd=folder)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Add everything", cwd=folder)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder


def install(target, folder):
    """Returns the new environment's Python, and its site-packages."""
    home = folder / "venv"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin/python", home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, target, cwd=folder)
    return python, packages


@pytest.mark.parametrize("way", ["whl", "tar.gz", "git"])
def test_it_runs_in_a_fresh_environment(clone, tmp_path, way):
    target = f"git+{clone.as_uri()}" if way == "git" else next(clone.glob(f"dist/*.{way}"))
    python, packages = install(target, tmp_path)
    assert set(map(str, ROOT.glob("tfmpload/**/*.py"))) == {
        str(ROOT / path.relative_to(packages)) for path in packages.glob("tfmpload/**/*.py")
    }
    start = "import tfmpload"
    if way == "whl":  # All hold the same files, so one pays for the import of Keras.
        start = script_of("docs/guide.md", blocks=1) + "\nassert model.optimizer.iterations == 8"
    report = """
where = tfmpload.Loader([0], lambda _: tfmpload.__file__, batch_size=1).get_batch()[0]
print(tfmpload.__file__, where, sep="\\n")
"""
    (tmp_path / "start.py").write_text(start + report)
    in_script, in_worker = run(python, "start.py", cwd=tmp_path).splitlines()[-2:]
    assert Path(in_script) == Path(in_worker) == packages / "tfmpload/__init__.py"


def test_it_installs_without_a_compiler_and_gives_the_same_stream(clone, tmp_path, monkeypatch):
    script = """
import hashlib, numpy as np, tfmpload
loader = tfmpload.Loader(range(400), lambda _: np.random.randn(701), batch_size=8, seed=0)
print(hashlib.sha256(np.concatenate(list(loader))).hexdigest())
"""
    monkeypatch.setenv("CC", "false")
    python, packages = install(next(clone.glob("dist/*.tar.gz")), tmp_path)
    assert not list(packages.glob("tfmpload/*.so"))
    assert run(python, "-c", script, cwd=tmp_path) == run(sys.executable, "-c", script, cwd=ROOT)


@needs_speedups
def test_the_wheel_holds_the_whole_package_and_nothing_else(clone):
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    compiled = "tfmpload/samples/_speedups" + sysconfig.get_config_var("EXT_SUFFIX")
    assert held == {compiled, *run("git", "ls-files", "tfmpload", cwd=clone).split()}


def test_every_library_that_the_package_imports_is_declared():
    """The borrowed dependencies would hide one that is missing."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    requirements = config["options"]["install_requires"] + "".join(
        extras[name] for name in ("cloud", "plot", "ray")
    )
    declared = set(re.findall(r"^[\w-]+", requirements, re.MULTILINE))
    source = "\n".join(path.read_text("utf-8") for path in ROOT.glob("tfmpload/**/*.py"))
    statement = r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?:$| as |  #))"
    imported = {a or b for a, b in re.findall(statement, source, re.MULTILINE)}
    # Keras's backend brings JAX or torch along. The others are only for data of their kinds.
    theirs = {"jax", "torch", "datasets", "pandas", "pyarrow", "scipy"}
    standard = {"annotationlib", *sys.stdlib_module_names}  # That one from Python 3.14 on.
    libraries = imported - {"tfmpload", *theirs, *standard}
    providers = packages_distributions()
    assert {"numpy", "tensorflow"} <= libraries
    assert not [name for name in libraries if declared.isdisjoint(providers.get(name, [name]))]
