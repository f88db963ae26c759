#!/usr/bin/env bash
# Runs tests with a Windows Python under Wine. It needs wine and micromamba, and fills .wine/.
#
#   tests/wine.sh quick    Each feature once, and the golden orders also with NumPy 1.
#   tests/wine.sh all      Also the other tests that need no POSIX, and those with TensorFlow.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD home=$PWD/.wine

export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH="Z:$home/python/Library/bin"
# NumPy needs conda's own ucrtbase. The others would each open a window.
export WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d'
unset PYTHONDONTWRITEBYTECODE

install() {
    local folder=$home/$1
    [[ -d $folder ]] && return
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade \
        --target "$folder.partial" --platform win_amd64 --python-version 3.11 \
        --only-binary=:all: "${@:2}"
    mv "$folder.partial" "$folder"
}

# The first argument is a folder of libraries that go before the usual ones.
run_tests() {
    PYTHONPATH="Z:$root;Z:$home/$1;Z:$home/site" wine "$home/python/python.exe" \
        -m pytest -p no:cacheprovider --tb=short "${@:2}" </dev/null 2>&1 | cat
}

if [[ ! -f $home/python/python.exe ]]; then
    micromamba create --quiet --yes --prefix "$home/python" --override-channels \
        --channel conda-forge --platform win-64 python=3.11
fi
install site cloudpickle colorama h5py hypothesis numpy psutil pytest pytest-timeout tqdm xxhash
install numpy1 'numpy<2'

# One server for all runs: that of Wine 8.0 can hang as it exits, and then refuses the next.
mkdir -p "$WINEPREFIX"
wineserver --persistent </dev/null >/dev/null 2>&1
trap 'wineserver --kill' EXIT
wine wineboot --init </dev/null >/dev/null 2>&1

run_tests site tests/system/test_systems.py tests/test_golden.py
run_tests numpy1 tests/test_golden.py
[[ $1 == quick ]] && exit

run_tests site tests/{test_loader,executor/test_async,samples/test_draws,chunks/test_errors}.py \
    tests/{batchers/test_mix_and_pack,plans/test_order,calls/test_pool}.py \
    tests/preloading/test_{cached,preload}.py tests/plans/streams/test_{stream_faults,streams}.py
install tensorflow tensorflow
run_tests tensorflow tests/adapters/keras/test_systems_keras.py
