#!/usr/bin/env bash
# Install the committed source as a wheel and from git, and run the main jobs outside the checkout.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$root"/tests/frozen/v1/{base,tuned} .
"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir wheel "$root"

for source in wheel/regraft-*.whl "git+file://$root"; do
    env/bin/pip install --quiet --constraint "$root/constraints.txt" "$source"
    env/bin/regraft extract base tuned --exact -o adapter --overwrite
    env/bin/regraft apply base adapter -o rebuilt --overwrite
    env/bin/regraft merge tuned rebuilt -o merged --overwrite
    env/bin/regraft verify merged tuned rebuilt
    env/bin/regraft report adapter
    env/bin/python -c 'from importlib.resources import files; assert files("regraft").joinpath("py.typed").is_file()'
    env/bin/pip uninstall --quiet --yes regraft
done
